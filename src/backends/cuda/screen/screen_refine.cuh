// Finds the tokens that a draw may still need, and gives them the full product's logits. The others keep their lower
// bounds, with which they lose too. Latency limits both kernels.
//
// A token's score is its logit after bias, penalties and mask, plus its noise where the whole row races. None of that
// ever falls as the logit rises. So a token whose upper score is under k lower scores is not among the best k.
#pragma once

#include "backends/cuda/matmul/narrow.cuh"
#include "backends/cuda/sampler/sample_row.cuh"

namespace lockstep::cuda::screen {

// Rows g and g + 8 of a tile are stored together, so tokens are kept or ruled out in such pairs.
constexpr int kTilePairs = kTileRows / 2;

struct Scores {
  float* floors;    // [rows][groups]: the best lower score of each group of sampler::kTileColumns tokens
  float* ceilings;  // [rows][groups * sampler::kTileColumns / 2]: each pair's best upper score
  int groups;

  [[nodiscard]] __device__ float* ceilings_of(int row) const {
    return ceilings + row * groups * (sampler::kTileColumns / 2);
  }
};

// A warp takes one group of one row.
struct BoundScores : Kernel {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  Sampling sampling;
  RowsView lower;
  RowsView upper;
  Scores scores;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {sampling.draws, sampling.rules}, .writes = {scores.floors, scores.ceilings}};
  }

  // Scores are in units of logits here. The key's high word gives the noise within 10^-4, except at its ends.
  __device__ static void add_noise(float& least, float& most, uint64_t key, float temperature) {
    const auto high = static_cast<uint32_t>(key >> 32);
    const auto nearer = static_cast<float>(min(high, ~high)) * 0x1p-32F;
    if (most == -HUGE_VALF) return;
    const float noise = -temperature * logf(high < ~high ? -logf(nearer) : -log1pf(-nearer));
    const bool known = nearer >= 0x1p-18F;
    least = known ? least + noise - (0x1p-20F * fabsf(least) + 1e-3F * temperature) : -HUGE_VALF;
    most = known ? most + noise + (0x1p-20F * fabsf(most) + 1e-3F * temperature) : HUGE_VALF;
  }

  __device__ void run(Turn turn) const {
    using namespace sampler;
    const auto row = static_cast<int>(blockIdx.y);
    const int group = static_cast<int>(blockIdx.x) * kWarps + warp_index();
    const Draw draw = sampling.draws[row];
    if (draw.segment == kNone || group >= scores.groups) return turn.wait();
    const SamplingSettings settings = sampling.rules[draw.segment].settings;
    const RowReader lower_reader(sampling, lower, row, draw);
    const RowReader upper_reader(sampling, upper, row, draw);
    turn.wait();
    Eight least = RowReader::widen(lower_reader.fetch(group));
    const Eight own = RowReader::widen(upper_reader.fetch(group));
    Eight most = own;
    lower_reader.adjust(group, least);
    upper_reader.adjust(group, most);
    if (draws_wide(settings)) {
      const uint64_t position = position_key(settings.seed, draw.position);
      const auto temperature = static_cast<float>(temperature_of(settings));
#pragma unroll
      for (int i = 0; i < kThreadColumns; ++i)
        add_noise(least.at[i], most.at[i], token_key(position, first_column(group) + i), temperature);
    }
    // A logit that may not be finite would fail the draw, even if it is masked.
    const Eight ceilings = most.mapped([&](float score, int i) {
      const float kept = own.at[i] == HUGE_VALF ? HUGE_VALF : score;
      return fmaxf(kept, exchange(kept, 1));
    });
    const float floor = across_warp(least.joined(Larger{}), Larger{});
    if (thread_in_warp() == 0) scores.floors[row * scores.groups + group] = floor;
    const bool odd = thread_in_warp() % 2 != 0;
    const auto half = [&](int i) { return odd ? ceilings.at[4 + i] : ceilings.at[i]; };
    reinterpret_cast<float4*>(scores.ceilings_of(row))[32 * group + thread_in_warp()] = {half(0), half(1), half(2),
                                                                                         half(3)};
  }
};

// A block takes every gridDim.x-th tile, since likely tokens are neighbours. A warp multiplies eight of the pairs that
// are left as if they were a tile, straight from global memory, for all rows.
struct RefineLogits : Kernel {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kTiles = kThreads / 2;
  static constexpr int kMaxSharedBytes = kPortableSharedBytes;
  static constexpr int kUnitsInFlight = 8;

  struct alignas(128) Shared {
    float floors[kMostScreenedRows];
    int count;
    int pairs[kTiles * kTilePairs];
  };

  Packed weights;
  Sampling sampling;
  Scores scores;
  RowsView in;
  RowsView out;

  LOCKSTEP_HOST_DEVICE static int line_bytes(int units) { return units * kUnitColumns * sizeof(Bf16); }

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {sampling.draws, sampling.rules, in}, .writes = {out}};
  }

  // A score that `ranks` tokens of the row reach, and that no forbidden token does.
  __device__ float floor_of(int row, int ranks) const {
    constexpr int kEach = 8;
    float best[kEach];
    for (float& score : best) score = -FLT_MAX;
#pragma unroll 4
    for (int first = 0; first < scores.groups; first += 32 * kEach) {
#pragma unroll
      for (int i = 0; i < kEach; ++i) {
        const int group = first + 32 * i + thread_in_warp();
        best[i] = fmaxf(best[i], group < scores.groups ? scores.floors[row * scores.groups + group] : -FLT_MAX);
      }
    }
    uint32_t keys[kEach];
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      keys[i] = static_cast<uint32_t>(rank_key(best[i], 0) >> kRankColumnBits);
      largest = max(largest, keys[i]);
    }
    uint32_t floor = ranks == 1 ? __reduce_max_sync(kWholeWarp, largest) : 0;
#pragma unroll 1
    for (uint32_t bit = 1U << 31; ranks > 1 && bit >= 1U << 14; bit /= 2) {
      int reaching = 0;
#pragma unroll
      for (const uint32_t key : keys) reaching += key >= (floor | bit) ? 1 : 0;
      if (__reduce_add_sync(kWholeWarp, reaching) >= ranks) floor |= bit;
    }
    return logit_of(RankKey{floor} << kRankColumnBits);
  }

  __device__ void list_pairs(Shared& shared) const {
    const auto tile = static_cast<int>(blockIdx.x + threadIdx.x / 2 * gridDim.x);
    if (tile >= weights.tiles) return;
    const int first = tile * kTilePairs + thread_index() % 2 * 4;
    uint32_t kept = 0;
#pragma unroll 4
    for (int row = 0; row < in.count; ++row) {
      const float4 four = *reinterpret_cast<const float4*>(scores.ceilings_of(row) + first);
      const float floor = shared.floors[row];
      kept |=
          (four.x >= floor ? 1 : 0) | (four.y >= floor ? 2 : 0) | (four.z >= floor ? 4 : 0) | (four.w >= floor ? 8 : 0);
    }
    for (; kept != 0; kept &= kept - 1)
      shared.pairs[atomicAdd(&shared.count, 1)] = first + __ffs(static_cast<int>(kept)) - 1;
  }

  // This thread's first 16 bytes of a pair. The others follow at every 512.
  [[nodiscard]] __device__ const uint4* chunks_of(int pair) const {
    return reinterpret_cast<const uint4*>(weights.unit_at(0, pair / kTilePairs, 0)) + pair % kTilePairs * 4;
  }

  __device__ __forceinline__ void multiply(int pair, const SharedAddress (&input)[2]) const {
    const uint4* chunks = chunks_of(pair) + thread_in_warp() % 4;
    float totals[2][4] = {};
#pragma unroll 1
    for (int start = 0; start < weights.units; start += weights.slice_units) {
      const int end = min(start + weights.slice_units, weights.units);
      float sums[2][4] = {};
#pragma unroll 1
      for (int first = start; first < end; first += kUnitsInFlight) {
        Fragments fragments[kUnitsInFlight];
#pragma unroll
        for (int i = 0; i < 4 * kUnitsInFlight; ++i) {
          const uint4 chunk = load_streaming(chunks + (min(first + i / 4, end - 1) * 4 + i % 4) * 32);
          uint32_t(&to)[4] = fragments[i / 4].at[i % 4];
          to[0] = chunk.x, to[1] = chunk.y, to[2] = chunk.z, to[3] = chunk.w;
        }
#pragma unroll
        for (int i = 0; i < kUnitsInFlight; ++i) {
          if (first + i >= end) break;
          multiply_unit(sums[0], fragments[i], input[0], first + i);
          if (in.count > 8) multiply_unit(sums[1], fragments[i], input[1], first + i);
        }
      }
#pragma unroll
      for (int i = 0; i < 8; ++i) totals[i / 4][i % 4] += sums[i / 4][i % 4];
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int token = i / 4 * 8 + thread_in_warp() % 4 * 2 + i % 2;
      const int column = pair / kTilePairs * kTileRows + pair % kTilePairs + i % 4 / 2 * 8;
      if (token < in.count && column < out.width) out.row(token)[column] = to_bf16(scaled(totals[i / 4][i % 4], 1));
    }
  }

  __device__ void run(Turn turn) const {
    Shared& shared = *dynamic_shared<Shared>();
    const SharedAddress lines = shared_base() + sizeof(Shared);
    // Chunk i of token t is in place i ^ (t % 8).
#pragma unroll 1
    for (int token = 0; token < in.count; ++token) {
      for (int chunk = thread_index(); chunk < weights.units * 8; chunk += kThreads) {
        const bool present = chunk < in.width / 8;
        copy_async(lines + token * line_bytes(weights.units) + (chunk ^ token % 8) * 16,
                   in.row(token) + (present ? 8 * chunk : 0), present);
      }
    }
    SharedAddress input[2];
    int ranks[kMostScreenedRows / kWarps];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = min(8 * i + thread_in_warp() % 8, in.count - 1);
      input[i] = lines + token * line_bytes(weights.units) + (thread_in_warp() / 8 ^ token % 8) * 16;
      const int row = i * kWarps + warp_index();
      const int segment = row < in.count ? sampling.draws[row].segment : kNone;
      ranks[i] = segment == kNone ? 0 : deciding_ranks(sampling.rules[segment].settings);
    }
    if (thread_index() == 0) shared.count = 0;
    turn.wait();
#pragma unroll 1
    for (int row = warp_index(); row < in.count; row += kWarps) {
      const int own = row < kWarps ? ranks[0] : ranks[1];
      shared.floors[row] = own > 0 ? floor_of(row, own) : NAN;  // which nothing reaches
    }
    __syncthreads();
    list_pairs(shared);
    NarrowInput::wait();

    const int count = shared.count;
    const int steps = 4 * weights.units;
#pragma unroll 1
    for (int first = 0; first < count; first += 8 * kWarps) {
#pragma unroll 1
      for (int i = first; i < min(first + 8 * kWarps, count); ++i) {
        for (int sector = thread_index(); sector < 2 * steps; sector += kThreads)
          prefetch_to_l2(chunks_of(shared.pairs[i]) + sector / 2 * 32 + sector % 2 * 2);
      }
      const int own = first + 8 * warp_index();
      if (own < count) multiply(shared.pairs[min(own + thread_in_warp() / 4, count - 1)], input);
    }
  }
};

}  // namespace lockstep::cuda::screen
