#include "diagnostics/bench/bench_meter.h"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "base/restoring.h"

namespace lockstep {
namespace {

// `share` of the weights is read, and each of `rows` rows is multiplied by one matrix.
void add_product(OpCost& cost, const Matrix& matrix, int rows, double share = 1) {
  cost.bytes += share * static_cast<double>(matrix.size_bytes());
  cost.flops += 2.0 * rows * matrix.outputs() * matrix.inputs();
}

void add_exchange(OpCost& cost, const ColumnSplit& split, int rows) {
  if (!split.is_split()) return;
  ++cost.exchanges;
  cost.received_bytes += static_cast<double>(sizeof(Bf16)) * rows * split.widest() * (split.place.ranks - 1);
}

void add_mlp(OpCost& cost, const Mlp& mlp, int rows, double share = 1) {
  add_exchange(cost, mlp.hidden, rows);
  add_product(cost, *mlp.gate_up, rows, share);
  add_product(cost, *mlp.down, rows, share);
}

void add_rows(OpCost& cost, std::initializer_list<RowsView> activations) {
  for (const RowsView rows : activations) cost.bytes += static_cast<double>(sizeof(Bf16)) * rows.count * rows.width;
}

RowsView router_logits(const Experts& experts, Bf16* data, int rows) {
  return {data, rows, experts.router->outputs(), round_up(experts.router->outputs(), kRowAlignment)};
}

}  // namespace

std::vector<OpCost> Meter::count(const std::function<void()>& round) {
  const Restoring counting(counting_, true);
  round();
  return std::exchange(costs_, {});
}

void Meter::queue(const Op& call) {
  if (const auto* mix = std::get_if<op::MixExperts>(&call); mix != nullptr && is_reserving()) {
    inner().ops.run(
        op::Linear{*mix->experts.router, mix->in, router_logits(mix->experts, mix->out.data, mix->in.count)});
  }
  if (counting_) {
    OpCost& cost = costs_.emplace_back(OpCost{name_of(call), layer() == trunk_layers_});
    if (!std::holds_alternative<op::Recur>(call)) add_rows(cost, {output_of(call)});
    std::visit([&](const auto& own) { this->add(cost, own); }, call);
  }
  inner().ops.run(call);
}

std::vector<Segment> Meter::live_segments(const Batch& batch) {
  std::vector<Segment> segments = inner().device.fetch(batch.segments, batch.segment_count);
  std::erase_if(segments, [](const Segment& segment) { return segment.rows == 0; });
  return segments;
}

// The op keeps its routing to itself, so the router runs once more. Its logits come back as bf16, which may settle a
// near tie the other way but does not bias the count.
int Meter::count_chosen(const Experts& experts, const Batch& batch, RowsView in) {
  const auto stride = static_cast<size_t>(router_logits(experts, nullptr, 0).stride);
  const Buffer memory = inner().device.allocate(sizeof(Bf16) * in.count * stride);
  inner().ops.run(op::Linear{*experts.router, in, router_logits(experts, memory.data<Bf16>(), in.count)});
  const std::vector<Bf16> logits = inner().device.fetch(memory.data<Bf16>(), in.count * stride);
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

void Meter::add(OpCost& cost, const op::Embed& call) { add_rows(cost, {call.out.columns(0, call.table.inputs())}); }
void Meter::add(OpCost& cost, const op::Gather& call) { add_rows(cost, {call.out}); }
void Meter::add(OpCost& cost, const op::Sample& call) { add_rows(cost, {call.logits}); }
void Meter::add(OpCost& cost, const op::HcWrite& call) {
  add_rows(cost, {call.residuals.values, call.residuals.pending});
}

void Meter::add(OpCost& cost, const op::Share& call) {
  if (!call.is_in_place()) add_rows(cost, {call.out});
  add_exchange(cost, call.split, call.in.count);
}

void Meter::add(OpCost& cost, const op::Normalize& call) {
  add_rows(cost, {call.residual, call.pending, call.pending});
  cost.bytes += static_cast<double>(call.norm.weight.size_bytes());
}

void Meter::add(OpCost& cost, const op::Linear& call) {
  cost.label += fmt::format(" [{}, {}]", call.matrix.outputs(), call.matrix.inputs());
  add_rows(cost, {call.in});
  add_product(cost, call.matrix, call.in.count);
}

void Meter::add(OpCost& cost, const op::ScreenLogits& call) {
  add_rows(cost, {call.in});
  add_product(cost, call.screen, call.in.count);
}

void Meter::add(OpCost& cost, const op::ApplyMlp& call) {
  add_rows(cost, {call.in});
  add_mlp(cost, call.mlp, call.in.count);
}

void Meter::add(OpCost& cost, const op::MixExperts& call) {
  const auto& [experts, batch, in, out] = call;
  add_rows(cost, {in});
  int rows = 0;
  for (const Segment& segment : live_segments(batch)) rows += segment.rows;
  cost.experts = count_chosen(experts, batch, in);
  add_product(cost, *experts.router, rows);
  add_mlp(cost, experts.routed, rows * experts.chosen, static_cast<double>(cost.experts) / experts.count);
  if (experts.shared.down) add_mlp(cost, experts.shared, rows);
}

void Meter::add(OpCost& cost, const op::HcRead& call) {
  const auto& [connection, residuals, out] = call;
  add_rows(cost, {residuals.values, residuals.pending, residuals.pending.empty() ? RowsView{} : residuals.values});
  add_product(cost, *connection.down, out.count);
  add_product(cost, *connection.up, out.count);
  cost.bytes += static_cast<double>(connection.norm.weight.size_bytes());
}

void Meter::add(OpCost& cost, const op::AddNgram& call) {
  const size_t state_bytes = live_segments(call.batch).size() * layer_bytes(call.layer).slot;
  add_rows(cost, {call.projected, call.out});
  cost.bytes += static_cast<double>(state_bytes + call.layer.convolution.size_bytes());
}

void Meter::add(OpCost& cost, const op::Recur& call) {
  const auto& [layer, batch, projected, out] = call;
  for (const Segment& segment : live_segments(batch)) {
    cost.bytes +=
        static_cast<double>(2 * layer_bytes(layer).slot + sizeof(Bf16) * segment.rows * (projected.width + out.width));
    // For each value of the state: a decay, and a multiply-add each to recall, to update and to read out.
    cost.flops += 7.0 * (segment.rows + segment.pending_rows) * out.width * layer.key_width;
  }
}

void Meter::add(OpCost& cost, const op::Attend& call) {
  const auto& [layer, batch, projected, out] = call;
  add_rows(cost, {projected});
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
}

}  // namespace lockstep
