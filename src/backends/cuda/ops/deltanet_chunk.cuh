// The arithmetic of DeltaNet. Every sequence is cut at the multiples of 16 positions, for prompts and decoding alike.
// With S the state at a chunk's start, and d(j, i) the decay after row j up to and with row i:
//
//     u[i] = strength[i] (v[i] - d(start, i) S'k[i] - sum over j < i of d(j, i) (k[i] . k[j]) u[j])
//     o[i] = d(start, i) S'q[i] + sum over j <= i of d(j, i) (q[i] . k[j]) u[j]
//     next S = d(start, last) S + sum over j of d(j, last) k[j] u[j]'
//
// Queries, keys and values are rounded to bf16. All else is fp32, and enters the tensor cores as two bf16
// terms. Both paths of the op are built from these functions alone, which is why they give the same bits.
#pragma once

#include "backends/cuda/primitives/float4.cuh"

namespace lockstep::cuda::delta_net {

inline constexpr int kChunk = 16;
inline constexpr int kWidth = 128;             // narrower heads are padded with zeros
inline constexpr int kRowPieces = kWidth / 8;  // of 16 bytes
inline constexpr int kWarpColumns = 16;        // of the state
inline constexpr int kHeadWarps = kWidth / kWarpColumns;

// A vector for each row of a chunk. A row's pieces are shuffled, so that eight rows spread over all banks.
struct alignas(128) Tile {
  uint4 pieces[kChunk][kRowPieces];

  // This thread's four columns.
  [[nodiscard]] __device__ uint2& four(int row) {
    return reinterpret_cast<uint2*>(pieces[row])[thread_in_warp() ^ (row % 8 * 2)];
  }
  // For `load_matrices` of the 16 columns from 16 `group` on.
  [[nodiscard]] __device__ const uint4* matrices(int group) const {
    const int thread = thread_in_warp();
    return &pieces[thread % 16][(2 * group + thread / 16) ^ thread % 8];
  }
};

// A chunk's outputs before their norm.
struct alignas(32) Outputs {
  float at[kChunk][kWidth];

  [[nodiscard]] __device__ float4 four(int row) const {
    return reinterpret_cast<const float4*>(at[row])[thread_in_warp()];
  }
};

struct alignas(8) Step {
  float log_decay = 0;  // to base 2
  float strength = 0;
};

// 16 x 16 values, as two sums of `multiply_add` side by side.
struct Square {
  float at[2][4];

  __device__ static int row(int i) { return thread_in_warp() / 4 + i / 2 * 8; }
  __device__ static int column(int half, int i) { return half * 8 + thread_in_warp() % 4 * 2 + i % 2; }
};

// A square as an operand: its values rounded to bf16, and what that left.
struct Terms {
  uint32_t high[4];
  uint32_t low[4];

  __device__ static Terms of(const Square& square) {
    Terms terms;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float first = square.at[i / 2][i % 2 * 2];
      const float second = square.at[i / 2][i % 2 * 2 + 1];
      terms.high[i] = pack_bf16(first, second);
      terms.low[i] = pack_bf16(first - low_float(terms.high[i]), second - high_float(terms.high[i]));
    }
    return terms;
  }
};

// sums += left right'
__device__ inline void add_product(Square& sums, const uint32_t (&left)[4], const uint32_t (&right)[4]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) multiply_add(sums.at[half], left, right[half], right[half + 2]);
}

// Each row of `left` with each key.
__device__ inline Square products_with_keys(const Tile& left, const Tile& keys) {
  Square sums{};
#pragma unroll
  for (int group = 0; group < kWidth / 16; ++group) {
    uint32_t rows[4];
    uint32_t columns[4];
    load_matrices(rows, left.matrices(group));
    load_matrices(columns, keys.matrices(group));
    add_product(sums, rows, columns);
  }
  return sums;
}

// How a chunk's rows take in those before them: a lower triangle.
struct Triangle {
  uint4 high[32];
  uint4 low[32];

  __device__ void store(const Square& square) {
    const Terms terms = Terms::of(square);
    high[thread_in_warp()] = {terms.high[0], terms.high[1], terms.high[2], terms.high[3]};
    low[thread_in_warp()] = {terms.low[0], terms.low[1], terms.low[2], terms.low[3]};
  }

  // Adds to column i of `sums` the columns up to i of `inputs`, weighted. The zeros above the diagonal would not stop a
  // NaN or an infinity of a later row, so those reach only their own place.
  __device__ void apply(Square& sums, Square inputs) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& input = inputs.at[i / 4][i % 4];
      const bool finite = fabsf(input) < 1e38F;
      sums.at[i / 4][i % 4] = finite ? sums.at[i / 4][i % 4] : NAN;
      input = finite ? input : 0;
    }
    const Terms terms = Terms::of(inputs);
    const uint4 large = high[thread_in_warp()];
    const uint4 small = low[thread_in_warp()];
    add_product(sums, terms.low, {large.x, large.y, large.z, large.w});
    add_product(sums, terms.high, {small.x, small.y, small.z, small.w});
    add_product(sums, terms.high, {large.x, large.y, large.z, large.w});
  }
};

// All of a chunk that does not depend on the state or the values.
struct alignas(128) Mixing {
  Triangle solver;  // gives u
  Triangle reader;  // gives the outputs from u
  float since_start[kChunk];
  float until_end[kChunk];
};

// Room for one warp to invert a triangle.
struct alignas(16) SolverRoom {
  float at[kChunk][kChunk + 4];
};

// One warp makes either half of a Mixing. Threads i and i + 16 bring row i's step.
class Decays {
 public:
  Decays() = default;
  __device__ explicit Decays(Step step) : log_(step.log_decay), strength_(step.strength) {
#pragma unroll
    for (int distance = 1; distance < kChunk; distance *= 2) {
      const float before = __shfl_up_sync(kWholeWarp, log_, distance, kChunk);
      if (own() >= distance) log_ += before;
    }
    const float ends[2] = {of_row(log_, Square::row(0)), of_row(log_, Square::row(2))};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float start = of_row(log_, Square::column(i / 2, i));
#pragma unroll
      for (int lower = 0; lower < 2; ++lower)
        between_.at[i / 2][2 * lower + i % 2] = hardware_exp2(ends[lower] - start);
    }
  }

  __device__ void make_reader(Mixing& mixing, const Tile& queries, const Tile& keys) const {
    mixing.reader.store(decayed(products_with_keys(queries, keys)));
    mixing.since_start[own()] = hardware_exp2(log_);
    mixing.until_end[own()] = hardware_exp2(of_row(log_, kChunk - 1) - log_);
  }

  // A thread finds one column by forward substitution, as far as the chunk has rows.
  __device__ void make_solver(Mixing& mixing, const Tile& keys, SolverRoom& room, int rows) const {
    const float strengths[2] = {of_row(strength_, Square::row(0)), of_row(strength_, Square::row(2))};
    Square square = decayed(products_with_keys(keys, keys));
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i)
      room.at[Square::column(i / 4, i)][Square::row(i % 4)] = square.at[i / 4][i % 4] * strengths[i % 4 / 2];
    __syncwarp();
    float column[kChunk];
#pragma unroll
    for (int row = 0; row < kChunk; ++row) column[row] = row == own() ? strength_ : 0;
#pragma unroll
    for (int first = 0; first < kChunk; first += 4) {
      if (first >= rows) break;
#pragma unroll
      for (int known = 0; known < first + 3; ++known) {
        const float4 four = *reinterpret_cast<const float4*>(&room.at[known][first]);
        const float weights[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (first + i > known) column[first + i] = fmaf(-weights[i], column[known], column[first + i]);
        }
      }
    }
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kChunk; first += 4) {
      *reinterpret_cast<float4*>(&room.at[own()][first]) = {column[first], column[first + 1], column[first + 2],
                                                            column[first + 3]};
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 8; ++i) square.at[i / 4][i % 4] = room.at[Square::column(i / 4, i)][Square::row(i % 4)];
    mixing.solver.store(square);
  }

 private:
  __device__ static int own() { return thread_index() % kChunk; }
  __device__ static float of_row(float value, int row) { return __shfl_sync(kWholeWarp, value, row); }

  // Times d(column, row), with zeros above the diagonal.
  [[nodiscard]] __device__ Square decayed(Square square) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float& value = square.at[i / 4][i % 4];
      value = Square::column(i / 4, i) <= Square::row(i % 4) ? value * between_.at[i / 4][i % 4] : 0;
    }
    return square;
  }

  float log_;  // of d(start, this row)
  float strength_;
  Square between_;  // d(column, row)
};

struct SavedState {
  float4 at[kHeadWarps][kWidth / 8][32];
};

// A warp's 16 columns of a head's state. In its squares a row is one of those columns, and a column is a key's
// dimension or a row of the chunk. `warp` counts within the head.
class State {
 public:
  __device__ void load(const SavedState& from, int warp, bool zeros) {
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float4 four = zeros ? float4{} : from.at[warp][i][thread_in_warp()];
      float(&to)[4] = groups_[i / 2].at[i % 2];
      to[0] = four.x;
      to[1] = four.y;
      to[2] = four.z;
      to[3] = four.w;
    }
  }

  __device__ void store(SavedState& to, int warp) const {
#pragma unroll
    for (int i = 0; i < kWidth / 8; ++i) {
      const float(&from)[4] = groups_[i / 2].at[i % 2];
      to.at[warp][i][thread_in_warp()] = {from[0], from[1], from[2], from[3]};
    }
  }

  struct Recalled {
    Square by_keys;
    Square by_queries;
  };

  [[nodiscard]] __device__ Recalled recall(const Tile& keys, const Tile& queries) const {
    Recalled recalled{};
#pragma unroll
    for (int group = 0; group < kWidth / 16; ++group) {
      const Terms terms = Terms::of(groups_[group]);
      uint32_t key[4];
      uint32_t query[4];
      load_matrices(key, keys.matrices(group));
      load_matrices(query, queries.matrices(group));
      add_product(recalled.by_keys, terms.high, key);
      add_product(recalled.by_queries, terms.high, query);
      add_product(recalled.by_keys, terms.low, key);
      add_product(recalled.by_queries, terms.low, query);
    }
    return recalled;
  }

  // u
  __device__ static Square changes(const Recalled& recalled, const Mixing& mixing, const Tile& values, int warp) {
    uint32_t pairs[4];
    load_matrices_transposed(pairs, values.matrices(warp));
    Square missing = times_columns(recalled.by_keys, mixing.since_start);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t pair = pairs[i / 4 + (i & 2)];
      missing.at[i / 4][i % 4] = (i % 2 == 0 ? low_float(pair) : high_float(pair)) - missing.at[i / 4][i % 4];
    }
    Square sums{};
    mixing.solver.apply(sums, missing);
    return sums;
  }

  // Adding zero drops the sign of a zero, which later rows could have changed.
  __device__ static void read(const Recalled& recalled, const Mixing& mixing, const Square& changes, int warp,
                              Outputs& to) {
    Square sums = times_columns(recalled.by_queries, mixing.since_start);
    mixing.reader.apply(sums, changes);
#pragma unroll
    for (int i = 0; i < 8; ++i)
      to.at[Square::column(i / 4, i)][warp * kWarpColumns + Square::row(i % 4)] = sums.at[i / 4][i % 4] + 0.0F;
  }

  // Moves on to the start of the next chunk.
  __device__ void close(const Mixing& mixing, const Square& changes, const Tile& keys) {
    const Terms terms = Terms::of(times_columns(changes, mixing.until_end));
    const float decay = mixing.since_start[kChunk - 1];
#pragma unroll
    for (int group = 0; group < kWidth / 16; ++group) {
      uint32_t key[4];
      load_matrices_transposed(key, keys.matrices(group));
#pragma unroll
      for (int i = 0; i < 8; ++i) groups_[group].at[i / 4][i % 4] *= decay;
      add_product(groups_[group], terms.low, {key[0], key[2], key[1], key[3]});
      add_product(groups_[group], terms.high, {key[0], key[2], key[1], key[3]});
    }
  }

 private:
  __device__ static Square times_columns(Square square, const float (&factors)[kChunk]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float2 two = *reinterpret_cast<const float2*>(&factors[Square::column(half, 0)]);
#pragma unroll
      for (int i = 0; i < 4; ++i) square.at[half][i] *= i % 2 == 0 ? two.x : two.y;
    }
    return square;
  }

  Square groups_[kWidth / 16];
};

}  // namespace lockstep::cuda::delta_net
