#include "backends/cuda/matmul/input_sums.h"

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/scaled_unit.cuh"

namespace lockstep::cuda {
namespace {

// A warp takes a unit of eight rows.
struct SumInputs : Kernel {
  static constexpr int kThreads = 128;
  static constexpr int kWarpBytes = 8 * 2 * kScaledUnitColumns;
  static constexpr int kMaxSharedBytes = kThreads / 32 * kWarpBytes;
  Packed weights;
  RowsView in;
  InputSumsView sums;
  bool releases_early;

  [[nodiscard]] Footprint footprint() const { return {.writes = {sums.data}, .releases_early = releases_early}; }

  __device__ __forceinline__ void run(Turn turn) const {
    turn.release_early();
    const unsigned job = blockIdx.x * (kThreads / 32) + warp_index();
    const auto index = static_cast<int>(job % sums.row_stride);
    const int bank = small_quotient(index, weights.units);
    const int first = (index - bank * weights.units) * kScaledUnitColumns;
    const int row = min(static_cast<int>(job / sums.row_stride) * 8 + thread_in_warp() / 4, in.count - 1);
    const int c = thread_in_warp() % 4;
    const Bf16* from = in.row(row) + bank * weights.columns + first + 8 * c;
    // Chunk i of row g is in place i ^ g.
    const SharedAddress own = shared_base() + warp_index() * kWarpBytes;
    const auto place = [&](int g, int chunk) { return own + g * 2 * kScaledUnitColumns + (chunk ^ g) * 16; };
    turn.wait();
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const int column = quarter * kQuarterColumns;
      copy_async(place(thread_in_warp() / 4, 4 * quarter + c), from + column, first + column + 8 * c < weights.columns);
    }
    commit_copies();
    wait_for_copies<0>();
    __syncwarp();
    InputSums all;
    all.take_unit(weights.layout,
                  [&](int quarter) { return place(thread_in_warp() % 8, 4 * quarter + thread_in_warp() / 8); });
    uint4* to = sums.data + sums.place(0, row, index);
    reinterpret_cast<uint32_t*>(to)[c] = all.operand(0);
    if (weights.layout.has_short_runs()) reinterpret_cast<uint32_t*>(to + sums.part_stride)[c] = all.operand(1);
  }
};

}  // namespace

InputSumsView sum_inputs(Context& context, const Product& product, bool grouped) {
  const auto& [weights, in, out] = product;
  if (!weights.has_group_scales() || weights.layout.bias_terms == 0) return {};
  const int row_stride = weights.units * (grouped ? 1 : weights.banks);
  const int part_stride = in.count * row_stride;
  const InputSumsView sums{context.scratch<uint4>(size_t{1} * weights.layout.biased_parts() * part_stride), row_stride,
                           part_stride};
  // A short kernel gives the product too little time to fetch its weights.
  launch(context, SumInputs{{}, weights, in, sums, in.count <= 128},
         ceil_div(ceil_div(in.count, 8) * row_stride, SumInputs::kThreads / 32));
  return sums;
}

}  // namespace lockstep::cuda
