// Chooses the piped product's jobs. No choice here changes a bit of the result.
#include "backends/cuda/matmul/piped.cuh"

#include <algorithm>
#include <climits>

#include "backends/cuda/matmul/piped.h"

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

int stage_bytes(Format format, int tokens) { return kTiles * tile_bytes(format) + round_up(tokens, 16) * kLineBytes; }

int most_tokens_of(const Context& context, const Product& product, int slices_apart) {
  const Form form = form_of(product, slices_apart);
  int tokens = most_tokens(form, context.trades_registers(), context.hopper() && kHopperHasWarpgroups);
  while (2 * stage_bytes(product.weights.format, tokens) > ring_bytes(context) && tokens > 96)
    tokens = fewer_tokens(tokens, form);
  return tokens;
}

// A stage takes as long as its products or its fetch, and the stores follow.
int job_clocks(const Packed& weights, int units, int tokens) {
  constexpr int kBytesPerClock = 45;
  const int fetch = (kTiles * unit_bytes(weights.format) + tokens * kLineBytes) / kBytesPerClock;
  return units * std::max(8 * tokens, fetch) + 12 * tokens + 500;
}

template <Format F, Form How>
void launch_kernel(Context& context, Task task, int jobs) {
  using K = Piped<F, How>;
  task.stage_bytes = stage_bytes(F, task.tokens);
  task.stages = std::min(kMostStages, ring_bytes(context) / task.stage_bytes);
  task.tickets = context.counters();
  launch(context, K{{}, task}, std::min(jobs, context.multiprocessors()),
         sizeof(Shared) + task.stages * task.stage_bytes);
}

template <Format F>
void launch_format(Context& context, const Task& task, int jobs) {
  if (form_of(task.product, task.slices_apart) == Form::kSliced)
    return launch_kernel<F, Form::kSliced>(context, task, jobs);
  launch_kernel<F, Form::kWhole>(context, task, jobs);
}

void launch_jobs(Context& context, const Task& task, int jobs) {
  const Format format = task.product.weights.format;
  if (form_of(task.product, task.slices_apart) == Form::kMix)
    return launch_kernel<Format::kBf16, Form::kMix>(context, task, jobs);
  if (format == Format::kNvfp4) return launch_format<Format::kNvfp4>(context, task, jobs);
  if (format == Format::kMxfp8) return launch_format<Format::kMxfp8>(context, task, jobs);
  launch_format<Format::kBf16>(context, task, jobs);
}

}  // namespace
}  // namespace piped

bool suits_piped(const Product& product) {
  const Output& out = product.out;
  if (product.weights.has_group_scales() || product.weights.is_trellis()) return false;
  if (int64_t{product.in.count} * product.in.stride / 8 > INT_MAX) return false;
  if (out.kind == Output::Kind::kFloat || out.kind == Output::Kind::kPartial) return true;
  return out.columns % 8 == 0 && out.stride % 8 == 0 && reinterpret_cast<uintptr_t>(out.data) % 16 == 0;
}

bool multiply_piped(Context& context, const Product& product, RowsView normed, int slices_apart) {
  const Packed& weights = product.weights;
  const int rows = product.in.count;
  const int most_for_wide = context.hopper() ? 128 : 64;  // up to here the wide product is faster
  if (!suits_piped(product) || rows <= most_for_wide) return false;
  if (!normed.empty()) {
    const bool plain = weights.is_unscaled_bf16() && weights.slices == 1;
    if (!plain || normed.width != piped::kMixStreams * product.out.columns) return false;
  }
  piped::Task task{.product = product,
                   .normed = normed,
                   .row_blocks = ceil_div(weights.tiles, piped::kTiles),
                   .slices_apart = slices_apart};
  const auto jobs = [&](int tokens) { return task.row_blocks * weights.banks * slices_apart * ceil_div(rows, tokens); };
  const auto cost = [&](int tokens) {
    return int64_t{ceil_div(jobs(tokens), context.multiprocessors())} *
           piped::job_clocks(weights, ceil_div(weights.units, slices_apart), tokens);
  };
  const piped::Form form = piped::form_of(product, slices_apart);
  task.tokens = piped::most_tokens_of(context, product, slices_apart);
  for (int tokens = task.tokens; tokens >= 32; tokens = piped::fewer_tokens(tokens, form)) {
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
  return std::min(piped::most_tokens_of(context, product, 1), round_up(static_cast<int>(3 * mean_tokens) + 1, 16));
}

void multiply_piped(Context& context, const Product& product, const Groups& groups, const int32_t* used) {
  const piped::Task task{.product = product,
                         .groups = groups,
                         .used_groups = used,
                         .tokens = groups.tokens,
                         .row_blocks = ceil_div(product.weights.tiles, piped::kTiles)};
  piped::launch_jobs(context, task, groups.most * task.row_blocks);
}

}  // namespace lockstep::cuda
