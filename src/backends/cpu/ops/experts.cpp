// Rows are sorted by expert, so that each expert's weights are read once. A row then adds its experts' outputs in rank
// order, wherever the sort put them.
#include <algorithm>
#include <cmath>
#include <optional>

#include "backends/cpu/ops/adapt.h"
#include "backends/cpu/ops/ops.h"
#include "backends/cpu/simd/simd.h"
#include "backends/cpu/simd/vectors.h"

namespace lockstep {
namespace {

struct Route {
  int32_t expert;
  int32_t sorted_row;
  float weight;
};

// Overwrites the logits. The lower index wins a tie, and a row of NaN still names valid experts.
void route_row(const Experts& experts, float* logits, Route* routes) {
  int held = 0;
  for (int expert = 0; expert < experts.count; ++expert) {
    int rank = held;
    while (rank > 0 && logits[expert] > logits[routes[rank - 1].expert]) --rank;
    if (rank == experts.chosen) continue;
    held = std::min(held + 1, experts.chosen);
    std::copy_backward(routes + rank, routes + held - 1, routes + held);
    routes[rank].expert = expert;
  }
  const float lead = logits[routes[0].expert];
  for (int expert = 0; expert < experts.count; ++expert) logits[expert] -= lead;
  simd().exp(logits, experts.count);
  float total = 0;
  if (experts.normalize) {
    for (int rank = 0; rank < experts.chosen; ++rank) total += logits[routes[rank].expert];
  } else {
    for (int expert = 0; expert < experts.count; ++expert) total += logits[expert];
  }
  for (int rank = 0; rank < experts.chosen; ++rank) routes[rank].weight = logits[routes[rank].expert] / total;
}

// Returns the groups that have rows. `groups` has room for every expert.
std::span<ExpertRows> sort_by_expert(const Experts& experts, const Batch& batch, Grid<Route> routes, ExpertRows* groups,
                                     int32_t* input_rows) {
  const auto for_each_route = [&](const auto& visit) {
    for (int row = 0; row < batch.row_count; ++row) {
      if (batch.rows[row].segment == kNone) continue;
      for (Route& route : std::span(routes[row], experts.chosen)) visit(row, route, groups[route.expert]);
    }
  };
  std::fill_n(groups, experts.count, ExpertRows{});
  for_each_route([](int /*row*/, Route& /*route*/, ExpertRows& group) { ++group.count; });
  int first = 0;
  for (int expert = 0; expert < experts.count; ++expert) {
    const int count = groups[expert].count;
    groups[expert] = {expert, first, 0};
    first += count;
  }
  for_each_route([&](int row, Route& route, ExpertRows& group) {
    route.sorted_row = group.first + group.count++;
    input_rows[route.sorted_row] = row;
  });
  return {groups, std::remove_if(groups, groups + experts.count, [](ExpertRows group) { return group.count == 0; })};
}

void add_weighted(const Bf16* values, float weight, int count, float* sums) {
  for (int at = 0; at < count; ++at) sums[at] += weight * to_float(values[at]);
}

}  // namespace

void cpu_run(Context& work, const op::MixExperts& call) {
  const auto& [experts, batch, in, out] = call;
  const int rows = in.count;
  const int most_sorted = rows * experts.chosen;
  const bool shared = experts.shared.down != nullptr;
  const int inner = experts.routed.down->inputs();
  const int shared_inner = shared ? experts.shared.down->inputs() : 0;
  InputChunk* room = take_input_room(work, most_sorted, std::max({in.width, inner, shared_inner}));
  const SharedRows hidden(work, experts.routed.hidden, work.take_rows(most_sorted, inner));
  const RowsView outputs = work.take_rows(most_sorted, out.width);
  const auto shared_run = shared ? std::optional(MlpRun(work, experts.shared, batch, rows)) : std::nullopt;
  const Grid<float> logits = work.take<float>(rows, experts.router->outputs());
  const Grid<Route> routes = work.take<Route>(rows, experts.chosen);
  ExpertRows* all_groups = work.take<ExpertRows>(1, experts.count).data;
  int32_t* input_rows = work.take<int32_t>(1, most_sorted).data;
  const Grid<float> totals = work.take_per_thread<float>(out.width);
  if (work.reserving) return;

  ThreadPool& pool = work.pool;
  multiply(pool, room, {.matrix = *experts.router, .in = in, .sums = logits});
  pool.run(rows, int64_t{10} * experts.count,
           [&](int row, int /*thread*/) { route_row(experts, logits[row], routes[row]); });
  const std::span<ExpertRows> groups = sort_by_expert(experts, batch, routes, all_groups, input_rows);
  if (groups.empty()) return;

  multiply(pool, room,
           {.matrix = *experts.routed.gate_up, .in = in, .in_rows = input_rows, .rounded = hidden.own(), .gated = true},
           groups);
  hidden.share();
  multiply(pool, room, {.matrix = *experts.routed.down, .in = hidden.whole(), .rounded = outputs}, groups);
  if (shared_run) shared_run->run(room, in, out);

  pool.run(rows, int64_t{experts.chosen} * out.width, [&](int row, int thread) {
    if (batch.rows[row].segment == kNone) return;
    if (experts.notes.applies(batch))
      std::ranges::transform(std::span(routes[row], experts.chosen), experts.notes.of(batch, batch.rows[row]),
                             &Route::expert);
    float* total = totals[thread];
    std::fill_n(total, out.width, 0.0F);
    for (const Route& route : std::span(routes[row], experts.chosen)) {
      add_weighted(outputs.row(route.sorted_row), route.weight, out.width, total);
    }
    if (shared) add_weighted(out.row(row), sigmoid(logits[row][experts.count]), out.width, total);
    narrow(total, out.width, out.row(row));
  });
}

}  // namespace lockstep
