// The indexer: scores a row's complete blocks, and lists the best of them in rising order. Rows under the budget skip
// both. Each kernel releases the next at once, so that a round of short contexts is not held up by their starts.
#pragma once

#include "backends/cuda/attention/attend_layout.cuh"

namespace lockstep::cuda::attention {

// The scores of a range of rows. Their common factor 1 / sqrt(width) is left out, since only their order counts.
struct Scores {
  float* values;
  int stride;
  Tiling tiling;

  [[nodiscard]] __device__ float* of(int row) const { return values + int64_t{row - tiling.first_row} * stride; }
};

// Grid: tiles of rows, shares of the blocks. A warp holds 32 block keys in registers, as the rows of two mma tiles, and
// takes them past eight query rows at a time. A score is one chain of mma for each head, added in head order. Decoding
// is bound by reading the keys, and prompts by the tensor cores.
struct Score : Kernel {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kMaxSharedBytes = 64 * 1024;
  static constexpr int kChunks = kIndexWidth / 8;  // of 16 bytes
  Arguments args;
  Scores scores;

  // Odd rows swap the halves of each 128 bytes, which keeps two neighbouring rows in different banks.
  [[nodiscard]] __device__ uint4* query_chunk(int row, int chunk) const {
    return dynamic_shared<uint4>() + row * args.index_heads * kChunks + (chunk ^ (row % 2 * 4));
  }

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.segments}, .writes = {scores.values}, .releases_early = true};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    const RowTile tile = find_tile(args.batch, scores.tiling, static_cast<int>(blockIdx.x));
    const int last_position = tile.position + tile.rows - 1;
    const int blocks = args.complete_blocks(last_position);
    const int own_start = static_cast<int>(blockIdx.y) * kThreads;
    if (tile.rows == 0 || last_position < args.first_sparse || own_start >= blocks) return turn.skip();
    const Bf16* ahead = key_of(tile, min(own_start + thread_index(), blocks - 1));
    prefetch_to_l2(ahead);
    prefetch_to_l2(ahead + kIndexWidth / 2);
    turn.wait();

    stage_queries(tile);
    uint4 keys[4][4];
    int first = own_start + warp_index() * 32;
    load_keys(keys, tile, first, blocks);
    wait_for_copies<0>();
    __syncthreads();
    while (first < blocks) {
      for (int row = 0; row < tile.rows; row += 8) score_rows(keys, tile, row, first);
      first += static_cast<int>(gridDim.y) * kThreads;
      if (first < blocks) load_keys(keys, tile, first, blocks);
    }
  }

  [[nodiscard]] __device__ const Bf16* key_of(const RowTile& tile, int block) const {
    return args.block_key_at(args.place_of(tile.lane, block << args.block_shift));
  }

  __device__ void stage_queries(const RowTile& tile) const {
    const int row_chunks = args.index_heads * kChunks;
    for (int row = warp_index(); row < round_up(tile.rows, 8); row += kThreads / 32) {
      const bool present = row < tile.rows && tile.position + row >= args.first_sparse;
      const Bf16* from = args.index_queries + int64_t{tile.first_row + (present ? row : 0)} * row_chunks * 8;

      for (int chunk = thread_in_warp(); chunk < row_chunks; chunk += 32) {
        copy_async(query_chunk(row, chunk), from + chunk * 8, present);
      }
    }
    commit_copies();
  }

  // A quad takes four neighbouring blocks. Keys and queries enter the mma in the same shuffled order of dimensions.
  __device__ void load_keys(uint4 (&keys)[4][4], const RowTile& tile, int first, int blocks) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const auto* key =
          reinterpret_cast<const uint4*>(key_of(tile, min(first + (thread_in_warp() & ~3) + i, blocks - 1)));
#pragma unroll
      for (int part = 0; part < 4; ++part) keys[i][part] = key[part * 4 + thread_in_warp() % 4];
    }
  }

  __device__ void score_rows(const uint4 (&keys)[4][4], const RowTile& tile, int first_row, int first_block) const {
    const int own_row = first_row + thread_in_warp() / 4;
    float totals[2][4] = {};
#pragma unroll 2
    for (int head = 0; head < args.index_heads; ++head) {
      float sums[2][4] = {};
#pragma unroll
      for (int part = 0; part < 4; ++part) {
        const uint4 q = query_chunk(own_row, part % 2 * 4 + thread_in_warp() % 4)[head * kChunks + part / 2 * 8];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint4 upper = keys[2 * i][part];
          const uint4 lower = keys[2 * i + 1][part];
          multiply_add(sums[i], {upper.x, lower.x, upper.y, lower.y}, q.x, q.y);
          multiply_add(sums[i], {upper.z, lower.z, upper.w, lower.w}, q.z, q.w);
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[i / 4][i % 4] += fmaxf(sums[i / 4][i % 4], 0);
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = first_row + thread_in_warp() % 4 * 2 + i;
      if (row >= tile.rows) continue;
      *reinterpret_cast<float4*>(scores.of(tile.first_row + row) + first_block + (thread_in_warp() & ~3)) = {
          totals[0][i], totals[0][i + 2], totals[1][i], totals[1][i + 2]};
    }
  }
};

// Grid: rows. Scores are never negative or NaN, so their bits order as integers: up to three histograms find the least
// score that is chosen, digit by digit, and the lowest blocks that tie with it fill the budget. A thread keeps 32
// scores in registers between the passes, and longer rows are read again. It is bound by latency and by the issue rate.
template <int Threads>
struct Select : Kernel {
  static constexpr int kThreads = Threads;
  static constexpr int kBlocksPerMultiprocessor = 1024 / Threads;
  static constexpr int kHeld = 32;  // scores of a thread
  static constexpr int kStretch = kThreads * kHeld;
  static constexpr int kDigitBits = 11;
  static constexpr int kBins = 1 << kDigitBits;
  static constexpr int kOwnBins = kBins / kThreads;
  Arguments args;
  Scores scores;

  // The scores that start with the digits found so far.
  struct Bin {
    uint32_t least;
    int scores;
    int wanted;  // of them
  };

  struct alignas(16) Shared {
    int histogram[kBins + 4];  // what is not counted goes to entry kBins
    uint4 marks[kThreads / 4];
    uint32_t warp_totals[kThreads / 32];
    Bin bin;
  };

  struct Counted {
    uint32_t before;
    uint32_t total;
  };

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.rows}, .writes = {args.chosen}, .releases_early = true};
  }

  __device__ void run(Turn turn) const {
    __shared__ Shared shared;
    turn.release_early();
    const int row = scores.tiling.first_row + static_cast<int>(blockIdx.x);
    const RowInfo entry = args.batch.rows[row];
    if (entry.segment == kNone || entry.position < args.first_sparse) return turn.skip();

    const int blocks = args.complete_blocks(entry.position);
    for (int bin = thread_index(); bin < kBins; bin += kThreads) shared.histogram[bin] = 0;
    __syncthreads();
    turn.wait();
    if (threadIdx.x == 0) args.chosen_by(row)[args.budget_blocks] = blocks;

    uint32_t held[kHeld];
    load(held, row, 0, blocks);
    Bin bin{0, blocks, args.budget_blocks};
#pragma unroll 1
    for (int open_bits = 31; open_bits > 0 && bin.wanted < bin.scores;) {
      const int shift = max(open_bits - kDigitBits, 0);
      for (int first = 0; first < blocks; first += kStretch) {
        if (blocks > kStretch) load(held, row, first, blocks);
        if (!has_scores(first, blocks)) continue;
#pragma unroll
        for (const uint32_t score : held) {
          atomicAdd(&shared.histogram[min((score - bin.least) >> shift, uint32_t{kBins})], 1);
        }
      }
      bin = next_digit(shared, bin, shift, 1 << (open_bits - shift));
      open_bits = shift;
    }
    list(shared, held, bin, row, blocks);
  }

  __device__ static bool has_scores(int first, int blocks) { return first + warp_index() * 32 * kHeld < blocks; }

  // A warp holds 1,024 neighbouring scores. Those past the end are zeros, which lose every tie.
  __device__ void load(uint32_t (&held)[kHeld], int row, int first, int blocks) const {
    const int own = first + warp_index() * 32 * kHeld + thread_in_warp();
    const uint32_t* from = reinterpret_cast<const uint32_t*>(scores.of(row)) + own;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) held[i] = i * 32 < blocks - own ? from[i * 32] : 0;
  }

  // The sums of `own` over the threads before this one, and over all. A barrier must come before the next call.
  __device__ static Counted prefix_sum(Shared& shared, uint32_t own) {
    const auto inclusive = [](uint32_t value) {
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const uint32_t lower = __shfl_up_sync(kWholeWarp, value, distance);
        if (thread_in_warp() >= distance) value += lower;
      }
      return value;
    };
    const uint32_t in_warp = inclusive(own);
    if (thread_in_warp() == 31) shared.warp_totals[warp_index()] = in_warp;
    __syncthreads();
    const uint32_t of_warp = thread_in_warp() < kThreads / 32 ? shared.warp_totals[thread_in_warp()] : 0;
    const uint32_t warps = inclusive(of_warp);
    return {__shfl_sync(kWholeWarp, warps - of_warp, warp_index()) + in_warp - own, __shfl_sync(kWholeWarp, warps, 31)};
  }

  // Leaves the histogram empty.
  __device__ static Bin next_digit(Shared& shared, Bin so_far, int shift, int digits) {
    __syncthreads();
    const int first_bin = kBins - (thread_index() + 1) * kOwnBins;
    int counts[kOwnBins];
    int own = 0;
#pragma unroll
    for (int i = 0; i < kOwnBins; ++i) {
      counts[i] = first_bin < digits ? shared.histogram[first_bin + i] : 0;
      shared.histogram[first_bin + i] = 0;
      own += counts[i];
    }
    int wanted = so_far.wanted - static_cast<int>(prefix_sum(shared, own).before);
#pragma unroll
    for (int i = kOwnBins - 1; i >= 0; --i) {
      if (wanted > 0 && wanted <= counts[i])
        shared.bin = {so_far.least + (static_cast<uint32_t>(first_bin + i) << shift), counts[i], wanted};
      wanted -= counts[i];
    }
    __syncthreads();
    return shared.bin;
  }

  // Which of this thread's 32 neighbouring blocks reach `least`.
  __device__ static uint32_t marks_of(Shared& shared, const uint32_t (&held)[kHeld], uint32_t least) {
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kHeld; i += 4) {
      const auto reach = [&](int j) { return __ballot_sync(kWholeWarp, held[i + j] >= least); };
      const uint4 four = {reach(0), reach(1), reach(2), reach(3)};
      if (thread_in_warp() == 0) shared.marks[(warp_index() * kHeld + i) / 4] = four;
    }
    __syncwarp();
    return reinterpret_cast<const uint32_t*>(shared.marks)[threadIdx.x];
  }

  // Unless all of `bin` is wanted, its scores are equal.
  __device__ void list(Shared& shared, uint32_t (&held)[kHeld], Bin bin, int row, int blocks) const {
    const bool tied = bin.wanted < bin.scores;
    const int wanted_ties = tied ? bin.wanted : 0;
    int better_so_far = 0;
    int ties_so_far = 0;
    for (int first = 0; first < blocks; first += kStretch) {
      if (blocks > kStretch) load(held, row, first, blocks);
      uint32_t better = 0;
      uint32_t ties = 0;
      if (has_scores(first, blocks)) {
        better = marks_of(shared, held, bin.least + (tied ? 1 : 0));
        if (tied) ties = marks_of(shared, held, bin.least) & ~better;
      }
      const Counted counted = prefix_sum(shared, (static_cast<uint32_t>(__popc(better)) << 16) | __popc(ties));
      const int ties_before = min(ties_so_far + static_cast<int>(counted.before & 0xFFFFU), wanted_ties);
      for (int left = wanted_ties - ties_before; left > 0 && ties != 0; --left, ties &= ties - 1) {
        better |= ties & (0 - ties);
      }
      int32_t* to = args.chosen_by(row) + better_so_far + (counted.before >> 16) + ties_before;
      for (; better != 0; better &= better - 1) {
        *to++ = first + thread_index() * kHeld + __ffs(static_cast<int>(better)) - 1;
      }
      better_so_far += static_cast<int>(counted.total >> 16);
      ties_so_far += static_cast<int>(counted.total & 0xFFFFU);
      __syncthreads();
    }
  }
};

}  // namespace lockstep::cuda::attention
