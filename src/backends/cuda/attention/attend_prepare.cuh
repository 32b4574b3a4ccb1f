// Norms and rotates a row's queries and keys, and writes its part of the pages. A warp takes one head, eight values a
// thread. All addresses, weights and angles are ready before the wait, which leaves one load and one store after it.
#pragma once

#include "backends/cuda/attention/attend_layout.cuh"

namespace lockstep::cuda::attention {

struct HeadNorm {
  const float* weight;  // null: no norm
  float epsilon;
};

struct Preparation {
  HeadNorm query_norm;
  HeadNorm key_norm;
  HeadNorm index_query_norm;
  HeadNorm index_key_norm;
  const float* frequencies;
  int rotary_pairs;
  float rotary_scale;
  SpatialPairs spatial;
  int index_width;
  int tasks;   // a row's: KV heads, the indexer's key, query heads, the indexer's query heads
  bool early;  // releases the indexer's kernels at once, as they do theirs
};

inline constexpr int kPrepareWarps = 4;

struct Eight {
  float4 low;
  float4 high;
};

// Takes one head through its norm and rotation, by way of the warp's own shared memory.
class HeadMaker {
 public:
  __device__ HeadMaker(const Preparation& how, HeadNorm norm, int width, int position, Shift shift, float* values)
      : how_(how), norm_(norm), width_(width), position_(position), shift_(shift), values_(values) {
    if (norm.weight != nullptr && present()) {
      const float4* weight = reinterpret_cast<const float4*>(norm.weight) + 2 * thread_in_warp();
      weight_ = {weight[0], weight[1]};
    }
    if (thread_in_warp() < how.rotary_pairs) first_rotation_ = rotation(thread_in_warp());
  }

  [[nodiscard]] __device__ bool present() const { return thread_in_warp() * 8 < width_; }
  [[nodiscard]] __device__ uint4 load(const Bf16* head) const {
    return present() ? reinterpret_cast<const uint4*>(head)[thread_in_warp()] : uint4{};
  }
  __device__ static Eight widen(uint4 bits) { return {widened({bits.x, bits.y}), widened({bits.z, bits.w})}; }

  __device__ void make(Eight x) const {
    if (norm_.weight != nullptr) {
      const float squares = warp_sum(dot_of(x.low, x.low) + dot_of(x.high, x.high));
      const float scale = rsqrtf(squares * hardware_reciprocal(static_cast<float>(width_)) + norm_.epsilon);
      x = {times(scaled(x.low, scale), weight_.low), times(scaled(x.high, scale), weight_.high)};
    }
    reinterpret_cast<Eight*>(values_)[thread_in_warp()] = x;
    __syncwarp();
    for (int pair = thread_in_warp(); pair < how_.rotary_pairs; pair += 32) {
      const float2 by = pair < 32 ? first_rotation_ : rotation(pair);
      const float a = values_[pair];
      const float b = values_[pair + how_.rotary_pairs];
      values_[pair] = fmaf(a, by.x, -(b * by.y));
      values_[pair + how_.rotary_pairs] = fmaf(b, by.x, a * by.y);
    }
    __syncwarp();
  }

  [[nodiscard]] __device__ uint4 in_order() const { return gather(thread_in_warp() * 4, 1); }
  // Of each 32 values, a thread of an mma quad needs every fourth pair.
  [[nodiscard]] __device__ uint4 in_fragment_order() const {
    return gather(thread_in_warp() / 4 * 16 + thread_in_warp() % 4, 4);
  }

 private:
  [[nodiscard]] __device__ uint4 gather(int first_pair, int step) const {
    const float2* pairs = reinterpret_cast<const float2*>(values_) + first_pair;
    const auto at = [&](int i) { return pack_bf16(pairs[i * step].x, pairs[i * step].y); };
    return {at(0), at(1), at(2), at(3)};
  }

  [[nodiscard]] __device__ float2 rotation(int pair) const {
    const float2 unit =
        cosine_sine(static_cast<float>(how_.spatial.place(pair, position_, shift_)) * how_.frequencies[pair]);
    return {unit.x * how_.rotary_scale, unit.y * how_.rotary_scale};
  }

  const Preparation& how_;
  HeadNorm norm_;
  int width_;
  int position_;
  Shift shift_;
  float* values_;
  Eight weight_{};
  float2 first_rotation_{};
};

__device__ inline void store_head(Bf16* to, int padded_width, uint4 bits) {
  if (thread_in_warp() * 8 < padded_width) reinterpret_cast<uint4*>(to)[thread_in_warp()] = bits;
}

__device__ inline bool all_finite(uint4 bits) {
  // An exponent of all ones carries into its sign bit.
  const auto carries = [](uint32_t pair) { return (pair & 0x7F807F80U) + 0x00800080U; };
  return ((carries(bits.x) | carries(bits.y) | carries(bits.z) | carries(bits.w)) & 0x80008000U) == 0;
}

// Rows that share a tile of values give the later ones a weight of zero, which would not stop a NaN. So a value that
// is not finite is stored as zeros and its key as NaN: that spoils exactly the rows that see it.
__device__ inline void prepare_key(const Arguments& args, const HeadMaker& maker, const Bf16* key, Bf16* to) {
  const uint4 raw = maker.load(key);
  const uint4 value = maker.load(key + args.kv_heads * args.head_width);
  const bool spoiled = __ballot_sync(kWholeWarp, !all_finite(value)) != 0;
  maker.make(HeadMaker::widen(raw));
  store_head(to, args.padded_width, spoiled ? uint4{~0U, ~0U, ~0U, ~0U} : maker.in_order());
  store_head(to + args.padded_width, args.padded_width, spoiled ? uint4{} : value);
}

// The row that ends a block makes its key. Raw keys of this pass come from the input, since other warps write them.
__device__ inline void prepare_index_key(const Arguments& args, const HeadMaker& maker, const Bf16* raw, int place,
                                         int rows_above) {
  const int block = 1 << args.block_shift;
  const uint4 own = maker.load(raw);
  if (((place + 1) & (block - 1)) == 0) {
    Eight sum{};
#pragma unroll 4
    for (int back = block - 1; back >= 0; --back) {
      const Eight x = HeadMaker::widen(maker.load(back > rows_above ? args.raw_index_key_at(place - back)
                                                                    : raw - int64_t{back} * args.projected.stride));
      sum = {plus(sum.low, x.low), plus(sum.high, x.high)};
    }
    const float share = hardware_reciprocal(static_cast<float>(block));
    maker.make({scaled(sum.low, share), scaled(sum.high, share)});
    store_head(args.block_key_at(place), kIndexWidth, maker.in_order());
  }
  store_head(args.raw_index_key_at(place), kIndexWidth, own);
}

// Grid: rows, groups of tasks.
struct Prepare : Kernel {
  static constexpr int kThreads = kPrepareWarps * 32;
  Arguments args;
  Preparation how;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.rows, args.batch.segments},
            .writes = {args.pages, args.queries, args.index_queries},
            .releases_early = how.early};
  }

  __device__ void run(Turn turn) const {
    __shared__ Eight staging[kPrepareWarps][32];
    turn.release_early();
    float* values = reinterpret_cast<float*>(staging[threadIdx.x / 32]);
    const int row = static_cast<int>(blockIdx.x);
    const int task = static_cast<int>(blockIdx.y * kPrepareWarps + threadIdx.x / 32);
    const RowInfo entry = args.batch.rows[row];
    if (entry.segment == kNone || task >= how.tasks) return turn.skip();

    const Bf16* queries = args.projected.row(row);
    const Bf16* keys = queries + args.query_column(args.query_heads);
    const Bf16* index_queries = keys + 2 * args.kv_heads * args.head_width;
    const int head = task - args.kv_heads - (args.index_heads > 0 ? 1 : 0);
    if (head < 0) {
      const Segment& segment = args.batch.segments[entry.segment];
      const int rows_above = row - segment.first_row;
      const int place = args.place_of(segment.lane, entry.position);
      if (task < args.kv_heads) {
        const HeadMaker maker(how, how.key_norm, args.head_width, entry.position, entry.shift, values);
        turn.wait();
        prepare_key(args, maker, keys + task * args.head_width, args.key_at(place, task));
      } else {
        const int block_start = entry.position >> args.block_shift << args.block_shift;
        const HeadMaker maker(how, how.index_key_norm, how.index_width, block_start, entry.block_shift, values);
        turn.wait();
        prepare_index_key(args, maker, index_queries + args.index_heads * how.index_width, place, rows_above);
      }
    } else if (head < args.query_heads) {
      const HeadMaker maker(how, how.query_norm, args.head_width, entry.position, entry.shift, values);
      turn.wait();
      maker.make(HeadMaker::widen(maker.load(queries + args.query_column(head))));
      store_head(args.queries + (int64_t{row} * args.query_heads + head) * args.padded_width, args.padded_width,
                 maker.in_fragment_order());
    } else {
      const int index_head = head - args.query_heads;
      const HeadMaker maker(how, how.index_query_norm, how.index_width, entry.position, entry.shift, values);
      turn.wait();
      if (entry.position < args.first_sparse) return;
      maker.make(HeadMaker::widen(maker.load(index_queries + index_head * how.index_width)));
      store_head(args.index_queries + (int64_t{row} * args.index_heads + index_head) * kIndexWidth, kIndexWidth,
                 maker.in_order());
    }
  }
};

}  // namespace lockstep::cuda::attention
