// The narrow product of one block: up to eight tokens, held in shared memory, against a run of tiles.
//
// A warp takes one slice of one tile at a time, and streams its weights through a ring of its own, so warps meet only
// to add a tile's slices. The ring is filled before the kernel's wait. Memory limits it, and for small matrices
// latency.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/narrow_plan.h"
#include "backends/cuda/output.cuh"

namespace lockstep::cuda {

struct NarrowKernel : Kernel {
  static constexpr int kThreads = 32 * kNarrowWarps;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kMaxSharedBytes = kPortableSharedBytes;
  static constexpr int kHopperSharedBytes = kHopperNarrowBytes;
};

__device__ inline void wait_for_stage(int stages) {
  static_assert(kMostStages == 8);
  if (stages <= 2) return stages == 2 ? wait_for_copies<1>() : wait_for_copies<0>();
  if (stages <= 4) return stages == 4 ? wait_for_copies<3>() : wait_for_copies<2>();
  if (stages <= 6) return stages == 6 ? wait_for_copies<5>() : wait_for_copies<4>();
  return stages == 8 ? wait_for_copies<7>() : wait_for_copies<6>();
}

__device__ inline unsigned char* staged_input(const NarrowPlan& plan, int token) {
  return dynamic_shared() + plan.input_offset + token * plan.input_stride;
}

// The whole block copies one token's input, padded with zeros to whole units.
__device__ inline void stage_input(const NarrowPlan& plan, const Packed& weights, int token, const Bf16* row) {
  for (int column = thread_index() * 8; column < weights.units * kUnitColumns; column += blockDim.x * 8) {
    const bool present = column < weights.columns;
    copy_async(staged_input(plan, token) + 2 * column, present ? row + column : row, present);
  }
}

__device__ inline void finish_staging() {
  commit_copies();
  wait_for_copies<0>();
  __syncthreads();
}

// Thread 4 g + c of a tile's first warp gets rows g and g + 8 for tokens 2 c and 2 c + 1.
struct TileSums {
  float at[2][2];  // [row][token]
};

class NarrowProduct {
 public:
  // Starts to fetch the weights of part `part` of `parts` of the tiles.
  __device__ NarrowProduct(const Packed& weights, const NarrowPlan& plan, int bank, int part, int parts)
      : weights_(weights), plan_(plan), bank_(bank) {
    team_ = warp_index() / weights.slices;
    slice_ = warp_index() % weights.slices;
    first_tile_ = weights.tiles * part / parts + team_;
    end_tile_ = team_ < plan.teams ? weights.tiles * (part + 1) / parts : 0;
    if (first_tile_ >= end_tile_) return;
    units_ = min(weights.slice_units, weights.units - slice_ * weights.slice_units);
    ring_ = dynamic_shared() + plan.ring_offset + warp_index() * plan.stages * stage_bytes(weights.format);
    source_ = weights.unit_at(bank, first_tile_, slice_ * weights.slice_units) + thread_in_warp() * 16;
    source_tile_ = first_tile_;
    source_bytes_ = units_ * unit_bytes(weights.format);
    for (int stage = 0; stage < plan.stages; ++stage) {
      fetch(ring_ + stage * stage_bytes(weights.format), weights.format);
    }
    const int ahead = source_tile_ < end_tile_ ? min(source_bytes_, plan.prefetch_bytes) : 0;
    for (int offset = thread_in_warp() * 128; offset < ahead; offset += 32 * 128) {
      prefetch_to_l2(source_ - thread_in_warp() * 16 + offset);
    }
  }

  // The inputs must be staged. A tile's first warp calls `sink.begin(tile)` early, for loads that `sink.end(tile,
  // sums)` needs. With `Scaled` the sums include the rows' scales.
  template <bool Scaled = true, typename Sink>
  __device__ void run(Sink sink) {
    const int token = min(thread_in_warp() % 8, plan_.tokens - 1);
    const unsigned char* input =
        staged_input(plan_, token) + slice_ * weights_.slice_units * 2 * kUnitColumns + thread_in_warp() / 8 * 16;
    for (int tile = first_tile_; tile < end_tile_; tile += plan_.teams) {
      float scales[2] = {1, 1};
      if (slice_ == 0) sink.begin(tile);
      if (Scaled && slice_ == 0) {
        for (int half = 0; half < 2; ++half) {
          scales[half] = weights_.row_scale(bank_, tile * kTileRows + 8 * half + thread_in_warp() / 4);
        }
      }
      float sums[4] = {};
      if (weights_.format == Format::kNvfp4) {
        sum_slice<Format::kNvfp4>(sums, input);
      } else if (weights_.format == Format::kMxfp8) {
        sum_slice<Format::kMxfp8>(sums, input);
      } else {
        sum_slice<Format::kBf16>(sums, input);
      }
      if (weights_.slices > 1) add_slices(sums, tile + plan_.teams < end_tile_);
      if (slice_ != 0) continue;
      sink.end(tile, TileSums{{{scaled(sums[0], scales[0]), scaled(sums[1], scales[0])},
                               {scaled(sums[2], scales[1]), scaled(sums[3], scales[1])}}});
    }
  }

 private:
  // Always commits, so that the count of groups in flight stays that of the stages.
  __device__ __forceinline__ void fetch(unsigned char* stage, Format format) {
    if (source_tile_ < end_tile_) {
      const int bytes = min(source_bytes_, stage_bytes(format));
      const int mine = bytes - thread_in_warp() * 16;
#pragma unroll
      for (int offset = 0; offset < stage_bytes(Format::kNvfp4); offset += 512) {
        if (offset < mine) copy_async(stage + thread_in_warp() * 16 + offset, source_ + offset);
      }
      source_ += bytes;
      source_bytes_ -= bytes;
      if (source_bytes_ == 0) {
        source_tile_ += plan_.teams;
        source_bytes_ = units_ * unit_bytes(format);
        source_ += plan_.teams * weights_.units * unit_bytes(format) - source_bytes_;
      }
    }
    commit_copies();
  }

  template <Format F>
  __device__ __forceinline__ static void sum_unit(float (&sums)[4], const unsigned char* unit,
                                                  const unsigned char* input) {
    uint32_t tokens[2][4];
    load_matrices(tokens[0], input);
    load_matrices(tokens[1], input + 64);
    const Fragments fragments = unpack_unit<F>(unit);
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      multiply_add(sums, fragments.at[step], tokens[step / 2][step % 2 * 2], tokens[step / 2][step % 2 * 2 + 1]);
    }
  }

  template <Format F>
  __device__ __forceinline__ void sum_slice(float (&sums)[4], const unsigned char* input) {
#pragma unroll 1
    for (int left = units_; left > 0; left -= stage_units(F)) {
      unsigned char* stage = ring_ + stage_ * stage_bytes(F);
      wait_for_stage(plan_.stages);
      __syncwarp();
#pragma unroll
      for (int i = 0; i < stage_units(F); ++i) {
        if (i < left) sum_unit<F>(sums, stage + i * unit_bytes(F), input + i * 2 * kUnitColumns);
      }
      input += stage_units(F) * 2 * kUnitColumns;
      __syncwarp();
      fetch(stage, F);
      stage_ = stage_ + 1 == plan_.stages ? 0 : stage_ + 1;
    }
  }

  __device__ __forceinline__ void add_slices(float (&sums)[4], bool more_tiles) const {
    const int warp_stride = ceil_div(plan_.tokens, 2) * 8;
    const int c = thread_in_warp() % 4;
    const bool live = 2 * c < plan_.tokens;
    float4* mine = reinterpret_cast<float4*>(dynamic_shared() + plan_.partial_offset) + warp_index() * warp_stride +
                   c * 8 + thread_in_warp() / 4;
    if (slice_ != 0 && live) *mine = {sums[0], sums[1], sums[2], sums[3]};
    sync_group(1 + team_, 32 * weights_.slices);
    if (slice_ == 0 && live) {
#pragma unroll 7
      for (int slice = 1; slice < weights_.slices; ++slice) {
        const float4 other = mine[slice * warp_stride];
        sums[0] += other.x;
        sums[1] += other.y;
        sums[2] += other.z;
        sums[3] += other.w;
      }
    }
    if (more_tiles) sync_group(1 + team_, 32 * weights_.slices);
  }

  const Packed& weights_;
  const NarrowPlan& plan_;
  int bank_;
  int team_;
  int slice_;
  int first_tile_;
  int end_tile_;
  int units_ = 0;
  unsigned char* ring_ = nullptr;
  int stage_ = 0;
  const std::byte* source_ = nullptr;  // this thread's next chunk
  int source_tile_ = 0;
  int source_bytes_ = 0;  // left in that tile's slice
};

// Writes sums to the rows of `out` that this thread's two tokens go to; kNone for no token.
struct RowSink {
  const Output& out;
  int rows[2];

  __device__ static RowSink consecutive(const Output& out, int first, int count) {
    const int token = thread_in_warp() % 4 * 2;
    return {out, {token < count ? first + token : kNone, token + 1 < count ? first + token + 1 : kNone}};
  }
  __device__ void begin(int /*tile*/) const {}
  __device__ void end(int tile, const TileSums& sums) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (rows[i] != kNone) store_sums(out, rows[i], tile, thread_in_warp() / 4, sums.at[0][i], sums.at[1][i]);
    }
  }
};

// A product of consecutive rows, as blocks of any kernel.
struct NarrowJob {
  Product product;
  NarrowPlan plan;

  __device__ __forceinline__ void run(Turn turn, int block) const {
    NarrowProduct narrow(product.weights, plan, 0, block / plan.token_groups, plan.tile_blocks);
    const int first = block % plan.token_groups * plan.tokens;
    const int count = min(plan.tokens, product.in.count - first);
    turn.wait();
    for (int token = 0; token < count; ++token)
      stage_input(plan, product.weights, token, product.in.row(first + token));
    finish_staging();
    narrow.run(RowSink::consecutive(product.out, first, count));
  }
};

}  // namespace lockstep::cuda
