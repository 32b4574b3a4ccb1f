// The least and the most that each logit can be. Every block turns the input into two bytes a value for itself, and a
// warp streams whole tiles through its ring. Memory limits it.
#pragma once

#include "backends/cuda/matmul/weight_ring.cuh"
#include "backends/cuda/screen/screen_copy.cuh"

namespace lockstep::cuda::screen {

// For `Fours` of tokens. Column 2 t of the B operand has token t's high bytes, and the next its low ones.
template <int Fours>
struct BoundLogits : Kernel {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kMaxSharedBytes = kPortableSharedBytes;
  static constexpr int kHopperSharedBytes = 227 * 1024;
  static constexpr int kMostStages = 4;
  static constexpr int kStepsOffset = kWarps * kMostStages * kBarrierBytes;
  static constexpr int kInputOffset = kStepsOffset + kMostScreenedRows * sizeof(ScreenRow);
  PackedScreen screen;
  RowsView in;
  RowsView lower;
  RowsView upper;
  int ring_offset;
  int stages;
  int stage_units;

  // Padded, so that eight lines start in different banks.
  LOCKSTEP_HOST_DEVICE static int line_bytes(int units) { return units * kUnitColumns + 16; }

  [[nodiscard]] Footprint footprint() const { return {.writes = {lower, upper}}; }

  // A token's `reach` is its norm.
  __device__ __forceinline__ void cut_token(SharedAddress base, int token) const {
    const auto* row = reinterpret_cast<const uint4*>(in.row(token));
    uint32_t bits = bits_of(kLeastLargest);
#pragma unroll 10
    for (int chunk = thread_in_warp(); chunk < in.width / 8; chunk += 32) bits = larger_magnitude(bits, row[chunk]);
    bits = __reduce_max_sync(kWholeWarp, bits);
    const bool bounded = bits < bits_of(kMostLargest);
    const float step = bounded ? __uint_as_float(bits) / kMostInputCode : 0;
    const float inverse = bounded ? 1 / step : 0;
    float squares = 0;
#pragma unroll 5
    for (int chunk = thread_in_warp(); chunk < screen.units * 8; chunk += 32) {
      const Octet values = Octet::unpack(bounded && chunk < in.width / 8 ? row[chunk] : uint4{});
      uint32_t codes[8];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float steps = values.at[i] * inverse;
        squares = fmaf(steps, steps, squares);
        codes[i] = bits_of(steps + (0x1.8p23F + 128));  // its low 16 bits are the code plus 128
      }
      const auto bytes = [&](uint32_t which) {
        const auto four = [&](const uint32_t* of) {
          return __byte_perm(__byte_perm(of[0], of[1], which), __byte_perm(of[2], of[3], which), 0x5410);
        };
        return uint2{four(codes), four(codes + 4)};
      };
      const uint2 low = bytes(0x40);
      const SharedAddress to = base + kInputOffset + 2 * token * line_bytes(screen.units) + 8 * chunk;
      store_shared(to, bytes(0x51));
      store_shared(to + line_bytes(screen.units), uint2{low.x ^ 0x80808080U, low.y ^ 0x80808080U});
    }
    const float norm = step * fmaxf(sqrtf(warp_sum(squares)), kMostInputCode) * kNormSlack;
    store_shared(base + kStepsOffset + 8 * token, uint2{bits_of(step), bits_of(bounded ? norm : HUGE_VALF)});
  }

  __device__ __forceinline__ void store_bounds(SharedAddress base, int token, int column, ScreenRow row,
                                               const int32_t* sums) const {
    if (token >= in.count || column >= lower.width) return;
    const uint2 own = load_shared_pair(base + kStepsOffset + 8 * token);
    const float sum = fmaf(256, static_cast<float>(sums[0]), static_cast<float>(sums[1]));
    const float estimate = sum * (row.step * __uint_as_float(own.x));
    const float bound = row.reach * __uint_as_float(own.y);
    lower.row(token)[column] = to_bf16(estimate - bound);
    upper.row(token)[column] = to_bf16(estimate + bound);
  }

  __device__ void run(Turn turn) const {
    const SharedAddress base = shared_base();
    const int warp = uniform(warp_index());
    const int first = warp * static_cast<int>(gridDim.x) + static_cast<int>(blockIdx.x);
    const int tile_step = kWarps * static_cast<int>(gridDim.x);
    const int tile_bytes = screen.units * PackedScreen::kUnitBytes;
    const int stage_bytes = stage_units * PackedScreen::kUnitBytes;
    WeightRing ring(base + ring_offset + warp * stages * stage_bytes, base + warp * kMostStages * kBarrierBytes, stages,
                    stage_bytes, true);
    ring.start({screen.codes + size_t{1} * first * tile_bytes, ceil_div(max(screen.tiles - first, 0), tile_step),
                tile_bytes, (tile_step - 1) * tile_bytes},
               stages, true);
    SharedAddress lines[Fours];
#pragma unroll
    for (int four = 0; four < Fours; ++four) {
      const int line = min(8 * four + thread_in_warp() % 8, 2 * in.count - 1);
      lines[four] = base + kInputOffset + line * line_bytes(screen.units) + thread_in_warp() / 8 * 16;
    }
    turn.wait();
#pragma unroll 1
    for (int token = warp; token < in.count; token += kWarps) cut_token(base, token);
    __syncthreads();

#pragma unroll 1
    for (int tile = first; tile < screen.tiles; tile += tile_step) {
      const int column = tile * kTileRows + thread_in_warp() / 4;
      const ScreenRow rows[2] = {screen.rows[column], screen.rows[column + 8]};
      int32_t sums[Fours][4] = {};
#pragma unroll 1
      for (int unit = 0; unit < screen.units; ring.pop()) {
        SharedAddress codes = ring.front() + thread_in_warp() * 16;
#pragma unroll 2
        for (const int end = min(unit + stage_units, screen.units); unit < end; ++unit, codes += 1024) {
          const uint4 halves[2] = {load_shared_quad(codes), load_shared_quad(codes + 512)};
#pragma unroll
          for (int four = 0; four < Fours; ++four) {
            uint32_t tokens[4];
            load_matrices(tokens, lines[four] + unit * kUnitColumns);
            multiply_add_bytes(sums[four], halves[0], tokens[0], tokens[1]);
            multiply_add_bytes(sums[four], halves[1], tokens[2], tokens[3]);
          }
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * Fours; ++i)
        store_bounds(base, i / 2 * 4 + thread_in_warp() % 4, column + i % 2 * 8, rows[i % 2], sums[i / 2] + i % 2 * 2);
    }
  }
};

}  // namespace lockstep::cuda::screen
