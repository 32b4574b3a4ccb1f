#include <atomic>
#include <numeric>

#include "diagnostics/cases/cases.h"
#include "diagnostics/cases/host_adaptation.h"
#include "diagnostics/contract/row_op.h"
#include "diagnostics/matrices/host_matrix.h"

namespace lockstep::contract {
namespace {

// How each odd expert is routed beside the one before it. A near tie is one that bf16 logits would get wrong.
enum class Ties : int { kNone, kExact, kNear };

struct ExpertsShape {
  int width;
  int hidden;
  int count;
  int chosen;
  Stored routed;
  int shared_hidden = 0;
  Stored shared = Stored::kBf16;
  bool normalize = true;
  Ties ties = Ties::kNone;
  Stored router = Stored::kBf16;  // ties need bf16
  Stored shared_gate = Stored::kBf16;
};

class HostExperts {
 public:
  explicit HostExperts(const ExpertsShape& shape) : shape_(shape) {
    Dice dice(shape.count);
    router_.emplace_back(dice, shape.router, shape.count, shape.width);
    for (int expert = 1; shape.ties != Ties::kNone && expert < shape.count; expert += 2)
      router_[0].copy_bf16_row(expert, expert - 1, shape.ties == Ties::kNear ? 8 : 0);
    for (int expert = 0; expert < shape.count; ++expert) add_expert(dice, shape.routed, shape.hidden);
    if (shape.shared_hidden == 0) return;
    router_.emplace_back(dice, shape.shared_gate, 1, shape.width);
    add_expert(dice, shape.shared, shape.shared_hidden);
  }

  [[nodiscard]] bool cancels() const { return router_[0].cancels() && gate_up_[0].cancels(); }

  [[nodiscard]] Experts load(Backend& backend, ExpertCache* cache = nullptr) const {
    const auto load_mlp = [&](size_t first, size_t count, int experts) {
      ExpertCache* own = experts > 0 ? cache : nullptr;
      return Mlp{load_parts(backend, std::span(gate_up_).subspan(2 * first, 2 * count),
                            {.kind = MatrixLayout::Kind::kGated, .experts = experts, .cache = own}),
                 load_parts(backend, std::span(down_).subspan(first, count), {.experts = experts, .cache = own})};
    };
    Experts experts{load_parts(backend, router_),
                    load_mlp(0, shape_.count, shape_.count),
                    shape_.shared_hidden > 0 ? load_mlp(shape_.count, 1, 0) : Mlp{},
                    shape_.count,
                    shape_.chosen,
                    shape_.normalize};
    if (cache != nullptr) cache->set_router(*experts.router);
    return experts;
  }

  [[nodiscard]] std::vector<int> rank(const Approxes& in) const {
    const Approxes logits = router_[0].times(in);
    std::vector<int> ranked(shape_.count);
    std::iota(ranked.begin(), ranked.end(), 0);
    std::ranges::stable_sort(ranked, [&](int a, int b) { return logits[a].value > logits[b].value; });
    return ranked;
  }

  [[nodiscard]] Approxes reference(const Approxes& in, const MlpAdaptation* adaptation = nullptr,
                                   int adapter = kNone) const {
    const Approxes logits = router_[0].times(in);
    const std::vector<int> ranked = rank(in);
    if (too_close_to_call(logits, ranked)) {
      ++rows_not_called;
      return Approxes(shape_.width, kUnchecked);
    }

    const auto weight_of = [&](int rank) { return exp_of(logits[ranked[rank]] - Approx{logits[ranked[0]].value}); };
    ProductSum total;
    for (int rank = 0; rank < (shape_.normalize ? shape_.chosen : shape_.count); ++rank)
      total.add(weight_of(rank), {1});
    Approxes out(shape_.width);
    const auto add = [&](int expert, Approx weight) {
      const Approxes own = adaptation != nullptr && expert == shape_.count
                               ? adaptation->reference(adapter, std::span(gate_up_).last(2), down_.back(), in)
                               : gated_mlp(gate_up_[2 * expert], gate_up_[2 * expert + 1], down_[expert], in);
      for (int at = 0; at < shape_.width; ++at) out[at] = out[at] + rounded(own[at]) * weight;
    };
    for (int rank = 0; rank < shape_.chosen; ++rank) add(ranked[rank], weight_of(rank) * inverse_of(total.total()));
    if (shape_.shared_hidden > 0) add(shape_.count, sigmoid_of(router_[1].times(0, in)));
    return out;
  }

  mutable std::atomic<int> rows_not_called = 0;

 private:
  void add_expert(Dice& dice, Stored stored, int hidden) {
    gate_up_.emplace_back(dice, stored, hidden, shape_.width, HostMatrix::Options{.gain = 2});
    gate_up_.emplace_back(dice, stored, hidden, shape_.width);
    down_.emplace_back(dice, stored, shape_.width, hidden);
  }

  // Whether fp32 sums could rank the last chosen expert and the next the other way. An exact tie has its rule.
  [[nodiscard]] bool too_close_to_call(const Approxes& logits, const std::vector<int>& ranked) const {
    if (shape_.chosen == shape_.count) return false;
    const Approx gap = logits[ranked[shape_.chosen - 1]] - logits[ranked[shape_.chosen]];
    return gap.value > 0 && gap.value < gap.margin();
  }

  ExpertsShape shape_;
  std::vector<HostMatrix> router_;
  std::vector<HostMatrix> gate_up_;  // the shared expert is the last, here and in `down_`
  std::vector<HostMatrix> down_;
};

// Four rows across the end of a page, of which one is dead, as the second of two layers.
void check_route_notes(Trial& trial, const ExpertsShape& shape) {
  const HostExperts host(shape);
  Experts experts = host.load(trial.backend);
  experts.notes = {shape.chosen * sizeof(uint16_t), 2 * shape.chosen};
  const std::vector<RowInfo> rows = {{0, 62}, {0, 63}, {0, 64}, {}};
  std::vector<uint16_t> expected(size_t{2} * kPageTokens * experts.notes.position_values, 0xFFFF);
  const GuardedBytes tables[] = {guarded(trial, "rows", rows),
                                 guarded(trial, "segments", std::vector<Segment>{{.rows = 3, .position = 62}}),
                                 guarded(trial, "pages", expected), guarded(trial, "page table", std::vector{1, 0})};
  const Batch batch{tables[0].data<RowInfo>(),
                    tables[1].data<Segment>(),
                    4,
                    1,
                    {.pages = tables[2].data(),
                     .page_bytes = expected.size(),
                     .page_table = tables[3].data<int32_t>(),
                     .pages_per_lane = 2},
                    false,
                    true};
  const GuardedRows in(trial, {"in", shape.width}, 4, false, fill_with_noise);
  const GuardedRows out(trial, {"out", shape.width, Field::Role::kOutput}, 4, false, {});
  trial.launch([&] { trial.backend.ops.run(op::MixExperts{experts, batch, in.view(), out.view()}); });
  for (int row = 0; row < 3; ++row) {
    std::vector<Bf16> values(shape.width);
    fill_with_noise(row, values);
    const ptrdiff_t place = (rows[row].position + kPageTokens) % (2 * kPageTokens);
    std::copy_n(host.rank(exactly(to_floats(values))).begin(), shape.chosen,
                expected.begin() + (2 * place + 1) * shape.chosen);
  }
  if (tables[2].read<uint16_t>() != expected)
    trial.breach(Gate::kReference, "the pages do not hold the chosen experts alone");
}

void check_experts(Trial& trial, const ExpertsShape& shape) {
  const HostExperts host(shape);
  const Experts experts = host.load(trial.backend);
  RowOp op{.fields = {{"in", shape.width}, {"out", shape.width, Field::Role::kOutput}},
           .distinct_rows = 96,
           .referenced_rows = shape.width > 1024 ? 8 : 32,
           .takes_batch = true};
  op.shape_input = [&](int row, int /*field*/, std::span<Bf16> values) {
    if (host.cancels() && row % 4 == 3) add_cancelling_terms(values);
  };
  op.launch = [&](const RowPass& pass) {
    trial.backend.ops.run(op::MixExperts{experts, pass.batch, pass.views[0], pass.views[1]});
  };
  op.reference = [&](const RowInputs& in) { return std::vector{Approxes{}, host.reference(in.fields[0])}; };
  check_row_op(trial, op);
  if (host.rows_not_called > op.referenced_rows / 8) {
    trial.breach(Gate::kReference, "{} rows were too close to a tie to be judged", host.rows_not_called.load());
  }
}

void check_adapted_experts(Trial& trial, const ExpertsShape& shape) {
  const HostExperts host(shape);
  const MlpAdaptation adaptation(trial, shape.width, shape.shared_hidden);
  Experts experts = host.load(trial.backend);
  adaptation.give_to(experts.shared);
  RowOp op = adapted_op({{"in", shape.width}, {"out", shape.width, Field::Role::kOutput}});
  op.launch = [&](const RowPass& pass) {
    Batch batch = pass.batch;
    batch.adapts = true;
    trial.backend.ops.run(op::MixExperts{experts, batch, pass.views[0], pass.views[1]});
  };
  op.reference = [&](const RowInputs& in) {
    return std::vector{Approxes{}, host.reference(in.fields[0], &adaptation, in.row.adapter)};
  };
  check_row_op(trial, op);
}

// Two layers share a cache that keeps `kept` of each, and are fetched ahead from 40 rows on. They must give the bits
// of the same layers on the device. A second layer that is larger than the first overflows the transit.
void check_cached_experts(Trial& trial, const ExpertsShape& shape, Stored second_stored, int kept) {
  const std::shared_ptr<ExpertCache> cache = trial.backend.weights.make_expert_cache({kept, shape.count - kept, 2, 40});
  ExpertsShape second_shape = shape;
  second_shape.routed = second_stored;
  const HostExperts first(shape);
  const HostExperts second(second_shape);
  const Experts cached[] = {first.load(trial.backend, cache.get()), second.load(trial.backend, cache.get())};
  const Experts resident[] = {first.load(trial.backend), second.load(trial.backend)};
  const Field out{"out", shape.width, Field::Role::kOutput};
  RowOp op{.fields = {{"in", shape.width}, out, out},
           .distinct_rows = 48,
           .referenced_rows = 4,
           .most_rows = 1536,
           .takes_batch = true};
  const auto launcher = [&](const Experts* layers) {
    return [&, layers](const RowPass& pass) {
      for (const int layer : {0, 1})
        trial.backend.ops.run(op::MixExperts{layers[layer], pass.batch, pass.views[0], pass.views[1 + layer]});
    };
  };
  op.launch = launcher(cached);
  op.variant = launcher(resident);
  op.reference = [&](const RowInputs& in) {
    return std::vector{Approxes{}, first.reference(in.fields[0]), second.reference(in.fields[0])};
  };
  check_row_op(trial, op);
  if (!cache) return;
  const ExpertTraffic traffic = cache->traffic();
  if (traffic.hits == 0 || traffic.misses == 0 || (second_stored == shape.routed && traffic.foreseen == 0))
    trial.breach(Gate::kReference, "the cache had {} hits and {} misses, {} of them foreseen", traffic.hits,
                 traffic.misses, traffic.foreseen);
}

}  // namespace

void add_experts_cases(Cases& cases) {
  using enum Stored;
  const auto add = [&](const std::string& name, const ExpertsShape& shape) {
    cases.add("experts/" + name, [=](Trial& trial) { check_experts(trial, shape); });
  };
  add("bf16 3 of 8, tied", {72, 40, 8, 3, kBf16, 56, kBf16, true, Ties::kExact});
  cases.add("experts/notes of routes", [](Trial& trial) {
    check_route_notes(trial, {72, 40, 8, 3, kBf16, 0, kBf16, true, Ties::kExact});
  });
  add("bf16 3 of 6, nearly tied", {40, 24, 6, 3, kBf16, 0, kBf16, true, Ties::kNear});
  add("nvfp4 compressed 5 of 37", {128, 64, 37, 5, kCompressedNvfp4, 64, kMxfp8});
  add("nvfp4 2 of 5, not normalized", {80, 48, 5, 2, kNvfp4, 0, kBf16, false});
  add("nvfp4 2 of 3, wide", {2560, 16, 3, 2, kNvfp4, 16});
  cases.add("experts/adapted, wide", [](Trial& trial) { check_adapted_experts(trial, {2560, 16, 3, 2, kNvfp4, 16}); });
  cases.add("experts/adapted, affine4", [](Trial& trial) {
    check_adapted_experts(trial, {96, 64, 5, 2, kAffine4, 32, kAffine4});
  });
  add("mxfp8 4 of 4", {96, 32, 4, 4, kMxfp8, 96, kNvfp4});
  add("block-fp8 3 of 7", {136, 136, 7, 3, kBlockFp8, 40, kBf16});
  add("affine4 3 of 9", {96, 64, 9, 3, kAffine4, 32, kAffine4, true, Ties::kNone, kBf16, kAffine4});
  add("affine4 2 of 21", {96, 32, 21, 2, kAffine4, 32, kAffine4});
  add("affine3 2 of 5", {128, 32, 5, 2, kAffine3, 64, kAffine6, true, Ties::kNone, kAffine8By64, kAffine8By64});
  add("fp8 3 of 7", {96, 64, 7, 3, kFp8, 32, kFp8});
  add("fp8 by row 3 of 7", {96, 64, 7, 3, kFp8ByRow, 32, kFp8ByRow});
  add("mxfp4 3 of 9", {128, 64, 9, 3, kMxfp4, 32, kBf16});
  add("gptq and awq 2 of 5", {128, 128, 5, 2, kGptq4By128F16, 32, kAwqF16});
  add("Q5_1 2 of 21", {96, 32, 21, 2, blocks_of("Q5_1"), 32, blocks_of("Q8_0")});
  add("exl3 2 of 5", {72, 40, 5, 2, trellis_of(2), 32, trellis_of(4)});
  add("exl3 2 of 3, in slices", {520, 8, 3, 2, trellis_of(2)});
  add("exl3 2 of 3, shared in slices", {72, 40, 3, 2, trellis_of(2), 520, trellis_of(3)});
  add("exl3 beside bf16 2 of 5", {72, 40, 5, 2, trellis_of(2), 32, kBf16});
  cases.add("experts/adapted, exl3", [](Trial& trial) {
    check_adapted_experts(trial, {72, 40, 5, 2, trellis_of(2), 32, trellis_of(4)});
  });
  add("nvfp4 beside Q8_0 2 of 5", {64, 32, 5, 2, kNvfp4, 32, blocks_of("Q8_0")});
  const auto add_cached = [&](const std::string& name, const ExpertsShape& shape, Stored second, int kept) {
    cases.add("experts/cached " + name, [=](Trial& trial) { check_cached_experts(trial, shape, second, kept); });
  };
  add_cached("nvfp4 and bf16, 5 of 21", {128, 64, 21, 3, kCompressedNvfp4, 64, kMxfp8}, kBf16, 5);
  add_cached("mxfp8, 4 of 19", {96, 32, 19, 4, kMxfp8}, kMxfp8, 4);
  add_cached("block-fp8 and affine4, 2 of 7", {128, 64, 7, 3, kBlockFp8}, kAffine4, 2);
  add_cached("exl3 and Q4_0, 2 of 5", {64, 32, 5, 2, trellis_of(3)}, blocks_of("Q4_0"), 2);
  if (!cases.published) return;
  add_cached("published, 24 of 96", {2560, 640, 96, 10, kCompressedNvfp4, 640, kMxfp8}, kCompressedNvfp4, 24);
  add("published mxfp4", {2560, 640, 24, 10, kMxfp4, 640, kBf16});
  add("published fp8 by row", {2560, 640, 24, 10, kFp8ByRow, 640, kFp8ByRow});
  add("published block-fp8", {2560, 640, 24, 10, kBlockFp8, 640, kBf16});
  add("published affine4", {2560, 640, 24, 10, kAffine4, 640, kAffine4});
  add("published affine6", {2560, 640, 24, 10, kAffine6, 640, kAffine6, true, Ties::kNone, kBf16, kAffine6});
  add("published exl3", {2560, 640, 12, 10, trellis_of(3), 640, trellis_of(5)});
  add("many of exl3", {640, 128, 448, 8, trellis_of(2.5), 256, trellis_of(6)});
  add("many of exl3, ragged and unshared", {712, 40, 512, 3, trellis_of(2)});
  add("published Q5_1", {2560, 640, 24, 10, blocks_of("Q5_1"), 640, blocks_of("Q8_0")});
  add("published trunk", {2560, 640, 512, 10, kCompressedNvfp4, 640, kMxfp8});
  add("published head", {2560, 640, 512, 10, kNvfp4, 640, kBf16});
  add("published bf16", {2560, 640, 64, 10, kBf16, 640, kBf16});
}

}  // namespace lockstep::contract
