// Attention over the keys that a row sees, in rising order: an online softmax over tiles of 32 keys within a span, and
// the spans folded together in order. A block either folds all its rows' spans itself or, where few rows could not fill
// the GPU, leaves each span's result for Merge. The arithmetic is the same.
//
// Four warps form a team for sixteen (row, query head) pairs of one KV head. Each scores half of a tile's keys over
// half of the dimensions; all take the softmax of the whole tile; each sums a quarter of the values' columns. Rows that
// see every earlier position share their tiles among three teams, and are bound by shared memory. Other rows have keys
// of their own, and are bound by reading them.
#pragma once

#include <algorithm>

#include "backends/cuda/attention/attend_feed.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kTeamPairs = 16;
inline constexpr int kSharingTeams = 3;

// Of a run of keys: the greatest score, in powers of two, and the sum of the weights under it.
struct alignas(8) Softmax {
  float peak = -INFINITY;
  float weight = 0;

  // Keys that are all hidden have no peak, and must still come to weights of zero.
  [[nodiscard]] __device__ float base() const { return peak == -INFINITY ? 0 : peak; }

  // Takes in the next span, and returns the factors for the sums so far and for the span's.
  __device__ float2 fold(Softmax span) {
    const float before = peak;
    peak = fmaxf(peak, span.peak);
    const float2 factors = {hardware_exp2(before - base()), hardware_exp2(span.peak - base())};
    weight = folded(weight, span.weight, factors);
    return factors;
  }
  __device__ static float folded(float total, float span, float2 factors) {
    return fmaf(span, factors.y, total * factors.x);
  }
};

struct Partials {
  float* sums = nullptr;         // [rows][query heads][spans][padded_width]; null when blocks fold their own spans
  Softmax* softmaxes = nullptr;  // [rows][query heads][spans]
  int spans = 0;
};

// One head of one row, two neighbouring columns at a time.
class HeadOutput {
 public:
  __device__ HeadOutput(const Arguments& args, int row, int head, int column)
      : gates_(args.projected.row(row) + args.query_column(head) + args.head_width + column),
        out_(args.out.row(row) + head * args.head_width + column),
        columns_left_(args.head_width - column),
        gated_(args.gated) {}

  // Without a gate, two infinities.
  [[nodiscard]] __device__ uint32_t gates(int offset) const {
    return gated_ && offset < columns_left_ ? *reinterpret_cast<const uint32_t*>(gates_ + offset) : 0x7F807F80U;
  }

  // Adding zero drops the sign of a zero, which hidden keys could have changed.
  __device__ void write(int offset, float2 sums, float weight, uint32_t gates) const {
    const float share = hardware_reciprocal(weight);
    const uint32_t pair = pack_bf16(fmaf(sums.x, share, 0) * sigmoid(low_float(gates)),
                                    fmaf(sums.y, share, 0) * sigmoid(high_float(gates)));
    if (offset < columns_left_) *reinterpret_cast<uint32_t*>(out_ + offset) = pair;
  }

 private:
  const Bf16* gates_;
  Bf16* out_;
  int columns_left_;
  bool gated_;
};

// Registers are short, so what is seldom needed stays here too.
template <int SharedTiles>
struct TeamShared {
  float4 scores[4][2][32];                       // [warp][pair of the thread][thread]
  float4 totals[std::max(SharedTiles, 1)][128];  // the first tiles of columns
  struct Pair {
    Softmax softmax;
    int head;              // counted over the batch's rows
  } pairs[4][kTeamPairs];  // a copy for each warp
};

// One thread's part of a team's work. As in an mma tile it has two pairs, eight apart.
template <int Width, int SharedTiles, bool Folds>
class Team {
 public:
  // A barrier must come before the first use.
  __device__ Team(const Arguments& args, const Assignment& work, TeamShared<SharedTiles>& shared)
      : args_(args), shared_(shared) {
#pragma unroll
    for (int n = 0; Folds && n < kColumnTiles; ++n) total(n) = {};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int in_tile = work.first_pair + warp_index() / 4 * kTeamPairs + pair(i);
      const int row = in_tile / args.group;
      keys_seen_[i] = row < work.tile.rows ? args.keys_seen(work.tile.position + row) : 0;
      [[maybe_unused]] const int head =  // nvcc 13 misses its use below
          (work.tile.first_row + row) * args.query_heads + (static_cast<int>(blockIdx.z) - row) * args.group + in_tile;
      if (threadIdx.x % 4 == 0) kept(i) = {{}, head};
    }
  }

  __device__ void load_queries() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4* from =
          reinterpret_cast<const uint4*>(args_.queries + int64_t{kept(i).head} * Width + half() * (Width / 2)) +
          threadIdx.x % 4;
#pragma unroll
      for (int part = 0; part < Width / 64; ++part) {
        const uint4 q = keys_seen_[i] > 0 ? from[part * 4] : uint4{};
        queries_[2 * part][i] = q.x;
        queries_[2 * part][i + 2] = q.y;
        queries_[2 * part + 1][i] = q.z;
        queries_[2 * part + 1][i + 2] = q.w;
      }
    }
  }

  struct Products {
    float sums[2][4];
  };

  // This warp's sixteen keys, over its half of the dimensions.
  [[nodiscard]] __device__ Products multiply(int keys) const {
    const TilePlace<Width> place(keys, own_key() + thread_in_warp() % 8, half() * Width + thread_in_warp() / 8 * 16);
    Products products{};
#pragma unroll
    for (int part = 0; part < Width / 64; ++part) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        uint32_t key[4];
        load_matrices(key, place.moved(j * 8, part * 64));
        multiply_add(products.sums[j], queries_[2 * part], key[0], key[1]);
        multiply_add(products.sums[j], queries_[2 * part + 1], key[2], key[3]);
      }
    }
    return products;
  }

  __device__ void share_scores(const Products& products, int first_key) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int seen = keys_seen_[i] - first_key - own_key() - thread_in_warp() % 4 * 2;
      const auto at = [&](int key) {
        return key < seen ? products.sums[key / 8][2 * i + key % 2] * args_.score_scale : -INFINITY;
      };
      shared_.scores[quarter()][i][thread_in_warp()] = {at(0), at(1), at(8), at(9)};
    }
  }

  struct Weights {
    uint32_t fragments[2][4];
  };

  [[nodiscard]] __device__ Weights weigh_tile() {
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto of_warp = [&](int warp) { return shared_.scores[warp][i][thread_in_warp()]; };
      const float4 tile[2] = {plus(of_warp(0), of_warp(2)), plus(of_warp(1), of_warp(3))};
      const auto greatest = [](float4 x) { return fmaxf(fmaxf(x.x, x.y), fmaxf(x.z, x.w)); };
      float peak = fmaxf(greatest(tile[0]), greatest(tile[1]));
      peak = fmaxf(peak, exchange(peak, 1));
      const float before = span_[i].peak;
      span_[i].peak = fmaxf(fmaxf(peak, before), exchange(peak, 2));
      const float base = span_[i].base();
      const float factor = hardware_exp2(before - base);
      span_[i].weight *= factor;
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        const float4 weight = {hardware_exp2(tile[j].x - base), hardware_exp2(tile[j].y - base),
                               hardware_exp2(tile[j].z - base), hardware_exp2(tile[j].w - base)};
        span_[i].weight += (weight.x + weight.y) + (weight.z + weight.w);
        weights.fragments[j][i] = pack_bf16(weight.x, weight.y);
        weights.fragments[j][i + 2] = pack_bf16(weight.z, weight.w);
      }
#pragma unroll
      for (auto& sums : sums_) {
        sums[2 * i] *= factor;
        sums[2 * i + 1] *= factor;
      }
    }
    return weights;
  }

  __device__ void add_values(const Weights& weights, int values) {
    const TilePlace<Width> place(values, thread_in_warp(), quarter() * (Width / 2));
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      uint32_t value[4];
      load_matrices_transposed(value, place.moved(0, n * 16));
      multiply_add(sums_[n], weights.fragments[0], value[0], value[1]);
      multiply_add(sums_[n], weights.fragments[1], value[2], value[3]);
    }
  }

  __device__ void end_span(const Partials& partials, int last_tile_key) {
#pragma unroll
    for (Softmax& span : span_) span.weight = warp_sum<4>(span.weight);
    if constexpr (Folds) {
      fold_span();
    } else {
#pragma unroll
      for (int i = 0; i < 2; ++i) store_span(partials, i, span_of(last_tile_key));
    }
    span_[0] = span_[1] = {};
#pragma unroll
    for (int n = 0; n < 4 * kColumnTiles; ++n) sums_[n / 4][n % 4] = 0;
  }

  __device__ void write_outputs() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int head = kept(i).head;
      const float weight = kept(i).softmax.weight;
      if (keys_seen_[i] == 0) continue;
      const HeadOutput output(args_, head / args_.query_heads, head % args_.query_heads, column(0));
      uint32_t gates[kColumnTiles];
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) gates[n] = output.gates(n * 8);
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
        const float4 sums = total(n);
        output.write(n * 8, i == 0 ? float2{sums.x, sums.y} : float2{sums.z, sums.w}, weight, gates[n]);
      }
    }
  }

 private:
  static constexpr int kColumnTiles = Width / 32;

  __device__ static int quarter() { return warp_index() % 4; }
  __device__ static int own_key() { return quarter() % 2 * 16; }
  __device__ static int half() { return quarter() / 2; }
  __device__ static int column(int tile) { return quarter() * (Width / 4) + tile * 8 + thread_in_warp() % 4 * 2; }

  __device__ static int pair(int i) { return i * 8 + thread_in_warp() / 4; }

  [[nodiscard]] __device__ typename TeamShared<SharedTiles>::Pair& kept(int i) const {
    return shared_.pairs[quarter()][pair(i)];
  }
  [[nodiscard]] __device__ float4& total(int tile) {
    return tile < SharedTiles ? shared_.totals[tile][threadIdx.x % 128] : totals_[tile];
  }

  __device__ void fold_span() {
    Softmax upper = kept(0).softmax;
    Softmax lower = kept(1).softmax;
    const float2 factors[2] = {upper.fold(span_[0]), lower.fold(span_[1])};
    __syncwarp();
    if (threadIdx.x % 4 == 0) {
      kept(0).softmax = upper;
      kept(1).softmax = lower;
    }
    __syncwarp();
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      const auto at = [&](float sum, int i) { return Softmax::folded(sum, sums_[n][i], factors[i / 2]); };
      const float4 sums = total(n);
      total(n) = {at(sums.x, 0), at(sums.y, 1), at(sums.z, 2), at(sums.w, 3)};
    }
  }

  __device__ void store_span(const Partials& partials, int i, int span) const {
    if (keys_seen_[i] == 0) return;
    const int index = kept(i).head * partials.spans + span;
    if (column(0) == 0) partials.softmaxes[index] = span_[i];
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      *reinterpret_cast<float2*>(partials.sums + index * Width + column(n)) = {sums_[n][2 * i], sums_[n][2 * i + 1]};
    }
  }

  const Arguments& args_;
  TeamShared<SharedTiles>& shared_;
  int keys_seen_[2];  // 0: there is no such pair
  uint32_t queries_[Width / 32][4];
  Softmax span_[2];  // until the span ends, the weight is this thread's share
  float sums_[kColumnTiles][4] = {};
  float4 totals_[kColumnTiles];
};

// Grid: tiles of rows (with one team: a row's teams), shares of the keys, KV heads.
template <int Width, int Teams>
struct Spans : Kernel {
  using Feed = TileFeed<Width, Teams>;
  static constexpr int kThreads = Teams * 128;
  static constexpr int kBlocksPerMultiprocessor = Teams == 1 ? 2 : 1;
  static constexpr int kSharedTiles = Teams * Width > 512 ? 3 : 0;
  struct alignas(kLineBytes) Shared {
    typename Feed::Runs runs;
    TeamShared<kSharedTiles> teams[Teams];
  };
  static constexpr int kMaxSharedBytes = sizeof(Shared) + 2 * Feed::kStageBytes;
  static constexpr int kDeepSharedBytes = sizeof(Shared) + 3 * Feed::kStageBytes;
  static constexpr int kHopperSharedBytes = std::max(kDeepSharedBytes, kLoneBlockSharedBytes);
  Arguments args;
  Partials partials;
  Tiling tiling;       // with several teams
  int least_position;  // with one team: earlier rows are left to the kernel that shares tiles
  int stages;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.rows, args.batch.segments},
            .writes = {args.out, partials.sums, partials.softmaxes},
            .releases_early = Teams == 1 && least_position > 0};
  }

  __device__ void run(Turn turn) const {
    if (Teams == 1) turn.release_early();
    const Assignment work = assignment();
    if (work.first_key >= work.end_key) return turn.skip();
    if (partials.sums == nullptr) return walk<true>(turn, work);
    walk<false>(turn, work);
  }

  template <bool Folds>
  __device__ void walk(Turn turn, const Assignment& work) const {
    Shared& shared = *dynamic_shared<Shared>();
    Team<Width, kSharedTiles, Folds> team(args, work, shared.teams[warp_index() / 4]);
    const bool active =
        Teams == 1 || __any_sync(kWholeWarp, warp_index() / 4 * kTeamPairs < work.tile.rows * args.group);
    Feed feed(args, work, shared.runs, sizeof(Shared), stages);
    feed.look_ahead();
    turn.wait();
    team.load_queries();
    team.share_scores(team.multiply(feed.start()), work.first_key);
    for (int key = work.first_key; key < work.end_key;) {
      feed.keep_up();
      const int end = min(key + kShortestSpan, work.end_key);
#pragma unroll 1
      for (; key < end; key += kTileKeys) {
        const int stage = feed.take();
        if (!active) continue;
        // A lone team fills the gaps in this tile's softmax with the next one's products. Three lack the registers.
        typename decltype(team)::Products products;
        if constexpr (Teams == 1) products = team.multiply(stage);
        const auto weights = team.weigh_tile();
        Teams == 1 ? __syncthreads() : sync_group(1 + warp_index() / 4, 128);
        team.add_values(weights, stage + Feed::kTileBytes);
        if constexpr (Teams != 1) {
          if (key + kTileKeys >= work.end_key) continue;
          products = team.multiply(stage);
        }
        team.share_scores(products, key + kTileKeys);
      }
      if (active && (key >= work.end_key || key == span_start(key))) team.end_span(partials, key - kTileKeys);
    }
    if constexpr (Folds) team.write_outputs();
  }

  [[nodiscard]] __device__ Assignment assignment() const {
    Assignment work;
    if constexpr (Teams == 1) {
      const int row_teams = ceil_div(args.group, kTeamPairs);
      const int row = static_cast<int>(blockIdx.x) / row_teams;
      const RowInfo entry = args.batch.rows[row];
      if (entry.segment == kNone || entry.position < least_position) return work;
      work.tile = {row, 1, entry.position, args.batch.segments[entry.segment].lane};
      work.first_pair = static_cast<int>(blockIdx.x) % row_teams * kTeamPairs;
    } else {
      // Later rows have more keys, so they start first.
      work.tile = find_tile(args.batch, tiling, static_cast<int>(gridDim.x - 1 - blockIdx.x));
      work.tile.rows = min(work.tile.rows, args.first_sparse - work.tile.position);
      if (work.tile.rows <= 0) return work;
    }
    const int keys = args.keys_seen(work.tile.position + work.tile.rows - 1);
    // The last span counts as whole, so that it has a share to itself where there are enough.
    const auto whole = static_cast<uint32_t>(span_start(keys - 1) + (1 << span_shift(keys - 1)));
    const auto start_of = [&](uint32_t share) { return span_start(static_cast<int>(whole * share / gridDim.y)); };
    work.first_key = start_of(blockIdx.y);
    work.end_key = min(start_of(blockIdx.y + 1), keys);
    return work;
  }
};

// Grid: rows, pairs of query heads. A thread folds four columns.
struct Merge : Kernel {
  static constexpr int kHeadThreads = kMaxHeadWidth / 4;
  static constexpr int kHeads = 2;
  static constexpr int kThreads = kHeads * kHeadThreads;
  static constexpr int kBlocksPerMultiprocessor = 5;
  static constexpr int kInFlight = 12;  // spans
  Arguments args;
  Partials partials;
  bool releases_early;

  [[nodiscard]] Footprint footprint() const {
    return {.early_reads = {args.batch.rows, args.projected}, .writes = {args.out}, .releases_early = releases_early};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    const int row = static_cast<int>(blockIdx.x);
    const int head = static_cast<int>(blockIdx.y) * kHeads + thread_index() / kHeadThreads;
    const int column = thread_index() % kHeadThreads * 4;
    const RowInfo entry = args.batch.rows[row];
    if (entry.segment == kNone || head >= args.query_heads || column >= args.head_width) return turn.skip();
    const HeadOutput output(args, row, head, column);
    const uint2 gates = {output.gates(0), output.gates(2)};
    const int spans = span_of(args.keys_seen(entry.position) - 1) + 1;
    const int64_t index = (int64_t{row} * args.query_heads + head) * partials.spans;
    const float* from = partials.sums + index * args.padded_width + column;
    turn.wait();
    Softmax total;
    float4 totals{};
#pragma unroll 1
    for (int first = 0; first < spans; first += kInFlight) {
      Softmax softmaxes[kInFlight];
      float4 sums[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int span = first + i;
        if (span >= spans) continue;
        softmaxes[i] = partials.softmaxes[index + span];
        sums[i] = *reinterpret_cast<const float4*>(from + span * args.padded_width);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float2 factors = total.fold(softmaxes[i]);
        totals = {Softmax::folded(totals.x, sums[i].x, factors), Softmax::folded(totals.y, sums[i].y, factors),
                  Softmax::folded(totals.z, sums[i].z, factors), Softmax::folded(totals.w, sums[i].w, factors)};
      }
    }
    output.write(0, {totals.x, totals.y}, total.weight, gates.x);
    output.write(2, {totals.z, totals.w}, total.weight, gates.y);
  }
};

}  // namespace lockstep::cuda::attention
