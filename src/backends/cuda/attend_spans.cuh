// Attention over the keys that a row sees, in rising order: an online softmax over tiles of 32 keys within a span, and
// the spans folded together in order. A block either folds all its rows' spans itself or, where few rows could not fill
// the GPU, leaves each span's result for Merge. The arithmetic is the same.
//
// Four warps form a team for sixteen (row, query head) pairs of one KV head. Each scores half of a tile's keys over
// half of the dimensions; all take the softmax of the whole tile; each sums a quarter of the values' columns. Rows that
// see every earlier position share their tiles among three teams, and are bound by shared memory. Other rows have keys
// of their own, and are bound by reading them.
#pragma once

#include "backends/cuda/attend_layout.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kTileKeys = 32;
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

__device__ inline uint32_t load_gates(const Arguments& args, int row, int head, int column) {
  if (!args.gated || column >= args.head_width) return 0;
  return *reinterpret_cast<const uint32_t*>(args.projected.row(row) + args.query_column(head) + args.head_width +
                                            column);
}

// Two neighbouring columns. Adding zero drops the sign of a zero, which hidden keys could have changed.
__device__ inline void write_output(const Arguments& args, int row, int head, int column, float2 sums, float weight,
                                    uint32_t gates) {
  if (column >= args.head_width) return;
  const float share = hardware_reciprocal(weight);
  float2 out = {fmaf(sums.x, share, 0), fmaf(sums.y, share, 0)};
  if (args.gated) out = {out.x * sigmoid(low_float(gates)), out.y * sigmoid(high_float(gates))};
  *reinterpret_cast<uint32_t*>(args.out.row(row) + head * args.head_width + column) = pack_bf16(out.x, out.y);
}

// What one block does.
struct Assignment {
  RowTile tile;
  int first_pair = 0;  // pairs count the group's heads of the tile's first row, then of its second, and so on
  int first_key = 0;
  int end_key = 0;
};

// Streams tiles of keys and of values, in turn, through a ring of shared memory.
template <int Width, int Teams>
class TileStream {
 public:
  static constexpr int kRing = Teams == 1 ? 4 : 5;
  static constexpr int kRowBytes = Width * 2 + 16;  // the padding spreads eight rows over all banks
  static constexpr int kTileBytes = kTileKeys * kRowBytes;
  static constexpr int kBytes = kRing * kTileBytes;

  __device__ TileStream(const Arguments& args, const Assignment& work)
      : args_(args), next_key_(work.first_key), end_key_(work.end_key) {
    const bool sparse = Teams == 1 && work.tile.position >= args.first_sparse;
    table_ = sparse ? args.chosen_by(work.tile.first_row) : args.pages_of(work.tile.lane);
    shift_ = sparse ? args.block_shift : kPageShift;
    sparse_ = sparse;
  }

  // Before the wait, only the page table may be read.
  __device__ void start(Turn turn) {
    if (!sparse_) {
      look_up();
      const int key = next_key_ + thread_index();
      if (key < end_key_) {
        const Bf16* ahead = key_at(key, table_[key >> shift_]);
#pragma unroll
        for (int line = 0; line < 2 * Width; line += 64) prefetch_to_l2(ahead + line);
      }
    }
    turn.wait();
    if (sparse_) look_up();
#pragma unroll
    for (int i = 0; i < kRing - 1; ++i) request(i, i % 2 == 0);
  }

  // Both are barriers for the block. Keys and values are taken in turn, and each stays until the next is taken.
  __device__ const unsigned char* take_keys() { return take(kRing % 2 == 1); }
  __device__ const unsigned char* take_values() { return take(kRing % 2 == 0); }

 private:
  static constexpr int kOwnKeys = Teams == 1 ? 2 : 1;  // eight threads copy a key
  static constexpr int kLoaders = kTileKeys * 8 / kOwnKeys;

  __device__ static int own_key(int i) { return thread_index() / 8 + i * (kTileKeys / kOwnKeys); }

  [[nodiscard]] __device__ const Bf16* key_at(int key, int entry) const {
    return args_.key_at((sparse_ ? entry : entry * kPageTokens) + (key & ((1 << shift_) - 1)),
                        static_cast<int>(blockIdx.z));
  }

  // A tile ahead of its use, so that the copies never wait for it.
  __device__ void look_up() {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) entries_[i] = table_[min(next_key_ + own_key(i), end_key_ - 1) >> shift_];
  }

  __device__ void request(int ring_index, bool keys) {
    if (keys) {
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        sources_[i] = key_at(min(next_key_ + own_key(i), end_key_ - 1), entries_[i]) + threadIdx.x % 8 * 8;
      }
      next_key_ += kTileKeys;
      look_up();
    }
    const int left = end_key_ - (next_key_ - kTileKeys);
    if (left > 0 && threadIdx.x < kLoaders) {
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        unsigned char* to = dynamic_shared() + ring_index * kTileBytes + own_key(i) * kRowBytes + threadIdx.x % 8 * 16;
#pragma unroll
        for (int column = 0; column < Width; column += 64) {
          copy_async(to + column * 2, sources_[i] + (keys ? 0 : Width) + column, own_key(i) < left);
        }
      }
    }
    commit_copies();
  }

  __device__ const unsigned char* take(bool request_keys) {
    wait_for_copies<kRing - 2>();
    __syncthreads();
    request(taken_, request_keys);
    taken_ = taken_ == kRing - 1 ? 0 : taken_ + 1;
    return dynamic_shared() + taken_ * kTileBytes;
  }

  const Arguments& args_;
  const int32_t* table_;
  int shift_;
  bool sparse_;
  int next_key_;
  int end_key_;
  int taken_ = kRing - 1;
  int entries_[kOwnKeys];
  const Bf16* sources_[kOwnKeys];
};

// One thread's part of a team's work. As in an mma tile it has two pairs, eight apart.
template <int Width, bool Folds>
class Team {
 public:
  __device__ Team(const Arguments& args, const Assignment& work) : args_(args), work_(work) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int row = pair(i) / args.group;
      keys_seen_[i] = row < work.tile.rows ? args.keys_seen(work.tile.position + row) : 0;
    }
  }

  [[nodiscard]] __device__ bool has_pairs() const {
    return work_.first_pair + warp_index() / 4 * kTeamPairs < work_.tile.rows * args_.group;
  }

  __device__ void load_queries() {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const uint4* from = reinterpret_cast<const uint4*>(args_.queries + head_index(i) * Width + half() * (Width / 2)) +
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

  // This warp's sixteen keys, over its half of the dimensions. `scores` is [half][eight keys][thread].
  __device__ void score(float4* scores, const unsigned char* keys, int row_bytes, int first_key) const {
    const int own_key = quarter() % 2 * 16;
    const unsigned char* row =
        keys + (own_key + thread_in_warp() % 8) * row_bytes + half() * Width + thread_in_warp() / 8 * 16;
    float sums[2][4] = {};
#pragma unroll
    for (int part = 0; part < Width / 64; ++part) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        uint32_t key[4];
        load_matrices(key, row + j * 8 * row_bytes + part * 64);
        multiply_add(sums[j], queries_[2 * part], key[0], key[1]);
        multiply_add(sums[j], queries_[2 * part + 1], key[2], key[3]);
      }
    }
#pragma unroll
    for (int j = 0; j < 2; ++j) {
      const int key = first_key + own_key + j * 8 + thread_in_warp() % 4 * 2;
      const auto at = [&](int i) {
        return key + i % 2 < keys_seen_[i / 2] ? sums[j][i] * args_.score_scale : -INFINITY;
      };
      scores[(quarter() * 2 + j) * 32] = {at(0), at(1), at(2), at(3)};
    }
  }

  __device__ void add_tile(const float4* scores, const unsigned char* values, int row_bytes) {
    float4 tile[4];
#pragma unroll
    for (int j = 0; j < 4; ++j) tile[j] = plus(scores[j * 32], scores[(4 + j) * 32]);
    uint32_t weights[2][4];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto two = [&](int j) { return i == 0 ? float2{tile[j].x, tile[j].y} : float2{tile[j].z, tile[j].w}; };
      const auto greater = [&](int j) { return fmaxf(two(j).x, two(j).y); };
      float peak = fmaxf(fmaxf(greater(0), greater(1)), fmaxf(greater(2), greater(3)));
      peak = fmaxf(peak, exchange(peak, 1));
      const float before = span_[i].peak;
      span_[i].peak = fmaxf(fmaxf(peak, before), exchange(peak, 2));
      const float base = span_[i].base();
      const float factor = hardware_exp2(before - base);
      span_[i].weight *= factor;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float2 weight = {hardware_exp2(two(j).x - base), hardware_exp2(two(j).y - base)};
        span_[i].weight += weight.x + weight.y;
        weights[j / 2][j % 2 * 2 + i] = pack_bf16(weight.x, weight.y);
      }
#pragma unroll
      for (auto& sums : sums_) {
        sums[2 * i] *= factor;
        sums[2 * i + 1] *= factor;
      }
    }
    const unsigned char* row = values + thread_in_warp() * row_bytes + quarter() * (Width / 2);
#pragma unroll
    for (int n = 0; n < kColumnTiles; ++n) {
      uint32_t value[4];
      load_matrices_transposed(value, row + n * 16);
      multiply_add(sums_[n], weights[0], value[0], value[1]);
      multiply_add(sums_[n], weights[1], value[2], value[3]);
    }
  }

  __device__ void end_span(const Partials& partials, int last_tile_key) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      span_[i].weight = warp_sum<4>(span_[i].weight);
      if constexpr (Folds) {
        const float2 factors = total_[i].fold(span_[i]);
#pragma unroll
        for (int n = 0; n < 2 * kColumnTiles; ++n) {
          float& total = totals_[n / 2][2 * i + n % 2];
          total = Softmax::folded(total, sums_[n / 2][2 * i + n % 2], factors);
        }
      } else if (keys_seen_[i] > 0) {
        const int64_t index = head_index(i) * partials.spans + span_of(last_tile_key);
        if (column(0) == 0) partials.softmaxes[index] = span_[i];
#pragma unroll
        for (int n = 0; n < kColumnTiles; ++n) {
          *reinterpret_cast<float2*>(partials.sums + index * Width + column(n)) = {sums_[n][2 * i],
                                                                                   sums_[n][2 * i + 1]};
        }
      }
      span_[i] = {};
    }
#pragma unroll
    for (int n = 0; n < 4 * kColumnTiles; ++n) sums_[n / 4][n % 4] = 0;
  }

  __device__ void write_outputs() const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (keys_seen_[i] == 0) continue;
      uint32_t gates[kColumnTiles];
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) gates[n] = load_gates(args_, row(i), head(i), column(n));
#pragma unroll
      for (int n = 0; n < kColumnTiles; ++n) {
        write_output(args_, row(i), head(i), column(n), {totals_[n][2 * i], totals_[n][2 * i + 1]}, total_[i].weight,
                     gates[n]);
      }
    }
  }

 private:
  static constexpr int kColumnTiles = Width / 32;

  __device__ static int quarter() { return warp_index() % 4; }
  __device__ static int half() { return quarter() / 2; }
  __device__ static int column(int tile) { return quarter() * (Width / 4) + tile * 8 + thread_in_warp() % 4 * 2; }
  [[nodiscard]] __device__ int pair(int i) const {
    return work_.first_pair + warp_index() / 4 * kTeamPairs + i * 8 + thread_in_warp() / 4;
  }
  [[nodiscard]] __device__ int row(int i) const { return work_.tile.first_row + pair(i) / args_.group; }
  [[nodiscard]] __device__ int head(int i) const {
    return static_cast<int>(blockIdx.z) * args_.group + pair(i) % args_.group;
  }
  [[nodiscard]] __device__ int64_t head_index(int i) const { return int64_t{row(i)} * args_.query_heads + head(i); }

  const Arguments& args_;
  const Assignment& work_;
  int keys_seen_[2];  // 0: there is no such pair
  uint32_t queries_[Width / 32][4];
  Softmax span_[2];  // until the span ends, the weight is this thread's share
  Softmax total_[2];
  float sums_[kColumnTiles][4] = {};
  float totals_[kColumnTiles][4] = {};
};

// Grid: tiles of rows (with one team: a row's teams), shares of the keys, KV heads.
template <int Width, int Teams>
struct Spans : Kernel {
  using Stream = TileStream<Width, Teams>;
  static constexpr int kThreads = Teams * 128;
  static constexpr int kBlocksPerMultiprocessor = Teams == 1 ? 3 : 1;
  static constexpr int kMaxSharedBytes = Stream::kBytes + 2 * kThreads * sizeof(float4);
  Arguments args;
  Partials partials;
  Tiling tiling;       // with several teams
  int least_position;  // with one team: earlier rows are left to the kernel that shares tiles

  __device__ void run(Turn turn) const {
    const Assignment work = assignment();
    if (work.first_key >= work.end_key) return turn.wait();
    if (partials.sums == nullptr) return walk<true>(turn, work);
    walk<false>(turn, work);
  }

  template <bool Folds>
  __device__ void walk(Turn turn, const Assignment& work) const {
    Team<Width, Folds> team(args, work);
    const bool active = Teams == 1 || team.has_pairs();
    Stream stream(args, work);
    stream.start(turn);
    team.load_queries();
    float4* scores =
        reinterpret_cast<float4*>(dynamic_shared() + Stream::kBytes) + warp_index() / 4 * 256 + thread_in_warp();
    for (int key = work.first_key; key < work.end_key;) {
      const int span_end = min(span_edge(key + 1), work.end_key);
#pragma unroll 1
      for (; key < span_end; key += kTileKeys) {
        const unsigned char* keys = stream.take_keys();
        if (active) team.score(scores, keys, Stream::kRowBytes, key);
        const unsigned char* values = stream.take_values();
        if (active) team.add_tile(scores, values, Stream::kRowBytes);
      }
      if (active) team.end_span(partials, key - kTileKeys);
    }
    if constexpr (Folds) team.write_outputs();
  }

  [[nodiscard]] __device__ Assignment assignment() const {
    Assignment work;
    if constexpr (Teams == 1) {
      const int row_teams = ceil_div(args.group, kTeamPairs);
      const int row = static_cast<int>(blockIdx.x) / row_teams;
      const Row entry = args.batch.rows[row];
      if (entry.segment == kNone || entry.position < least_position) return work;
      work.tile = {row, 1, entry.position, args.batch.segments[entry.segment].lane};
      work.first_pair = static_cast<int>(blockIdx.x) % row_teams * kTeamPairs;
    } else {
      // Later rows have more keys, so they start first.
      work.tile = find_tile(args.batch, tiling, static_cast<int>(gridDim.x - 1 - blockIdx.x));
      work.tile.rows = min(work.tile.rows, args.first_sparse - work.tile.position);
      if (work.tile.rows <= 0) return work;
    }
    const auto keys = static_cast<uint32_t>(args.keys_seen(work.tile.position + work.tile.rows - 1));
    work.first_key = span_edge(static_cast<int>(keys * blockIdx.y / gridDim.y));
    work.end_key = min(span_edge(static_cast<int>(keys * (blockIdx.y + 1) / gridDim.y)), static_cast<int>(keys));
    return work;
  }
};

// Grid: rows, query heads. A thread folds two columns.
struct Merge : Kernel {
  static constexpr int kThreads = kMaxHeadWidth / 2;
  static constexpr int kInFlight = 17;  // the spans of the published budget
  Arguments args;
  Partials partials;

  __device__ void run(Turn turn) const {
    const int row = static_cast<int>(blockIdx.x);
    const int head = static_cast<int>(blockIdx.y);
    const int column = 2 * thread_index();
    const Row entry = args.batch.rows[row];
    const uint32_t gates = load_gates(args, row, head, column);
    if (entry.segment == kNone || column >= args.head_width) return turn.wait();
    const int spans = span_of(args.keys_seen(entry.position) - 1) + 1;
    const int64_t index = (int64_t{row} * args.query_heads + head) * partials.spans;
    turn.wait();
    Softmax total;
    float2 totals{};
    for (int first = 0; first < spans; first += kInFlight) {
      Softmax softmaxes[kInFlight];
      float2 sums[kInFlight] = {};
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i >= spans) continue;
        softmaxes[i] = partials.softmaxes[index + first + i];
        sums[i] = *reinterpret_cast<const float2*>(partials.sums + (index + first + i) * args.padded_width + column);
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const float2 factors = total.fold(softmaxes[i]);
        totals = {Softmax::folded(totals.x, sums[i].x, factors), Softmax::folded(totals.y, sums[i].y, factors)};
      }
    }
    write_output(args, row, head, column, totals, total.weight, gates);
  }
};

}  // namespace lockstep::cuda::attention
