// Adapters' changes to a product and to an MLP. A row's token chooses its adapter, so passes mix them.
#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/inputs.h"
#include "diagnostics/contract/row_op.h"
#include "diagnostics/matrices/host_matrix.h"

namespace lockstep::contract {
namespace {

constexpr int kCaseAdapters = 3;

// Of ranks 16 and 48, and one that changes only the first part.
class HostAdaptation {
 public:
  HostAdaptation(Trial& trial, int inputs, const std::vector<int>& widths) : inputs_(inputs) {
    loaded.parts = loaded.stride = static_cast<int>(widths.size());
    for (int part = 0; part < loaded.parts; ++part) loaded.starts[part + 1] = loaded.starts[part] + widths[part];
    for (int index = 0; index < kCaseAdapters * loaded.parts; ++index) {
      const int adapter = index / loaded.parts;
      const int rank = adapter == 1 ? 48 : adapter == 2 && index % loaded.parts > 0 ? 0 : 16;
      std::vector<Bf16>& values =
          values_.emplace_back(static_cast<size_t>(rank) * (inputs + widths[index % loaded.parts]));
      fill_with_noise(1000 + index + inputs, values);
      const Bf16* down = memory_.emplace_back(guarded(trial, "adapter", values)).data<Bf16>();
      changes_.push_back({down, down + ptrdiff_t{rank} * inputs, rank, 0.2F / std::sqrt(static_cast<float>(inputs))});
    }
    loaded.changes = memory_.emplace_back(guarded(trial, "changes", changes_)).data<LowRank>();
  }

  void add(int adapter, int part, std::span<const Approx> in, std::span<Approx> out) const {
    if (adapter == kNone) return;
    const LowRank& change = changes_[adapter * loaded.parts + part];
    const Approxes weights = exactly(to_floats(values_[adapter * loaded.parts + part]));
    const auto rank = static_cast<size_t>(change.rank);
    Approxes low(rank);
    for (size_t at = 0; at < rank; ++at)
      low[at] = rounded(dot_of(std::span(weights).subspan(at * inputs_, inputs_), in));
    for (size_t at = 0; at < out.size(); ++at)
      out[at] = out[at] + dot_of(std::span(weights).subspan(rank * (inputs_ + at), rank), low) * change.scale;
  }

  Adaptation loaded;

 private:
  int inputs_;
  std::vector<std::vector<Bf16>> values_;
  std::vector<LowRank> changes_;
  std::vector<GuardedBytes> memory_;
};

RowOp adapted_op(std::vector<Field> fields) {
  return {.fields = std::move(fields),
          .referenced_rows = 12,
          .vocabulary = kCaseAdapters + 1,
          .takes_batch = true,
          .adapts = true};
}

void check_adapt(Trial& trial, int inputs, const std::vector<int>& widths) {
  const HostAdaptation host(trial, inputs, widths);
  const Adaptation& adaptation = host.loaded;
  RowOp op = adapted_op({{"in", inputs}, {"out", adaptation.starts[adaptation.parts], Field::Role::kUpdated}});
  op.launch = [&](const RowPass& pass) {
    trial.backend.ops.run(op::Adapt{adaptation, pass.batch, pass.views[0], pass.views[1]});
  };
  op.reference = [&](const RowInputs& in) {
    Approxes out = in.fields[1];
    for (int part = 0; part < adaptation.parts; ++part)
      host.add(in.row.adapter, part, in.fields[0], std::span(out).subspan(adaptation.starts[part], widths[part]));
    return std::vector{Approxes{}, out};
  };
  check_row_op(trial, op);
}

void check_adapted_mlp(Trial& trial, int width, int hidden, Stored stored, bool is_changed) {
  Dice dice(hidden);
  const std::vector<HostMatrix> gate_up = {{dice, stored, hidden, width}, {dice, stored, hidden, width}};
  const HostMatrix down(dice, stored, width, hidden);
  const HostAdaptation first(trial, width, {hidden, hidden});
  const HostAdaptation second(trial, hidden, {width});
  const Mlp mlp{load_parts(trial.backend, gate_up, {MatrixLayout::Kind::kGated}), load_part(trial.backend, down),
                std::make_shared<Adaptation>(first.loaded), std::make_shared<Adaptation>(second.loaded)};
  RowOp op = adapted_op({{"in", width}, {"out", width, Field::Role::kOutput}});
  const auto launch = [&](const RowPass& pass, bool adapts) {
    Batch batch = pass.batch;
    batch.adapts = adapts;
    trial.backend.ops.run(op::ApplyMlp{mlp, batch, pass.views[0], pass.views[1]});
  };
  op.launch = [&](const RowPass& pass) { launch(pass, true); };
  if (!is_changed) {
    op.vocabulary = 1;
    op.variant = [&](const RowPass& pass) { launch(pass, false); };
  }
  op.reference = [&](const RowInputs& in) {
    Approxes sums[2];
    for (int part = 0; part < 2; ++part)
      first.add(in.row.adapter, part, in.fields[0], sums[part] = gate_up[part].times(in.fields[0]));
    for (int at = 0; at < hidden; ++at) sums[0][at] = rounded(silu_of(sums[0][at]) * sums[1][at]);
    Approxes out = down.times(sums[0]);
    for (Approx& value : out) value = rounded(value);
    second.add(in.row.adapter, 0, sums[0], out);
    return std::vector{Approxes{}, out};
  };
  check_row_op(trial, op);
}

}  // namespace

void add_adapt_cases(Cases& cases) {
  const auto mlp = [&](const char* name, int width, int hidden, Stored stored, bool is_changed) {
    cases.add(name, [=](Trial& trial) { check_adapted_mlp(trial, width, hidden, stored, is_changed); });
  };
  cases.add("adapt/296, parts of 272, 6 and 10", [](Trial& trial) { check_adapt(trial, 296, {272, 6, 10}); });
  mlp("adapt/mlp", 96, 40, Stored::kBf16, true);
  cases.slow = true;
  mlp("adapt/rows without one keep their bits, nvfp4", 96, 80, Stored::kNvfp4, false);
  mlp("adapt/rows without one keep their bits, affine", 96, 64, Stored::kAffine4, false);
  mlp("adapt/mlp, exl3", 96, 40, trellis_of(4), true);
  cases.slow = false;
  if (!cases.published) return;
  cases.add("adapt/published", [](Trial& trial) { check_adapt(trial, 2560, {10240, 6144, 48, 48}); });
  mlp("adapt/published mlp", 2560, 640, Stored::kMxfp8, true);
  mlp("adapt/published rows without one", 2560, 640, Stored::kMxfp8, false);
  mlp("adapt/published dense rows without one", 1024, 3584, Stored::kBf16, false);
}

}  // namespace lockstep::contract
