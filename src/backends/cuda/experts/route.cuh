// One warp chooses one row's experts from the router's sums.
#pragma once

#include "backends/cuda/primitives/arithmetic.cuh"
#include "backends/cuda/primitives/shared.cuh"
#include "ops/batch.h"

namespace lockstep::cuda {

constexpr int kMostExperts = 512;
constexpr int kMostChosen = 16;
// A warp's shared memory: its groups' best logits, a count, the result, and the candidates with room for padding.
constexpr int kRoutingBytes = 256 + (kMostExperts + 8) * 8;

struct Routing {
  const float* logits;  // [rows][stride]; the shared expert's gate follows the experts
  const RowInfo* rows;
  float* weights;  // one a pair
  int row_count;
  int stride;
  int count;
  int chosen;
  bool normalize;

  [[nodiscard]] __device__ bool live(int row) const { return rows[row].segment != kNone; }
  [[nodiscard]] __device__ const float* logits_of(int row) const { return logits + row * stride; }

  // Thread r gets the expert of rank r, or kNone from `chosen` on. The lower index wins a tie.
  //
  // Of sixteen groups' best logits, the `chosen`-th is a floor that few experts reach; those few are ranked in full.
  __device__ __forceinline__ int choose(const float* row, SharedAddress scratch) const {
    const SharedAddress ranked = scratch + 64;
    const SharedAddress candidates = scratch + 256;
    const int thread = thread_in_warp();
    float values[16];
    load_logits(row, values);
    float best = fmaxf(-INFINITY, values[0]);
#pragma unroll
    for (int i = 1; i < 16; ++i) best = fmaxf(best, values[i]);
    const float floor = chosen_th(fmaxf(best, __shfl_xor_sync(kWholeWarp, best, 16)), scratch);

    uint32_t reaching = 0;
#pragma unroll
    for (int i = 0; i < 16; ++i) reaching |= values[i] >= floor ? 1U << i : 0;
    int total = 0;
#pragma unroll 1
    for (unsigned active; (active = __ballot_sync(kWholeWarp, reaching != 0)) != 0; total += __popc(active)) {
      if (reaching == 0) continue;
      const int i = 31 - __clz(reaching);
      reaching ^= 1U << i;
      const int expert = i / 4 * 128 + thread * 4 + i % 4;
      const int place = total + __popc(active & ((1U << thread) - 1));
      store_shared(candidates + place * 8, uint2{~static_cast<uint32_t>(expert), rising_key(row[expert])});
    }
    if (thread < 8) store_shared(candidates + (total + thread) * 8, uint2{});
    __syncwarp();
#pragma unroll 1
    for (int i = thread; i < total; i += 32) {
      const uint2 mine = load_shared_pair(candidates + i * 8);
      const auto beats = [&](uint32_t low, uint32_t high) {
        return joined(low, high) > joined(mine.x, mine.y) ? 1 : 0;
      };
      int rank = 0;
#pragma unroll 1
      for (int first = 0; first < total; first += 8) {
#pragma unroll
        for (int other = 0; other < 8; other += 2) {
          const uint4 two = load_shared_quad(candidates + (first + other) * 8);
          rank += beats(two.x, two.y) + beats(two.z, two.w);
        }
      }
      if (rank < chosen) store_shared(ranked + rank * 4, ~mine.x);
    }
    __syncwarp();
    if (thread >= chosen) return kNone;
    // Only a row of NaN has too few candidates, and then any experts will do.
    return total < chosen ? thread : static_cast<int>(load_shared_word(ranked + thread * 4));
  }

  // The softmax weight of each thread's `expert`.
  __device__ float weigh(const float* row, int expert) const {
    const float logit = expert != kNone ? row[expert] : 0;
    const float lead = __shfl_sync(kWholeWarp, logit, 0);
    const float weight = expert != kNone ? expf(logit - lead) : 0;
    float share = normalize ? weight : 0;
#pragma unroll 1
    for (int other = thread_in_warp(); !normalize && other < count; other += 32) share += expf(row[other] - lead);
    return weight * hardware_reciprocal(warp_sum(share));
  }

 private:
  __device__ static uint64_t joined(uint32_t low, uint32_t high) { return uint64_t{high} << 32 | low; }

  // Orders floats as unsigned numbers.
  __device__ static uint32_t rising_key(float value) {
    return bits_of(value) ^ (static_cast<uint32_t>(__float_as_int(value) >> 31) | 0x80000000U);
  }

  // Past the experts a thread holds NaN, which is never best and reaches no floor.
  __device__ __forceinline__ void load_logits(const float* row, float (&values)[16]) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float4 four = reinterpret_cast<const float4*>(row)[i * 32 + thread_in_warp()];
      values[4 * i] = four.x;
      values[4 * i + 1] = four.y;
      values[4 * i + 2] = four.z;
      values[4 * i + 3] = four.w;
    }
    if (count == kMostExperts) return;
#pragma unroll
    for (int i = 0; i < 16; ++i) values[i] = i / 4 * 128 + thread_in_warp() * 4 + i % 4 < count ? values[i] : NAN;
  }

  // Threads t and t + 16 hold the same of sixteen values.
  __device__ __forceinline__ float chosen_th(float value, SharedAddress scratch) const {
    if (thread_in_warp() < 16) store_shared(scratch + thread_in_warp() * 4, bits_of(value));
    __syncwarp();
    int reached = 0;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4 others = load_shared_quad(scratch + thread_in_warp() / 16 * 32 + i * 16);
      for (const uint32_t other : {others.x, others.y, others.z, others.w})
        reached += __uint_as_float(other) >= value ? 1 : 0;
    }
    reached += __shfl_xor_sync(kWholeWarp, reached, 16);
    const uint32_t key = __reduce_max_sync(kWholeWarp, reached >= chosen ? rising_key(value) : 0);
    return __uint_as_float(key ^ (static_cast<uint32_t>(static_cast<int32_t>(~key) >> 31) | 0x80000000U));
  }
};

}  // namespace lockstep::cuda
