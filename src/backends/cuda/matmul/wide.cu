// Chooses the wide kernel's tile and grid.
#include "backends/cuda/matmul/wide.cuh"

#include <cmath>

#include "backends/cuda/matmul/piped.h"
#include "backends/cuda/matmul/scaled_product.cuh"

namespace lockstep::cuda {
namespace {

// A thread adds the slices of four rows. Those of a tile's upper half then get the sums of the four below them.
struct AddSlices : Kernel {
  static constexpr int kThreads = 128;
  Product product;
  Partials partials;

  [[nodiscard]] Footprint footprint() const { return {.writes = {product.written()}}; }

  __device__ void run(Turn turn) const {
    const Output& out = product.out;
    const unsigned index = blockIdx.x * kThreads + threadIdx.x;
    const auto token = static_cast<int>(index / (4 * product.weights.tiles));
    const auto row = static_cast<int>(index % (4 * product.weights.tiles) * 4);
    float sums[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = product.weights.row_scale(0, row + i);
    Bf16* to = static_cast<Bf16*>(out.data) + (int64_t{token} * out.stride + row);
    compute_now(to);
    turn.wait();
    const float4 total = add_partials(partials, 0, token, row, token < partials.tokens);
    const float totals[] = {total.x, total.y, total.z, total.w};
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] = scaled(totals[i], sums[i]);
    if (out.kind == Output::Kind::kBf16 && (out.columns % kTileRows | out.stride % 4) == 0 &&
        reinterpret_cast<uintptr_t>(out.data) % 8 == 0) {
      if (token < partials.tokens)
        *reinterpret_cast<uint2*>(to) = {pack_bf16(sums[0], sums[1]), pack_bf16(sums[2], sums[3])};
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float lower = __shfl_down_sync(kWholeWarp, sums[i], 2);
      if (token < partials.tokens && row % kTileRows < 8)
        store_sums(out, token, row / kTileRows, row % 8 + i, sums[i], lower);
    }
  }
};

template <Format F, int Tokens, bool Sliced>
void launch_tile(Context& context, const WideTask& task, dim3 grid) {
  using K = Wide<F, Tokens, Sliced>;
  const bool alone = context.hopper() && static_cast<int>(grid.x * grid.y * grid.z) <= context.multiprocessors();
  launch(context, K{{}, task}, grid, alone ? kHopperAloneBytes : K::kMaxSharedBytes);
}

template <Format F>
void launch_format(Context& context, const WideTask& task, int tokens, dim3 grid) {
  if (tokens == 16) return launch_tile<F, 16, true>(context, task, grid);
  if (tokens == 32) return launch_tile<F, 32, true>(context, task, grid);
  if (tokens == 64) return launch_tile<F, 64, true>(context, task, grid);
  if (task.product.weights.slices > task.slices_apart) return launch_tile<F, 128, true>(context, task, grid);
  launch_tile<F, 128, false>(context, task, grid);
}

void launch_wide(Context& context, WideTask task, int tokens) {
  const Packed& weights = task.product.weights;
  const bool grouped = task.groups.list != nullptr;
  if (!grouped && multiply_short(context, task.product, task.normed, tokens, task.slices_apart)) return;
  if (weights.has_group_scales()) return launch_scaled(context, task, tokens);

  const int token_blocks = grouped ? task.groups.most : ceil_div(task.product.in.count, tokens);
  task.neighbours = std::min(token_blocks, grouped ? 1 : kWideNeighbours);

  task.read_once = grouped ? tokens == 16 : token_blocks == 1;
  const dim3 grid(ceil_div(weights.tiles, kWideTiles) * task.neighbours, ceil_div(token_blocks, task.neighbours),
                  (grouped ? 1 : weights.banks) * task.slices_apart);
  if (weights.format == Format::kNvfp4) return launch_format<Format::kNvfp4>(context, task, tokens, grid);
  if (weights.format == Format::kMxfp8) return launch_format<Format::kMxfp8>(context, task, tokens, grid);
  launch_format<Format::kBf16>(context, task, tokens, grid);
}

struct WideShape {
  int tokens = 16;
  int slices_apart = 1;
};

// The largest tile that the rows fill; then, while multiprocessors would idle, slices apart and smaller tiles.
WideShape choose_shape(const Context& context, const Packed& weights, int rows, bool may_split) {
  WideShape shape;
  while (shape.tokens < std::min(rows, 128)) shape.tokens *= 2;
  const auto blocks = [&] {
    return ceil_div(weights.tiles, kWideTiles) * weights.banks * shape.slices_apart * ceil_div(rows, shape.tokens);
  };
  if (may_split && 2 * blocks() <= context.multiprocessors()) shape.slices_apart = weights.slices;
  while (shape.tokens > 16 && 2 * blocks() <= context.multiprocessors()) shape.tokens /= 2;
  return shape;
}

Partials multiply_apart(Context& context, const Packed& weights, RowsView in, const WideShape& shape) {
  const int stride = weights.tiles * kTileRows;
  auto* sums = context.scratch<float>(static_cast<size_t>(weights.banks) * shape.slices_apart * in.count * stride);
  const Output out{Output::Kind::kPartial, sums, stride, stride};
  if (!multiply_piped(context, {weights, in, out}, {}, shape.slices_apart)) {
    launch_wide(context, {.product = {weights, in, out}, .slices_apart = shape.slices_apart}, shape.tokens);
  }
  return {sums, shape.slices_apart, in.count, stride};
}

}  // namespace

void multiply_wide(Context& context, const Product& product) {
  if (multiply_piped(context, product)) return;
  const WideShape shape = choose_shape(context, product.weights, product.in.count, true);
  if (shape.slices_apart == 1) return launch_wide(context, {.product = product}, shape.tokens);
  const Partials partials = multiply_apart(context, product.weights, product.in, shape);
  launch(context, AddSlices{{}, product, partials},
         ceil_div(4 * product.weights.tiles * product.in.count, AddSlices::kThreads));
}

int wide_group_tokens(double mean_tokens) {
  // A block costs as much as this many more tokens would; an expert's count varies by about its square root.
  constexpr double kOverheadTokens = 40;
  const auto cost = [&](int tokens) {
    double blocks = 0;
    for (const double spread : {-1.3, -0.5, 0.0, 0.5, 1.3}) {
      blocks += std::ceil(std::max(1.0, mean_tokens + spread * std::sqrt(mean_tokens)) / tokens);
    }
    return blocks * (tokens + kOverheadTokens);
  };
  int best = 16;
  for (const int tokens : {32, 64, 128}) best = cost(tokens) < cost(best) ? tokens : best;
  return best;
}

void multiply_wide(Context& context, const Product& product, const Groups& groups) {
  launch_wide(context, {.product = product, .groups = groups}, groups.tokens);
}

Partials multiply_wide_by_bank(Context& context, const Packed& weights, RowsView in) {
  return multiply_apart(context, weights, in, choose_shape(context, weights, in.count, true));
}

void multiply_wide_and_mix(Context& context, const Product& product, RowsView normed, int streams) {
  if (multiply_piped(context, product, normed)) return;
  launch_wide(
      context,
      {.product = product, .normed = normed, .streams = streams, .inverse_streams = 1.0F / static_cast<float>(streams)},
      choose_shape(context, product.weights, product.in.count, false).tokens);
}

}  // namespace lockstep::cuda
