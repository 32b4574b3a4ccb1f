// One warp chooses one row's experts from the router's sums.
#pragma once

#include "backends/cuda/arithmetic.cuh"
#include "ops/batch.h"

namespace lockstep::cuda {

constexpr int kMostExperts = 1024;
constexpr int kMostChosen = 32;

struct Routing {
  const float* logits;  // [rows][stride]; the shared expert's gate follows the experts
  const Row* rows;
  float* weights;  // one a pair
  int row_count;
  int stride;
  int count;
  int chosen;
  bool normalize;

  [[nodiscard]] __device__ bool live(int row) const { return rows[row].segment != kNone; }
  [[nodiscard]] __device__ const float* logits_of(int row) const { return logits + row * stride; }
  // The shared memory that `choose` needs.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int scratch_bytes() const { return count * 8 + (kMostChosen + 2) * 4; }

  // Thread r gets the expert of rank r, for r below `chosen`. The lower index wins a tie.
  //
  // The `chosen`-th best of the threads' own bests is a floor that few experts reach; those few are ranked in full.
  __device__ int choose(int row, unsigned char* scratch) const {
    auto* candidates = reinterpret_cast<uint64_t*>(scratch);
    auto* ranked = reinterpret_cast<int*>(candidates + count);
    int* found = ranked + kMostChosen;
    const int thread = thread_in_warp();
    if (thread == 0) *found = 0;

    uint32_t keys[kMostExperts / 128][4];
    uint32_t best = 0;
#pragma unroll
    for (int i = 0; i < kMostExperts / 128; ++i) {
      const int first = i * 128 + thread * 4;
      const uint4 bits = first < count ? *reinterpret_cast<const uint4*>(logits_of(row) + first) : uint4{};
      keys[i][0] = bits.x;
      keys[i][1] = bits.y;
      keys[i][2] = bits.z;
      keys[i][3] = bits.w;
    }
#pragma unroll
    for (int i = 0; i < kMostExperts / 32; ++i) {
      if (i / 4 * 128 >= count) break;
      uint32_t& key = keys[i / 4][i % 4];
      key = i / 4 * 128 + thread * 4 + i % 4 < count ? max(rising_key(key), 1U) : 0;
      best = max(best, key);
    }
    int better = 0;
#pragma unroll
    for (int other = 0; other < 32; ++other) better += __shfl_sync(kWholeWarp, best, other) > best ? 1 : 0;
    const uint32_t floor = max(__reduce_min_sync(kWholeWarp, better < chosen ? best : 0xFFFFFFFFU), 1U);

    int mine = 0;
#pragma unroll
    for (int i = 0; i < kMostExperts / 32; ++i) {
      if (i / 4 * 128 >= count) break;
      mine += keys[i / 4][i % 4] >= floor ? 1 : 0;
    }
    __syncwarp();
    int place = atomicAdd(found, mine);
#pragma unroll
    for (int i = 0; i < kMostExperts / 32; ++i) {
      if (i / 4 * 128 >= count) break;
      const auto expert = static_cast<uint32_t>(i / 4 * 128 + thread * 4 + i % 4);
      if (keys[i / 4][i % 4] >= floor) candidates[place++] = uint64_t{keys[i / 4][i % 4]} << 32 | ~expert;
    }
    __syncwarp();
    const int total = *found;
    for (int i = thread; i < total; i += 32) {
      const uint64_t candidate = candidates[i];
      int rank = 0;
#pragma unroll 4
      for (int other = 0; other < total; ++other) rank += candidates[other] > candidate ? 1 : 0;
      if (rank < chosen) ranked[rank] = static_cast<int>(~static_cast<uint32_t>(candidate));
    }
    __syncwarp();
    return thread < chosen ? ranked[thread] : kNone;
  }

  // Writes the softmax weight of each thread's `expert`.
  __device__ void weigh(int row, int expert) const {
    const float logit = expert != kNone ? logits_of(row)[expert] : 0;
    const float lead = __shfl_sync(kWholeWarp, logit, 0);
    const float weight = expert != kNone ? expf(logit - lead) : 0;
    float share = normalize ? weight : 0;
    for (int other = thread_in_warp(); !normalize && other < count; other += 32)
      share += expf(logits_of(row)[other] - lead);
    const float total = warp_sum(share);
    if (expert != kNone) weights[row * chosen + thread_in_warp()] = weight / total;
  }

 private:
  // Orders a float's bits as its value is ordered.
  __device__ static uint32_t rising_key(uint32_t bits) {
    return bits ^ (static_cast<uint32_t>(static_cast<int32_t>(bits) >> 31) | 0x80000000U);
  }
};

// The sum over this thread and those before it in the warp.
__device__ inline int running_total(int value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int before = __shfl_up_sync(kWholeWarp, value, distance);
    if (thread_in_warp() >= distance) value += before;
  }
  return value;
}

}  // namespace lockstep::cuda
