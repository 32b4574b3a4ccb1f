// How the sampler's kernels see one row of logits: in tiles of 256 columns, a warp to a tile and eight columns to a
// thread. Bias, penalties and masks are applied as a tile is read, so no adjusted copy of a row is ever stored.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"
#include "ops/sampler_rule.h"

namespace lockstep::cuda::sampler {

constexpr int kThreadColumns = 8;
constexpr int kTileColumns = 32 * kThreadColumns;
constexpr int kSpanTiles = 4;
constexpr int kDrawThreads = 512;  // also the most ranks that are sorted at once

// Weights are relative to the span's own largest logit, or to the lowest float if all are at -infinity.
struct alignas(16) SpanSums {
  float own_lead;
  float own_weight;  // at temperature 1; NaN if the span holds NaN or +infinity
  float lead;
  float weight;  // of the adjusted logits at the row's temperature; only where `draws_wide`
};

// What the scan leaves for the draw.
struct Summaries {
  float* own_tile_leads;  // [rows][spans * kSpanTiles]
  float* tile_leads;      // the same, of the adjusted logits
  float* tile_costs;      // the same: the least `race_cost` against the tile's lead; only where `draws_wide`
  SpanSums* span_sums;    // [rows][spans]
  int spans;
};

struct Eight {
  float at[kThreadColumns];

  // A select, since an index that is not a constant would move the values to local memory.
  [[nodiscard]] __device__ float pick(int index) const {
    float value = at[0];
#pragma unroll
    for (int i = 1; i < kThreadColumns; ++i) value = i == index ? at[i] : value;
    return value;
  }
  template <typename Join>
  [[nodiscard]] __device__ float joined(Join join) const {
    return join(join(join(at[0], at[1]), join(at[2], at[3])), join(join(at[4], at[5]), join(at[6], at[7])));
  }
  template <typename Function>
  [[nodiscard]] __device__ Eight mapped(Function function) const {
    Eight result;
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) result.at[i] = function(at[i], i);
    return result;
  }
};

__device__ inline int first_column(int tile) { return tile * kTileColumns + thread_in_warp() * kThreadColumns; }

// Every thread of an aligned group of `kThreads` gets the same bits.
template <int kThreads = 32, typename T, typename Join>
__device__ T across_warp(T value, Join join) {
#pragma unroll
  for (int distance = kThreads / 2; distance > 0; distance /= 2)
    value = join(value, __shfl_xor_sync(kWholeWarp, value, distance));
  return value;
}

struct Plus {
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
  template <typename T>
  __device__ T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

struct Smaller {
  __device__ float operator()(float a, float b) const { return fminf(a, b); }
  __device__ int operator()(int a, int b) const { return a < b ? a : b; }
};

// The lowest score wins the race of -log(u) / weight. This is a lower bound on that, times 2^32, for a token whose
// weight is 2^-gap_bits. It is 0 wherever u may be 1, so infinite noise is never ruled out.
__device__ inline float race_cost(float doubt, float gap_bits) { return doubt * hardware_exp2(fminf(gap_bits, 90.0F)); }
// 2^32 (1 - u), rounded down.
__device__ inline float doubt_of(uint64_t key) { return static_cast<float>(~static_cast<uint32_t>(key >> 32)); }

__device__ inline float weight_scale(const SamplingSettings& settings) {
  return static_cast<float>(lockstep::kLog2E / temperature_of(settings));
}

__device__ inline bool draws_wide(const SamplingSettings& settings) {
  return !is_greedy(settings) && (settings.top_k <= 0 || settings.top_k > kDrawThreads);
}

__device__ inline bool keeps_whole_row(const SamplingSettings& settings, int columns) {
  return settings.top_k <= 0 || settings.top_k >= columns;
}

class RowReader {
 public:
  RowReader() = default;  // sets nothing, as shared memory requires
  __device__ RowReader(const Sampling& sampling, RowsView logits, int row, const Draw& draw)
      : logits_(logits.row(row)),
        column_tokens_(sampling.column_tokens),
        rows_(sampling.rows),
        draw_(sampling.draws + row),
        rule_(sampling.rules + draw.segment),
        adjustments_(nullptr),
        mask_(nullptr),
        columns_(logits.width),
        adjustment_count_(0) {
    if (sampling.adjustments != nullptr) {
      adjustments_ = sampling.adjustments + rule_->first_adjustment;
      adjustment_count_ = rule_->adjustments;
    }
    if (sampling.masks != nullptr && draw.mask != kNone) mask_ = sampling.masks + draw.mask * ceil_div(columns_, 32);
  }

  // The same row as the model gave it.
  [[nodiscard]] __device__ RowReader unadjusted() const {
    RowReader own = *this;
    own.adjustment_count_ = 0;
    own.mask_ = nullptr;
    return own;
  }

  [[nodiscard]] __device__ int columns() const { return columns_; }
  [[nodiscard]] __device__ int tiles() const { return ceil_div(columns_, kTileColumns); }
  [[nodiscard]] __device__ bool adjusts() const { return adjustment_count_ > 0 || mask_ != nullptr; }
  [[nodiscard]] __device__ float own_logit(int column) const { return to_float(logits_[column]); }
  [[nodiscard]] __device__ Token token_at(int column) const {
    return column_tokens_ != nullptr ? column_tokens_[column] : column;
  }

  // The thread's part of a tile as bf16, with -infinity in columns that do not exist.
  [[nodiscard]] __device__ uint4 fetch(int tile) const {
    constexpr uint32_t kAbsent = 0xFF80;
    const int first = first_column(tile);
    if (first + kThreadColumns <= columns_) {
      uint4 packed = *reinterpret_cast<const uint4*>(logits_ + first);
      if (column_tokens_ == nullptr) return packed;
      const auto hide = [&](uint32_t pair, int2 tokens) {
        if (tokens.x == kNone) pair = (pair & 0xFFFF0000U) | kAbsent;
        return tokens.y == kNone ? (pair & 0xFFFFU) | (kAbsent << 16) : pair;
      };
      const int4 low = *reinterpret_cast<const int4*>(column_tokens_ + first);
      const int4 high = *reinterpret_cast<const int4*>(column_tokens_ + first + 4);
      return {hide(packed.x, {low.x, low.y}), hide(packed.y, {low.z, low.w}), hide(packed.z, {high.x, high.y}),
              hide(packed.w, {high.z, high.w})};
    }
    const auto one = [&](int column) -> uint32_t {
      return column < columns_ && token_at(column) != kNone ? logits_[column].bits : kAbsent;
    };
    const auto pair = [&](int column) { return one(column) | (one(column + 1) << 16); };
    return {pair(first), pair(first + 2), pair(first + 4), pair(first + 6)};
  }

  [[nodiscard]] __device__ static Eight widen(uint4 packed) {
    const Octet values = Octet::unpack(packed);
    return Eight{}.mapped([&](float, int i) { return values.at[i]; });
  }

  // `doubt_of` each of the thread's columns of a tile.
  [[nodiscard]] __device__ Eight doubts(int tile, uint64_t position) const {
    Eight doubts;
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) {
      doubts.at[i] = doubt_of(token_key(position, token_at(Smaller{}(first_column(tile) + i, columns_ - 1))));
    }
    return doubts;
  }

  // The whole warp calls this.
  __device__ void adjust(int tile, Eight& values) const {
    if (adjustment_count_ > 0) apply_adjustments(tile, values);
    const int first = first_column(tile);
    if (mask_ == nullptr || first >= columns_) return;
    const uint32_t allowed = mask_[first / 32] >> (first % 32);
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) values.at[i] = ((allowed >> i) & 1U) != 0 ? values.at[i] : -HUGE_VALF;
  }

 private:
  // An index under 32 places before the first adjustment from `token` on. The warp probes 32 places a step.
  [[nodiscard]] __device__ int seek(Token token) const {
    int first = 0;
    for (int count = adjustment_count_; count > 32;) {
      count = ceil_div(count, 32);
      const int last = first + (thread_in_warp() + 1) * count - 1;
      first += count * __popc(__ballot_sync(kWholeWarp, last < adjustment_count_ && adjustments_[last].token < token));
    }
    return first;
  }

  // Each thread works out one entry of the list, then hands it to the thread that holds its column.
  __device__ void apply_adjustments(int tile, Eight& values) const {
    const int begin = tile * kTileColumns;
    const int end = begin + kTileColumns < columns_ ? begin + kTileColumns : columns_;
    for (int index = seek(begin) + thread_in_warp();; index += 32) {
      const Token token = index < adjustment_count_ ? adjustments_[index].token : end;
      const bool inside = token >= begin && token < end;
      const float logit = inside && token_at(token) != kNone
                              ? adjusted_logit(own_logit(token), adjustments_[index], rule_->settings, *draw_, rows_)
                              : -HUGE_VALF;
      for (unsigned left = __ballot_sync(kWholeWarp, inside); left != 0; left &= left - 1) {
        const int source = __ffs(static_cast<int>(left)) - 1;
        const int offset = __shfl_sync(kWholeWarp, token, source) - first_column(tile);
        const float value = __shfl_sync(kWholeWarp, logit, source);
#pragma unroll
        for (int i = 0; i < kThreadColumns; ++i) values.at[i] = i == offset ? value : values.at[i];
      }
      if (__ballot_sync(kWholeWarp, token >= end) != 0) return;
    }
  }

  const Bf16* logits_;
  const Token* column_tokens_;
  const RowInfo* rows_;
  const Draw* draw_;
  const LaneRule* rule_;
  const Adjustment* adjustments_;
  const uint32_t* mask_;
  int columns_;
  int adjustment_count_;
};

}  // namespace lockstep::cuda::sampler
