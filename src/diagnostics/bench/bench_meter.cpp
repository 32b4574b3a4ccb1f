#include "diagnostics/bench/bench_meter.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

namespace lockstep {
namespace {

// `share` of the weights is read, and each of `rows` rows is multiplied by one matrix.
void add_product(OpCost& cost, const Matrix& matrix, int rows, double share = 1) {
  cost.bytes += share * static_cast<double>(matrix.size_bytes());
  cost.flops += 2.0 * rows * matrix.outputs() * matrix.inputs();
}

void add_mlp(OpCost& cost, const Mlp& mlp, int rows, double share = 1) {
  add_product(cost, *mlp.gate_up, rows, share);
  add_product(cost, *mlp.down, rows, share);
}

RowsView router_logits(const Experts& experts, Bf16* data, int rows) {
  return {data, rows, experts.router->outputs(), round_up(experts.router->outputs(), kRowAlignment)};
}

}  // namespace

std::vector<OpCost> Meter::count(const std::function<void()>& round) {
  costs_.clear();
  counting_ = true;
  round();
  counting_ = false;
  return std::exchange(costs_, {});
}

std::vector<LaunchTime> Meter::profile(const std::function<void()>& work) {
  if (!counting_) return device_.profile(work);
  work();
  return {};
}

size_t Meter::reserve_scratch(const std::function<void()>& largest) {
  reserving_ = true;
  const size_t size_bytes = ForwardingBackend::reserve_scratch(largest);
  reserving_ = false;
  return size_bytes;
}

OpCost& Meter::note(std::string label, std::initializer_list<RowsView> activations) {
  if (!counting_) costs_.clear();
  OpCost& cost = costs_.emplace_back(OpCost{std::move(label), layer() == trunk_layers_});
  for (const RowsView rows : activations) cost.bytes += static_cast<double>(sizeof(Bf16)) * rows.count * rows.width;
  return cost;
}

std::vector<Segment> Meter::live_segments(const Batch& batch) {
  if (!counting_) return {};
  std::vector<Segment> segments = fetch(batch.segments, batch.segment_count);
  std::erase_if(segments, [](const Segment& segment) { return segment.rows == 0; });
  return segments;
}

// The op keeps its routing to itself, so the router runs once more. Its logits come back as bf16, which may settle a
// near tie the other way but does not bias the count.
int Meter::count_chosen(const Experts& experts, const Batch& batch, RowsView in) {
  const auto stride = static_cast<size_t>(router_logits(experts, nullptr, 0).stride);
  const Buffer memory = allocate(sizeof(Bf16) * in.count * stride);
  device_.linear(*experts.router, in, router_logits(experts, memory.data<Bf16>(), in.count));
  const std::vector<Bf16> logits = fetch(memory.data<Bf16>(), in.count * stride);
  std::vector<bool> chosen(experts.count);
  int count = 0;
  std::vector<std::pair<float, int>> ranked(experts.count);
  for (const Segment& segment : live_segments(batch)) {
    // A long chunk soon reaches every expert, and ranking the rest of its rows would take seconds.
    for (int row = segment.first_row; row < segment.first_row + segment.rows && count < experts.count; ++row) {
      for (int expert = 0; expert < experts.count; ++expert)
        ranked[expert] = {-to_float(logits[row * stride + expert]), expert};
      std::partial_sort(ranked.begin(), ranked.begin() + experts.chosen, ranked.end());
      for (int rank = 0; rank < experts.chosen; ++rank) {
        count += chosen[ranked[rank].second] ? 0 : 1;
        chosen[ranked[rank].second] = true;
      }
    }
  }
  return count;
}

void Meter::do_embed(const Matrix& table, const Batch& batch, TokenField field, RowsView out) {
  note("embed", {out.columns(0, table.inputs()), out});
  device_.embed(table, batch, field, out);
}

void Meter::do_gather(RowsView in, const int32_t* rows, int step, RowsView out) {
  note("gather", {out, out});
  device_.gather(in, rows, step, out);
}

void Meter::do_norm(const Norm& norm, RowsView residual, RowsView pending, RowsView out) {
  note("norm", {residual, pending, pending, out}).bytes += static_cast<double>(norm.weight.size_bytes());
  device_.norm(norm, residual, pending, out);
}

void Meter::do_linear(const Matrix& matrix, RowsView in, RowsView out) {
  add_product(note(fmt::format("linear [{}, {}]", matrix.outputs(), matrix.inputs()), {in, out}), matrix, in.count);
  device_.linear(matrix, in, out);
}

void Meter::do_mlp(const Mlp& mlp, RowsView in, RowsView out) {
  add_mlp(note("mlp", {in, out}), mlp, in.count);
  device_.mlp(mlp, in, out);
}

void Meter::do_experts(const Experts& experts, const Batch& batch, RowsView in, RowsView out) {
  // While room is reserved, no pointer is followed.
  if (reserving_) device_.linear(*experts.router, in, router_logits(experts, out.data, in.count));
  OpCost& cost = note("experts", {in, out});
  int rows = 0;
  for (const Segment& segment : live_segments(batch)) rows += segment.rows;
  if (counting_) cost.experts = count_chosen(experts, batch, in);
  add_product(cost, *experts.router, rows);
  add_mlp(cost, experts.routed, rows * experts.chosen, static_cast<double>(cost.experts) / experts.count);
  if (experts.shared.down) add_mlp(cost, experts.shared, rows);
  device_.experts(experts, batch, in, out);
}

void Meter::do_hc_write(const Residuals& streams) {
  note("hc_write", {streams.values, streams.values, streams.pending});
  device_.hc_write(streams);
}

void Meter::do_hc_read(const HyperConnection& connection, const Residuals& streams, RowsView out) {
  const RowsView written_back = streams.pending.empty() ? RowsView{} : streams.values;
  OpCost& cost = note("hc_read", {streams.values, streams.pending, written_back, out});
  add_product(cost, *connection.down, out.count);
  add_product(cost, *connection.up, out.count);
  cost.bytes += static_cast<double>(connection.norm.weight.size_bytes());
  device_.hc_read(connection, streams, out);
}

void Meter::do_ngram(const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams) {
  const size_t state_bytes = live_segments(batch).size() * layer_bytes(layer).slot;
  note("ngram", {projected, streams, streams}).bytes +=
      static_cast<double>(state_bytes + layer.convolution.size_bytes());
  device_.ngram(layer, batch, projected, streams);
}

void Meter::do_deltanet(const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out) {
  OpCost& cost = note("deltanet", {});
  for (const Segment& segment : live_segments(batch)) {
    cost.bytes +=
        static_cast<double>(2 * layer_bytes(layer).slot + sizeof(Bf16) * segment.rows * (projected.width + out.width));
    // For each value of the state: a decay, and a multiply-add each to recall, to update and to read out.
    cost.flops += 7.0 * (segment.rows + segment.pending_rows) * out.width * layer.key_width;
  }
  device_.deltanet(layer, batch, projected, out);
}

void Meter::do_attend(const Attention& layer, const Batch& batch, RowsView projected, RowsView out) {
  OpCost& cost = note("attend", {projected, out});
  for (const Segment& segment : out.empty() ? std::vector<Segment>() : live_segments(batch)) {
    const double length = segment.position + segment.rows;
    const double mean_length = length - (segment.rows - 1) / 2.0;
    const bool chooses = layer.index_heads > 0 && length > layer.index_budget;
    const double keys_a_row = chooses ? std::min<double>(mean_length, layer.index_budget) : mean_length;
    // Rows that choose their keys are taken to choose different ones.
    const double keys = chooses ? std::min(length, keys_a_row * segment.rows) : length;
    cost.bytes += 2.0 * sizeof(Bf16) * keys * layer.kv_heads * layer.head_width;
    cost.flops += 4.0 * segment.rows * keys_a_row * out.width;
    if (!chooses) continue;
    cost.bytes += sizeof(Bf16) * length / layer.index_block * layer.index_width;
    cost.flops += 2.0 * segment.rows * mean_length / layer.index_block * layer.index_heads * layer.index_width;
  }
  device_.attend(layer, batch, projected, out);
}

void Meter::do_sample(const Sampling& sampling, RowsView logits) {
  note("sample", {logits});
  device_.sample(sampling, logits);
}

void Meter::do_accept(const Batch& batch, const Drawn* drawn, const Chain& chain) {
  note("accept", {});
  device_.accept(batch, drawn, chain);
}

void Meter::do_extend(const Drawn* drawn, const Chain& chain) {
  note("extend", {});
  device_.extend(drawn, chain);
}

}  // namespace lockstep
