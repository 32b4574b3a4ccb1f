// What the narrow product does with a tile's sums.
#pragma once

#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/scaled_unit.cuh"
#include "backends/cuda/matmul/twin.h"

namespace lockstep::cuda {

// Thread 4 g + c of a tile's first warp gets rows g and g + 8 for tokens 2 c and 2 c + 1, as `multiply_add` leaves
// them.
struct TileSums {
  float at[4];
};

// Writes a thread's sums to the rows of the output that its two tokens go to.
template <Output::Kind K>
class RowSink {
 public:
  // A row of kNone takes nothing.
  __device__ RowSink(const Output& out, const Packed& weights, int bank, int even_row, int odd_row)
      : data_(static_cast<Element*>(out.data)) {
    const int g = thread_in_warp() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = i == 0 ? even_row : odd_row;
      to_[i] = row * out.stride + g;
      columns_[i] = row == kNone ? 0 : out.columns - g;
      scales_[i] = K == Output::Kind::kPartial ? 1 : weights.row_scale(bank, 8 * i + g);
      compute_now(to_[i]);
      compute_now(columns_[i]);
    }
  }

  __device__ __forceinline__ void operator()(int tile, const TileSums& sums) const {
    const int column = tile * (K == Output::Kind::kGated ? 8 : kTileRows);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float upper = scaled(sums.at[i], scales_[0]);
      const float lower = scaled(sums.at[2 + i], scales_[1]);
      const Element first = element(K == Output::Kind::kGated ? gated(upper, lower) : upper);
      if (column < columns_[i]) data_[to_[i] + column] = first;
      if (K != Output::Kind::kGated && column + 8 < columns_[i]) (data_ + (to_[i] + column))[8] = element(lower);
    }
  }

 private:
  static constexpr bool kFloats = K == Output::Kind::kFloat || K == Output::Kind::kPartial;
  using Element = std::conditional_t<kFloats, float, Bf16>;

  __device__ static Element element(float value) {
    if constexpr (kFloats) {
      return value;
    } else {
      return to_bf16(value);
    }
  }

  Element* data_;
  int to_[2];
  int columns_[2];
  float scales_[2];
};

// The same for any kind but a mix, in fewer registers and more time.
class LeanRowSink {
 public:
  __device__ LeanRowSink(const Output& out, const Packed& weights, int bank, int even_row, int odd_row)
      : out_(out), weights_(weights), bank_(bank), rows_{even_row, odd_row} {}

  __device__ __forceinline__ void operator()(int tile, const TileSums& sums) const {
    const auto g = static_cast<int>(thread_anew() / 4);
    const float scales[] = {weights_.row_scale(bank_, g), weights_.row_scale(bank_, 8 + g)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      int row = rows_[i];
      compute_now(row);
      if (row != kNone)
        store_sums(out_, row, tile, g, scaled(sums.at[i], scales[0]), scaled(sums.at[2 + i], scales[1]));
    }
  }

 private:
  const Output& out_;
  const Packed& weights_;
  int bank_;
  int rows_[2];
};

template <Twin T, Output::Kind K>
using SinkOf = std::conditional_t<T != Twin::kNone, LeanRowSink, RowSink<K>>;

template <typename Sink>
__device__ Sink consecutive_rows(const Output& out, const Packed& weights, int first, int count) {
  const int token = thread_in_warp() % 4 * 2;
  return {out, weights, 0, token < count ? first + token : kNone, token + 1 < count ? first + token + 1 : kNone};
}

}  // namespace lockstep::cuda
