// How one block finds the best ranks of a row without sorting it. Every thread of the block makes every call here.
//
// The scan left each tile's largest logit, so a search reads only the tiles that can hold a key above its floor.
#pragma once

#include "backends/cuda/sampler/sample_row.cuh"

namespace lockstep::cuda::sampler {

constexpr int kDrawWarps = kDrawThreads / 32;
constexpr int kMostTiles = kMaxSampleColumns / kTileColumns;
constexpr int kRankKeyBits = 32 + kRankColumnBits;
constexpr RankKey kLowestKey = RankKey{0x00800000} << kRankColumnBits;  // of the lowest finite logit
constexpr RankKey kNoCeiling = RankKey{1} << kRankKeyBits;

struct DrawShared {
  RowReader reader;  // here, since the kernel has no registers to spare
  RowReader own_reader;
  RankKey keys[kDrawThreads];
  double weights[kDrawThreads];
  double shares[kDrawThreads];
  int bins[kDrawThreads];
  uint64_t warp_values[kDrawWarps];
  uint16_t tiles[kMostTiles];
  int tile_count;
  int key_count;
};

// Every thread gets the same bits. It is also a barrier.
template <typename T, typename Join>
__device__ T across_block(DrawShared& shared, T value, Join join) {
  value = across_warp(value, join);
  if (thread_in_warp() == 0) memcpy(&shared.warp_values[warp_index()], &value, sizeof value);
  __syncthreads();
  memcpy(&value, &shared.warp_values[thread_in_warp() % kDrawWarps], sizeof value);
  __syncthreads();
  return across_warp<kDrawWarps>(value, join);
}

class RowRanks {
 public:
  __device__ RowRanks(const RowReader& reader, const float* tile_leads, DrawShared& shared)
      : reader_(reader), tile_leads_(tile_leads), shared_(shared) {}

  [[nodiscard]] __device__ const RowReader& reader() const { return reader_; }
  [[nodiscard]] __device__ DrawShared& shared() const { return shared_; }
  [[nodiscard]] __device__ float tile_lead(int tile) const { return tile_leads_[tile]; }
  // No key of the tile is above this, and tiles are in the order of their best keys.
  [[nodiscard]] __device__ RankKey tile_key(int tile) const { return rank_key(tile_leads_[tile], tile * kTileColumns); }

  [[nodiscard]] __device__ RankKey best_tile_key() const {
    RankKey best = 0;
    for (int tile = thread_index(); tile < reader_.tiles(); tile += kDrawThreads) best = Larger{}(best, tile_key(tile));
    return across_block(shared_, best, Larger{});
  }

  [[nodiscard]] __device__ RankKey best_in_tile(int tile) const {
    Eight values = RowReader::widen(reader_.fetch(tile));
    reader_.adjust(tile, values);
    RankKey best = 0;
#pragma unroll
    for (int i = 0; i < kThreadColumns; ++i) best = Larger{}(best, rank_key(values.at[i], first_column(tile) + i));
    return across_warp(best, Larger{});
  }

  // Calls `visit(key, logit)` for each key from `floor` up, in no fixed order or thread. Ends with a barrier.
  template <typename Visit>
  __device__ void for_keys_from(RankKey floor, Visit visit) const {
    if (thread_index() == 0) shared_.tile_count = 0;
    __syncthreads();
    for (int tile = thread_index(); tile < reader_.tiles(); tile += kDrawThreads) {
      if (tile_key(tile) >= floor) shared_.tiles[atomicAdd(&shared_.tile_count, 1)] = static_cast<uint16_t>(tile);
    }
    __syncthreads();
    const int count = shared_.tile_count;
    const float least = logit_of(floor);
    uint4 next{};
    // Each step fetches one tile ahead of the one that it works on.
    for (int index = warp_index() - kDrawWarps; index < count; index += kDrawWarps) {
      const uint4 packed = next;
      if (index + kDrawWarps < count) next = reader_.fetch(shared_.tiles[index + kDrawWarps]);
      if (index < 0) continue;
      const int tile = shared_.tiles[index];
      Eight values = RowReader::widen(packed);
      reader_.adjust(tile, values);
      unsigned left = 0;
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i) left |= values.at[i] < least ? 0U : 1U << i;
      for (; left != 0; left &= left - 1) {
        const int i = __ffs(static_cast<int>(left)) - 1;
        const float logit = values.pick(i);
        const RankKey key = rank_key(logit, first_column(tile) + i);
        if (key >= floor) visit(key, logit);
      }
    }
    __syncthreads();
  }

  // A radix select: raises `floor` until between `least` and `most` keys lie from it up to under `ceiling`. It stays
  // where it is if there are fewer.
  [[nodiscard]] __device__ RankKey raised_floor(RankKey floor, RankKey ceiling, int least, int most) const {
    constexpr int kDigitBits = 9;
    static_assert(1 << kDigitBits == kDrawThreads, "a thread to a bin");
    RankKey prefix = 0;
    for (int shift = (kRankKeyBits - 1) / kDigitBits * kDigitBits; shift >= 0; shift -= kDigitBits) {
      // Bins run from the highest digit down. The first also counts what lies above the prefix.
      shared_.bins[thread_index()] = 0;
      for_keys_from(floor, [&](RankKey key, float) {
        const RankKey digit = (key - prefix) >> shift;
        if (key < ceiling) atomicAdd(&shared_.bins[digit < kDrawThreads ? kDrawThreads - 1 - digit : 0], 1);
      });
      const int through = bins_through_own();
      constexpr int kNoBin = 0x7FFFFFFF;
      const int found =
          across_block(shared_, through >= least ? through << kDigitBits | thread_index() : kNoBin, Smaller{});
      if (found == kNoBin) break;
      prefix |= static_cast<RankKey>(kDrawThreads - 1 - found % kDrawThreads) << shift;
      floor = Larger{}(floor, prefix);
      if (found >> kDigitBits <= most) break;
    }
    return floor;
  }

  // Puts the best `count` keys under `ceiling` into shared.keys, best first. Returns how many there are.
  __device__ int sort_best(int count, RankKey ceiling = kNoCeiling) const {
    RankKey floor = ceiling == kNoCeiling ? quick_floor(count) : kLowestKey;
    int found = 0;
    for (;;) {
      if (thread_index() == 0) shared_.key_count = 0;
      for_keys_from(floor, [&](RankKey key, float) {
        if (key >= ceiling) return;
        const int index = atomicAdd(&shared_.key_count, 1);
        if (index < kDrawThreads) shared_.keys[index] = key;
      });
      found = shared_.key_count;
      if (found <= kDrawThreads) break;
      floor = raised_floor(floor, ceiling, count, kDrawThreads);
    }
    sort_keys(found);
    return Smaller{}(found, count);
  }

 private:
  // A thread counts the keys above its own. They are distinct, and there are seldom more than a few dozen.
  __device__ void sort_keys(int count) const {
    const bool holds = thread_index() < count;
    const RankKey own = holds ? shared_.keys[thread_index()] : 0;
    int rank = 0;
    if (holds) {
#pragma unroll 8
      for (int other = 0; other < count; ++other) rank += shared_.keys[other] > own ? 1 : 0;
    }
    __syncthreads();
    if (holds) shared_.keys[rank] = own;
    __syncthreads();
  }

  // A key that at least `count` keys reach, and usually few more: the count-th best lead of twice as many groups of
  // tiles. A group's tiles are far apart, since a real model's likely tokens are neighbours.
  [[nodiscard]] __device__ RankKey quick_floor(int count) const {
    const int groups = Smaller{}(Smaller{}(round_up(2 * count, 32), kDrawThreads), reader_.tiles());
    if (count > groups) return kLowestKey;
    RankKey best = 0;
    if (thread_index() < groups) {
#pragma unroll 4
      for (int tile = thread_index(); tile < reader_.tiles(); tile += groups) best = Larger{}(best, tile_key(tile));
    }
    __syncthreads();
    shared_.keys[thread_index()] = best;
    __syncthreads();
    sort_keys(groups);
    return Larger{}(shared_.keys[count - 1] - (kTileColumns - 1), kLowestKey);  // the lead may be in the last column
  }

  // The sum of the bins up to and including the thread's.
  [[nodiscard]] __device__ int bins_through_own() const {
    int through = shared_.bins[thread_index()];
    for (int distance = 1; distance < 32; distance *= 2) {
      const int lower = __shfl_sync(kWholeWarp, through, (thread_in_warp() + 32 - distance) % 32);
      if (thread_in_warp() >= distance) through += lower;
    }
    shared_.bins[thread_index()] = through;
    __syncthreads();
    for (int warp = 0; warp < warp_index(); ++warp) through += shared_.bins[warp * 32 + 31];
    return through;
  }

  const RowReader& reader_;
  const float* tile_leads_;
  DrawShared& shared_;
};

}  // namespace lockstep::cuda::sampler
