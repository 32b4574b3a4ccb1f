// Chooses the piped product's jobs. No choice here changes a bit of the result.
#include "backends/cuda/matmul/piped.cuh"

#include <algorithm>
#include <climits>

#include "backends/cuda/matmul/piped.h"
#include "backends/cuda/matmul/piped_kernel.cuh"
#include "backends/cuda/matmul/scaled_operands.cuh"

namespace lockstep::cuda {
namespace piped {
namespace {

constexpr int kNeighbours = 8;

Form form_of(const Product& product, int slices_apart) {
  if (product.out.kind == Output::Kind::kMix) return Form::kMix;
  return product.weights.slices > slices_apart ? Form::kSliced : Form::kWhole;
}

int ring_bytes(const Context& context) {
  return (context.hopper() ? kHopperBytes : kPortableSharedBytes) - static_cast<int>(sizeof(Shared));
}

int stage_bytes(const Packed& weights, Form form, int tokens) {
  if (!weights.has_group_scales()) return kTiles * tile_bytes(weights.format) + round_up(tokens, 16) * kLineBytes;
  const int normed_bytes = form == Form::kMix ? kNormedBytes : 0;
  return std::max(kWarps * round_up(weights.unit_stride, kLineBytes) + ScaledInput::size_bytes(weights.layout, tokens),
                  normed_bytes);
}

int next_fewer(const Packed& weights, Form form, int tokens) {
  return weights.has_group_scales() ? fewer_scaled_tokens(tokens) : fewer_tokens(tokens, form);
}

int most_tokens_of(const Context& context, const Product& product, int slices_apart) {
  const Packed& weights = product.weights;
  const Form form = form_of(product, slices_apart);
  int tokens = weights.has_group_scales()
                   ? most_scaled_tokens(context)
                   : most_tokens(form, context.trades_registers(), context.hopper() && kHopperHasWarpgroups);
  while (2 * stage_bytes(weights, form, tokens) > ring_bytes(context) &&
         tokens > (weights.has_group_scales() ? 64 : 96))
    tokens = next_fewer(weights, form, tokens);
  return tokens;
}

// A stage takes as long as its products or its fetch, and the stores follow. Group scales add to the products.
int job_clocks(const Packed& weights, int units, int tokens) {
  constexpr int kBytesPerClock = 45;
  if (weights.has_group_scales()) return units * (13 * tokens + 900) + 10 * tokens + 500;
  const int fetch = (kTiles * unit_bytes(weights.format) + tokens * kLineBytes) / kBytesPerClock;
  return units * std::max(8 * tokens, fetch) + 12 * tokens + 500;
}

template <Format F>
void launch_format(Context& context, const Task& task, Form form, int jobs) {
  if (form == Form::kSliced) return launch_kernel<TwoTiles<F, Form::kSliced>>(context, task, jobs);
  launch_kernel<TwoTiles<F, Form::kWhole>>(context, task, jobs);
}

void launch_jobs(Context& context, Task task, int jobs) {
  const Packed& weights = task.product.weights;
  const Form form = form_of(task.product, task.slices_apart);
  task.stage_bytes = stage_bytes(weights, form, task.tokens);
  task.stages = std::min(kMostStages, ring_bytes(context) / task.stage_bytes);
  task.tickets = context.counters();
  if (weights.has_group_scales()) {
    task.input_sums = sum_inputs(context, task.product, task.groups.list != nullptr);
    task.tile_bytes = round_up(weights.unit_stride, kLineBytes);
    return launch_scaled(context, task, form, jobs);
  }
  if (form == Form::kMix) return launch_kernel<TwoTiles<Format::kBf16, Form::kMix>>(context, task, jobs);
  if (weights.format == Format::kNvfp4) return launch_format<Format::kNvfp4>(context, task, form, jobs);
  if (weights.format == Format::kMxfp8) return launch_format<Format::kMxfp8>(context, task, form, jobs);
  launch_format<Format::kBf16>(context, task, form, jobs);
}

int row_blocks_of(const Packed& weights) {
  return ceil_div(weights.tiles, weights.has_group_scales() ? kWarps : kTiles);
}

}  // namespace
}  // namespace piped

bool suits_piped(const Product& product) {
  const Output& out = product.out;
  if (product.weights.is_trellis()) return false;
  if (int64_t{product.in.count} * product.in.stride / 8 > INT_MAX) return false;
  if (out.kind == Output::Kind::kFloat || out.kind == Output::Kind::kPartial) return true;
  return out.columns % 8 == 0 && out.stride % 8 == 0 && reinterpret_cast<uintptr_t>(out.data) % 16 == 0;
}

bool suits_piped_mix(const Product& product, RowsView normed) {
  const Packed& weights = product.weights;
  return (weights.is_unscaled_bf16() || weights.has_group_scales()) && weights.slices == 1 &&
         normed.width == piped::kMixStreams * product.out.columns;
}

bool multiply_piped(Context& context, const Product& product, RowsView normed, int slices_apart) {
  const Packed& weights = product.weights;
  const int rows = product.in.count;
  const int most_for_wide =
      context.hopper() && !weights.has_group_scales() ? 128 : 64;  // up to here the wide product is faster
  if (!suits_piped(product) || rows <= most_for_wide) return false;
  if (!normed.empty() && !suits_piped_mix(product, normed)) return false;
  piped::Task task{
      .product = product, .normed = normed, .row_blocks = piped::row_blocks_of(weights), .slices_apart = slices_apart};
  const auto jobs = [&](int tokens) { return task.row_blocks * weights.banks * slices_apart * ceil_div(rows, tokens); };
  const auto cost = [&](int tokens) {
    return int64_t{ceil_div(jobs(tokens), context.multiprocessors())} *
           piped::job_clocks(weights, ceil_div(weights.units, slices_apart), tokens);
  };
  const piped::Form form = piped::form_of(product, slices_apart);
  task.tokens = piped::most_tokens_of(context, product, slices_apart);
  for (int tokens = task.tokens; tokens >= 32; tokens = piped::next_fewer(weights, form, tokens)) {
    if (cost(tokens) < cost(task.tokens)) task.tokens = tokens;
  }
  if (4 * jobs(task.tokens) < 3 * context.multiprocessors()) return false;
  task.token_blocks = ceil_div(rows, task.tokens);
  task.neighbours = piped::kNeighbours;
  piped::launch_jobs(context, task, jobs(task.tokens));
  return true;
}

int piped_group_tokens(const Context& context, const Product& product, double mean_tokens) {
  // Few tokens leave room for more stages of weights.
  const int ample = round_up(static_cast<int>(3 * mean_tokens) + 1, 16);
  return std::min(piped::most_tokens_of(context, product, 1),
                  product.weights.has_group_scales() && ample > 96 ? round_up(ample, 32) : ample);
}

void multiply_piped(Context& context, const Product& product, const Groups& groups, const int32_t* used) {
  const piped::Task task{.product = product,
                         .groups = groups,
                         .used_groups = used,
                         .tokens = groups.tokens,
                         .row_blocks = piped::row_blocks_of(product.weights)};
  piped::launch_jobs(context, task, groups.most * task.row_blocks);
}

}  // namespace lockstep::cuda
