// A row adds its routed experts' outputs in rank order, and the shared one's last.
#pragma once

#include "backends/cuda/experts/route.cuh"
#include "ops/tensor.h"

namespace lockstep::cuda {

struct ExpertOutputs {
  Routing routing;
  RowsView routed;
  RowsView shared;  // may be empty
  RowsView out;
};

// One thread's `Chunk` of one row. It is made before the kernel's wait, and reads the rows and the logits then.
template <typename Chunk>
class Combination {
 public:
  static constexpr int kWords = sizeof(Chunk) / 4;
  struct Words {
    alignas(Chunk) uint32_t at[kWords];
  };

  __device__ __forceinline__ Combination(const ExpertOutputs& all, int row, int column)
      : all_(all),
        is_live_(all.routing.live(row)),
        gate_(all.shared.empty() ? 0 : sigmoid(all.routing.logits_of(row)[all.routing.count])),
        outputs_(all.routed.row(row * all.routing.chosen) + column),
        weights_(all.routing.weights + row * all.routing.chosen),
        to_(all.out.row(row) + column) {
    compute_now(outputs_);
    compute_now(weights_);
    compute_now(to_);
  }

  __device__ static Words load(const Bf16* from) { return *reinterpret_cast<const Words*>(from); }

  // `shared()` gives that expert's output.
  template <typename Shared>
  __device__ __forceinline__ void write(const Shared& shared) {
    constexpr int kInFlight = 10;
    const int stride = all_.routed.stride;
    float total[2 * kWords] = {};
#pragma unroll 1
    for (int left = all_.routing.chosen; left > 0;
         left -= kInFlight, outputs_ += kInFlight * stride, weights_ += kInFlight) {
      Words values[kInFlight] = {};
      float factors[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (i >= left) continue;
        values[i] = load(outputs_ + i * stride);
        factors[i] = weights_[i];
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) add(total, factors[i], values[i]);
    }
    add(total, gate_, shared());
    Words sums;
#pragma unroll
    for (int i = 0; i < kWords; ++i) sums.at[i] = is_live_ ? pack_bf16(total[2 * i], total[2 * i + 1]) : 0;
    *reinterpret_cast<Words*>(to_) = sums;
  }

 private:
  __device__ static void add(float (&total)[2 * kWords], float weight, const Words& words) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      total[2 * i] = fmaf(weight, low_float(words.at[i]), total[2 * i]);
      total[2 * i + 1] = fmaf(weight, high_float(words.at[i]), total[2 * i + 1]);
    }
  }

  const ExpertOutputs& all_;
  bool is_live_;
  float gate_;
  const Bf16* outputs_;
  const float* weights_;
  Bf16* to_;
};

}  // namespace lockstep::cuda
