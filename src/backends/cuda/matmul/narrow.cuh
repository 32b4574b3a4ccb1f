// The narrow product of one block: up to eight tokens, held in shared memory, against some of a matrix's tiles.
//
// A warp takes one slice of one tile at a time, and streams its weights through a ring of its own, so warps meet only
// to add a tile's slices. Memory limits a large matrix, and unpacking nearly so. A small one waits on its own
// instructions, about 3 ns each, so the ring is filled and every address is made ready before the kernel's wait.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/narrow_plan.h"
#include "backends/cuda/matmul/narrow_sinks.cuh"
#include "backends/cuda/matmul/scaled_narrow.cuh"
#include "backends/cuda/matmul/weight_ring.cuh"

namespace lockstep::cuda {

template <Twin T = Twin::kNone>
struct NarrowKernel : Kernel {
  static constexpr int kThreads = 32 * (T != Twin::kNone ? kScaledWarps : kNarrowWarps);
  // Two, so that the next kernel has registers.
  static constexpr int kBlocksPerMultiprocessor = kStartsEarly && !(T == Twin::kFull && kIsDatacentreBlackwell) ? 2 : 1;
  static constexpr int kMaxSharedBytes = kPortableSharedBytes;
  static constexpr int kHopperSharedBytes = kHopperAloneBytes;
};

// A block's tokens in shared memory, padded with zeros to whole units. Chunk i (16 bytes) of token t is in place i ^ t.
class NarrowInput {
 public:
  // `format` is a constant.
  __device__ __forceinline__ NarrowInput(SharedAddress base, Format format, const Packed& weights,
                                         const NarrowPlan& plan)
      : start_(base + plan.input_offset), stride_(plan.input_stride), chunks_(weights.columns / 8) {
    const int unit = (format == Format::kScaled ? kScaledUnitColumns : kUnitColumns) / 8;
    if (chunks_ % unit == 0) return;
    for (int i = thread_index(); i < unit * plan.tokens; i += static_cast<int>(blockDim.x)) {
      if (i % unit >= chunks_ % unit) store_shared(chunk(i / unit, chunks_ / unit * unit + i % unit), uint4{});
    }
  }

  [[nodiscard]] __device__ NarrowInput moved(int bytes) const {
    NarrowInput other = *this;
    other.start_ += bytes;
    return other;
  }

  [[nodiscard]] __device__ SharedAddress chunk(int token, int index) const {
    return start_ + token * stride_ + (index ^ token) * 16;
  }

  // Threads `thread` of `threads` copy consecutive rows; `mine` is this thread's first chunk of the first.
  __device__ void fetch(const Bf16* mine, int row_stride, int count, int thread, int threads) const {
#pragma unroll 1
    for (int index = thread; index < chunks_; index += threads, mine += 8 * threads) {
      const Bf16* from = mine;
#pragma unroll 1
      for (int token = 0; token < count; ++token, from += row_stride) copy_async(chunk(token, index), from);
    }
  }

  // One warp copies one row.
  __device__ void fetch_by_warp(int token, const Bf16* row) const {
    SharedAddress to = chunk(token, thread_in_warp());
    row += 8 * thread_in_warp();
#pragma unroll 1
    for (int index = thread_in_warp(); index < chunks_; index += 32, to += 512, row += 256) copy_async(to, row);
  }

  __device__ static void wait() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
  }

 private:
  SharedAddress start_;
  int stride_;
  int chunks_;
};

// Adds a unit's products. `input` is where this thread's row of the first matrix is, `unit` units before.
__device__ __forceinline__ void multiply_unit(float (&sums)[4], const Fragments& fragments, SharedAddress input,
                                              int unit) {
  uint32_t tokens[2][4];
  load_matrices(tokens[0], input + unit * 2 * kUnitColumns);
  load_matrices(tokens[1], (input ^ 64) + unit * 2 * kUnitColumns);
#pragma unroll
  for (int step = 0; step < 4; ++step) {
    multiply_add(sums, fragments.at[step], tokens[step / 2][step % 2 * 2], tokens[step / 2][step % 2 * 2 + 1]);
  }
}

// A warp can keep its first `Held` units unpacked in registers, so that only their products remain when the input
// arrives. With `Short` (the plan must be) it unpacks them after the kernel's wait and runs straight through; else the
// plan must allow holding, and it unpacks them before the wait. With `SharesSums`, see `share_sums`.
template <Format F, Twin T = Twin::kNone, int Held = 0, bool Short = false, bool SharesSums = false>
class NarrowProduct {
 public:
  __device__ NarrowProduct(SharedAddress base, const Packed& weights, const NarrowPlan& plan)
      : weights_(weights),
        plan_(plan),
        warp_(uniform(warp_index())),
        team_(warp_ * plan.team_multiplier >> 8),
        slice_(warp_ - team_ * weights.slices),
        units_(min(weights.slice_units, weights.units - slice_ * weights.slice_units)),
        ring_(base + plan.ring_offset + warp_ * plan.stages * slot_bytes(), base + warp_ * kMostStages * kBarrierBytes,
              plan.stages, slot_bytes(), plan.read_once) {
    const int token = min(thread_in_warp() % 8, plan.tokens - 1);
    input_ = base + plan.input_offset + token * plan.input_stride + slice_ * weights.slice_units * kInputBytes +
             (thread_in_warp() / 8 ^ token) * 16;
    const int c = min(thread_in_warp() % 4, (plan.tokens - 1) / 2);  // threads past the tokens repeat the last ones
    partial_ = base + plan.partial_offset + warp_ * plan.partial_stride + c * 128 + thread_in_warp() / 4 * 16;
    stores_partial_ = slice_ != 0 && c == thread_in_warp() % 4 ? 1 : 0;
    compute_now(input_);
    compute_now(partial_);
    if constexpr (!kScaled) compute_now(stores_partial_);
  }

  [[nodiscard]] __device__ int team() const { return team_; }
  [[nodiscard]] __device__ int slice() const { return slice_; }
  __device__ void move_input(int bytes) { input_ += bytes; }

  // The block takes every `parts`-th tile from `part` on.
  __device__ void take_share(int part, int parts) {
    take_tiles(team_ < plan_.teams ? team_ * parts + part : weights_.tiles, plan_.teams * parts);
  }

  // The same for one team.
  __device__ void take_tiles(int first, int step) {
    tile_ = first;
    tile_step_ = step;
    const int tile_bytes = weights_.units * stride();
    runs_ = {weights_.data + (size_t{1} * tile_ * tile_bytes + slice_ * weights_.slice_units * stride()),
             uniform(small_quotient(max(weights_.tiles - tile_, 0) + tile_step_ - 1, tile_step_)), units_ * stride(),
             tile_step_ * tile_bytes - units_ * stride()};
  }

  // Starts to fetch the share's weights, before the kernel's wait. `prepare` must follow the wait.
  __device__ void start(int bank) {
    runs_.next += size_t{static_cast<uint32_t>(bank * weights_.tiles * weights_.units)} * stride();
    ring_.start(runs_, plan_.early_stages, true);
  }

  // In place of `start` and `prepare`, for an expert, which may be a cached one.
  __device__ void start_expert(int expert) {
    int64_t offset = int64_t{expert * weights_.tiles * weights_.units} * stride();
    if (weights_.bank_offsets != nullptr) offset = uniform_offset(weights_.bank_offsets[expert]);
    runs_.next += offset;
    ring_.start(runs_, plan_.stages);
  }

  // Just before the kernel's wait. No product has used the loads yet, so fences keep the refills from overtaking them.
  __device__ __forceinline__ void hold() {
    if constexpr (Held > 0 && !Short) {
      static_assert(Held == kHeldUnits);
      if (tile_ >= weights_.tiles) return;
      UnitAddress unit = offsets_.plus(ring_.front());
      hold_units<0, 2>(unit);
      unit = unit.plus(2 * unit_bytes(F));
      if (plan_.stage_units == 2) {
        ring_.fill_from(plan_.early_stages);
        fence_bulk();
        ring_.pop();
        unit = offsets_.plus(ring_.front());
      }
      hold_units<2, 2>(unit);
      fence_bulk();
    }
  }

  // After the kernel's wait, once the input has been asked for.
  __device__ __forceinline__ void prepare() {
    if (tile_ >= weights_.tiles) return;
    if constexpr (Short) {
      short_stage_ = offsets_.plus(ring_.front());
      hold_units<0, Held>(short_stage_);
    } else {
      if (Held == 0 || plan_.stage_units != 2) ring_.fill_from(plan_.early_stages);
      if (Held > 0) ring_.pop();
    }
  }

  // By the whole block, once the input has arrived: the sums of the inputs that biases multiply, for all tiles. They
  // take the kernel's own bytes, `shared_sums_bytes` of them.
  __device__ __forceinline__ void share_sums(SharedAddress base) {
    if constexpr (kScaled) {
      const ScaledLayout& layout = weights_.layout;
      if (layout.bias_terms == 0) return;
      const int first = slice_ * weights_.slice_units;
      const SharedAddress own = base + kNarrowOwnOffset + 4 * thread_in_warp();
      shared_sums_ = own + first * shared_sums_bytes(layout);
#pragma unroll 1
      for (int unit = warp_; unit < weights_.units; unit += static_cast<int>(blockDim.x / 32))
        store_input_sums(layout, input_ + (unit - first) * kInputBytes, own + unit * shared_sums_bytes(layout));
      __syncthreads();
    }
  }

  [[nodiscard]] __device__ int first_tile() const { return tile_; }
  [[nodiscard]] __device__ int tile_step() const { return tile_step_; }

  // The input must have arrived. A tile's first warp calls `sink(tile, sums)`; the sums lack the rows' scales.
  template <typename Sink>
  __device__ __forceinline__ void run(Sink sink) {
    if constexpr (Held > 0) {
      if (tile_ >= weights_.tiles) return;
      TileSums sums{};
#pragma unroll
      for (int i = 0; i < (Short ? kShortUnits : Held); ++i) {
        multiply_unit(sums.at, i < Held ? held_[i] : unpack_unit<F>(short_stage_.plus(i * unit_bytes(F))), input_, i);
      }
      if constexpr (!Short) sum_slice(sums.at);
      if (weights_.slices > 1) add_slices(sums.at, false);
      if (slice_ == 0) sink(tile_, sums);
    } else {
#pragma unroll 1
      while (tile_ < weights_.tiles) {
        TileSums sums{};
        if constexpr (kScaled) {
          sum_scaled_slice(sums.at, false);
        } else {
          sum_slice(sums.at);
        }
        end_tile(sums, sink);
      }
    }
  }

  // The same after `arrive()`, which waits for the input. With group scales the warp first rehearses one unit, on
  // whatever shared memory holds: each jump into code that has not run yet costs a third of a microsecond.
  template <bool MayRehearse = true, typename Arrive, typename Sink>
  __device__ __forceinline__ void run_after(const Arrive& arrive, Sink& sink) {
    if constexpr (kScaled && MayRehearse) {
#pragma unroll 1
      for (int rehearsals = uniform(1); rehearsals > 0 || tile_ < weights_.tiles; --rehearsals) {
        TileSums sums{};
        if (tile_ < weights_.tiles) sum_scaled_slice(sums.at, rehearsals > 0);
        rehearsals > 0 ? arrive() : end_tile(sums, sink);
      }
    } else {
      arrive();
      run(sink);
    }
  }

 private:
  static constexpr bool kScaled = F == Format::kScaled;
  static constexpr int kInputBytes = 2 * (kScaled ? kScaledUnitColumns : kUnitColumns);
  static_assert(!kScaled || Held == 0);

  [[nodiscard]] __device__ int stride() const { return kScaled ? weights_.unit_stride : unit_bytes(F); }
  [[nodiscard]] __device__ int slot_bytes() const { return plan_.stage_units * stride(); }

  __device__ __forceinline__ void sum_scaled_slice(float (&sums)[4], bool rehearses) {
    with_layout<T>(weights_.layout, [&]<bool IsConstant>(const ScaledLayout& layout) LOCKSTEP_INLINED {
      const unsigned thread = thread_anew();
      SharedAddress input = input_;
      SharedAddress input_sums = shared_sums_;
      int left = rehearses ? 1 : units_;
#pragma unroll 1
      do {
        SharedAddress unit = ring_.front(!rehearses);
        int count = min(left, plan_.stage_units);
        left -= count;
#pragma unroll 1
        do {
          add_scaled_unit<IsConstant, SharesSums>(sums, read_anew<IsConstant>(layout, unit), unit, input, input_sums,
                                                  thread);
          unit += layout.unit_bytes();
          input += kInputBytes;
          input_sums += shared_sums_bytes(layout);
        } while (--count > 0);
        if (!rehearses) ring_.pop();
      } while (left > 0);
    });
  }

  template <typename Sink>
  __device__ __forceinline__ void end_tile(TileSums& sums, Sink& sink) {
    const int tile = tile_;
    tile_ += tile_step_;
    if (weights_.slices > 1) add_slices(sums.at, tile_ < weights_.tiles);
    if (slice_ == 0) sink(tile, sums);
  }

  template <int First, int Count>
  __device__ __forceinline__ void hold_units(const UnitAddress& unit) {
#pragma unroll
    for (int i = 0; i < Count; ++i) {
      held_[First + i] = unpack_unit<F>(unit.plus(i * unit_bytes(F)));
#pragma unroll
      for (int j = 0; j < 16; ++j) compute_now(held_[First + i].at[j / 4][j % 4]);
    }
  }

  __device__ __forceinline__ void sum_slice(float (&sums)[4]) {
    SharedAddress input = input_ + Held * kInputBytes;
    int left = units_ - Held;
#pragma unroll 1
    do {
      UnitAddress unit = offsets_.plus(ring_.front());
      int count = min(left, plan_.stage_units);
      left -= count;
      if (F == Format::kNvfp4 && Held == 0 && count == kShortUnits) {
#pragma unroll
        for (int i = 0; i < kShortUnits; ++i)
          multiply_unit(sums, unpack_unit<F>(unit.plus(i * unit_bytes(F))), input, i);
        input += kShortUnits * kInputBytes;
        ring_.pop();
        continue;
      }
#pragma unroll 1
      for (; count >= 2; count -= 2, unit = unit.plus(2 * unit_bytes(F)), input += 2 * kInputBytes) {
        multiply_unit(sums, unpack_unit<F>(unit), input, 0);
        multiply_unit(sums, unpack_unit<F>(unit.plus(unit_bytes(F))), input, 1);
      }
      if (count == 1) {
        multiply_unit(sums, unpack_unit<F>(unit), input, 0);
        input += kInputBytes;
      }
      ring_.pop();
    } while (left > 0);
  }

  __device__ __forceinline__ void add_slices(float (&sums)[4], bool more_tiles) const {
    const auto add = [&](int slice) {
      const uint4 other = load_shared_quad(partial_ + slice * plan_.partial_stride);
      sums[0] += __uint_as_float(other.x);
      sums[1] += __uint_as_float(other.y);
      sums[2] += __uint_as_float(other.z);
      sums[3] += __uint_as_float(other.w);
    };
    // Group scales leave no register for `stores_partial_`.
    if (kScaled ? slice_ != 0 && static_cast<int>(thread_anew() % 4 * 2) < plan_.tokens : stores_partial_ != 0)
      store_shared(partial_, uint4{bits_of(sums[0]), bits_of(sums[1]), bits_of(sums[2]), bits_of(sums[3])});
    sync_group(1 + team_, 32 * weights_.slices);
    if (slice_ == 0 && weights_.slices == kMostSlices) {
#pragma unroll
      for (int slice = 1; slice < kMostSlices; ++slice) add(slice);
    } else if (slice_ == 0) {
#pragma unroll 1
      for (int slice = 1; slice < weights_.slices; ++slice) add(slice);
    }
    if (more_tiles) sync_group(1 + team_, 32 * weights_.slices);
  }

  const Packed& weights_;
  const NarrowPlan& plan_;
  int warp_;
  int team_;
  int slice_;
  int units_;
  WeightRing ring_;
  UnitAddress offsets_ = kScaled ? UnitAddress{} : UnitAddress::offsets<F>();
  SharedAddress input_;
  SharedAddress shared_sums_ = 0;
  SharedAddress partial_;
  int stores_partial_;
  WeightRuns runs_{};
  int tile_ = 0;
  int tile_step_ = 0;
  UnitAddress short_stage_;
  Fragments held_[Held > 0 ? Held : 1];
};

// Which tiles and tokens a block takes. Blocks that read the same weights are neighbours.
struct NarrowShare {
  int part;
  int first = 0;
  int count;

  __device__ NarrowShare(const NarrowPlan& plan, int block, int tokens) : part(block), count(tokens) {
    if (plan.token_groups == 1) return;
    part = uniform(small_quotient(block, plan.token_groups));
    first = (block - part * plan.token_groups) * plan.tokens;
    count = min(plan.tokens, tokens - first);
  }
};

// Calls `body` with the format as a type whose `value` is a constant.
template <Twin T, typename Body>
__device__ __forceinline__ void with_format(Format format, Body body) {
  if constexpr (T != Twin::kNone) {
    body(std::integral_constant<Format, Format::kScaled>());
  } else {
    if (format == Format::kNvfp4) return body(std::integral_constant<Format, Format::kNvfp4>());
    if (format == Format::kMxfp8) return body(std::integral_constant<Format, Format::kMxfp8>());
    body(std::integral_constant<Format, Format::kBf16>());
  }
}

// A product of consecutive rows, as blocks of any kernel.
struct NarrowJob {
  Product product;
  NarrowPlan plan;

  template <Twin T, Output::Kind K, int Held = 0, bool Short = false, bool Rehearses = false>
  __device__ __forceinline__ void run(Turn turn, int block) const {
    const auto multiply = [&](auto format) LOCKSTEP_INLINED {
      const SharedAddress base = shared_base();
      const NarrowShare share(plan, block, product.in.count);
      NarrowProduct<decltype(format)::value, T, Held, Short> narrow(base, product.weights, plan);
      narrow.take_share(share.part, plan.tile_blocks);
      narrow.start(0);
      const NarrowInput input(base, decltype(format)::value, product.weights, plan);
      const auto sink = consecutive_rows<SinkOf<T, K>>(product.out, product.weights, share.first, share.count);
      const Bf16* mine = product.in.row(share.first) + 8 * thread_index();
      compute_now(mine);
      narrow.hold();
      const auto arrive = [&]() LOCKSTEP_INLINED {
        turn.wait();
        input.fetch(mine, product.in.stride, share.count, thread_index(), static_cast<int>(blockDim.x));
        narrow.prepare();
        NarrowInput::wait();
      };
      narrow.template run_after<Rehearses>(arrive, sink);
    };
    if constexpr (T != Twin::kNone) {
      if (product.weights.format == Format::kBf16) return multiply(std::integral_constant<Format, Format::kBf16>());
    }
    with_format<T>(product.weights.format, multiply);
  }
};

}  // namespace lockstep::cuda
