// How the piped product's warps turn their sums so that a thread has neighbouring outputs of one token.
#pragma once

#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/matmul/piped_feed.cuh"
#include "backends/cuda/matmul/warpgroup.cuh"

namespace lockstep::cuda::piped {

// Of four 8 x 8 matrices, held as `multiply_add` holds sums, thread 4 g + c gets column g of matrix c.
__device__ inline uint4 transposed(const uint32_t (&matrices)[4]) {
  auto& lines = dynamic_shared<Shared>()->transposed[warp_index()];
  const int thread = thread_in_warp();
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4; ++i) reinterpret_cast<uint32_t*>(lines[i])[thread] = matrices[i];
  __syncwarp();
  uint32_t column[4];
  load_matrices_transposed(column, &lines[thread % 8 / 2][thread / 8 * 2 + thread % 2]);
  return {column[0], column[1], column[2], column[3]};
}

// Two columns of one token. The sums come in halves, since only those can be transposed.
struct MixInputs {
  uint4 low;
  uint4 high;
  uint32_t normed[kMixStreams];

  [[nodiscard]] __device__ uint32_t mixed() const {
    const uint32_t lows[] = {low.x, low.y, low.z, low.w};
    const uint32_t highs[] = {high.x, high.y, high.z, high.w};
    float2 total{};
#pragma unroll
    for (int stream = 0; stream < kMixStreams; ++stream) {
      const auto sum = [&](int word) {
        return __uint_as_float(__byte_perm(lows[word], highs[word], stream % 2 == 0 ? 0x5410 : 0x7632));
      };
      const uint32_t terms = pack_bf16(mix_product(sum(stream / 2), low_float(normed[stream])),
                                       mix_product(sum(2 + stream / 2), high_float(normed[stream])));
      total = {total.x + low_float(terms), total.y + high_float(terms)};
    }
    return pack_bf16(total.x * (1.0F / kMixStreams), total.y * (1.0F / kMixStreams));
  }
};

// A thread's sums with their rows' scales: of the tile's upper or lower half, and of one of its two tokens.
template <int Most>
__device__ auto values_of(const WideSums<Most>& sums, const Job& job) {
  const float* own = job.scales + warp_index() * kTileRows + thread_in_warp() / 4;
  return [&sums, upper = own[0], lower = own[8]](int half, int eight, int i) LOCKSTEP_INLINED {
    return scaled(sums.at[min(eight, Most / 8 - 1)][2 * half + i], half == 0 ? upper : lower);
  };
}

// Eight bf16 columns of one of the job's `count` tokens, unless they are past either end.
template <int Most>
__device__ __forceinline__ void store_columns(const Output& out, const Job& job, const int& count, int token,
                                              int column, const uint4& values) {
  Bf16* to = static_cast<Bf16*>(out.data) + int64_t{job.rows[min(token, Most - 1)]} * out.stride + column;
  if (token < count && column < out.columns) *reinterpret_cast<uint4*>(to) = values;
}

// Without wgmma no registers are left for what could be worked out before the sums are made.
__device__ inline int storing_thread() { return kHasWarpgroups ? thread_in_warp() : static_cast<int>(thread_anew()); }

// For a warp with one tile. Not for a mix.
template <int Most>
__device__ __forceinline__ void store_tile(const Output& out, const WideSums<Most>& sums, const Job& job, int count) {
  constexpr int kEights = Most / 8;
  const int thread = storing_thread();
  const int g = thread / 4;
  const int c = thread % 4;
  const int first_row = (job.first_tile + warp_index()) * kTileRows;
  const auto value = values_of(sums, job);
  const auto write = [&](int token, int column, uint4 values) {
    store_columns<Most>(out, job, count, token, column, values);
  };
  if (out.kind == Output::Kind::kBf16) {
#pragma unroll
    for (int eight = 0; eight < kEights; eight += 2) {
      if (eight * 8 >= count) break;
      const auto pair = [&](int i) {
        return pack_bf16(value(i % 2, eight + i / 2, 0), value(i % 2, eight + i / 2, 1));
      };
      write((eight + c / 2) * 8 + g, first_row + c % 2 * 8, transposed({pair(0), pair(1), pair(2), pair(3)}));
    }
  } else if (out.kind == Output::Kind::kGated) {
#pragma unroll
    for (int eight = 0; eight < kEights; eight += 4) {
      if (eight * 8 >= count) break;
      const auto pair = [&](int i) {
        return pack_bf16(gated(value(0, eight + i, 0), value(1, eight + i, 0)),
                         gated(value(0, eight + i, 1), value(1, eight + i, 1)));
      };
      write((eight + c) * 8 + g, first_row / 2, transposed({pair(0), pair(1), pair(2), pair(3)}));
    }
  } else {
#pragma unroll
    for (int i = 0; i < 2 * kEights; ++i) {
      const int token = i / 2 * 8 + 2 * c + i % 2;
      float* to = static_cast<float*>(out.data) + int64_t{job.rows[token]} * out.stride + first_row + g;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        if (token < count && first_row + half * 8 + g < out.columns) to[half * 8] = value(half, i / 2, i % 2);
      }
    }
  }
}

// The next stages hold the normed streams. Half of the tile is two columns' streams. Transposed, a thread has a half
// for one of sixteen tokens.
template <int Most>
__device__ __forceinline__ void mix_tile(const Task& task, SharedAddress base, Cursor& stage,
                                         const WideSums<Most>& sums, const Job& job, int count) {
  const Output& out = task.product.out;
  const int thread = storing_thread();
  const int g = thread / 4;
  const int c = thread % 4;
  const int own_token = c / 2 * 8 + g;
  const int own_column = warp_index() * (kTileRows / kMixStreams) + c % 2 * 2;
  const int column = job.first_tile * (kTileRows / kMixStreams) + own_column;
  Bf16* to = static_cast<Bf16*>(out.data) + int64_t{job.rows[0] + own_token} * out.stride + column;
  const auto value = values_of(sums, job);
#pragma unroll
  for (int first = 0; first < Most; first += kMixTokens) {
    if (first >= count) break;
    stage.wait_until_filled();
    const SharedAddress lines =
        stage_start(task, base, stage) + own_token * kLineBytes + (own_column / 8 ^ g) * 16 + own_column % 8 * 2;
#pragma unroll
    for (int token = first; token < first + kMixTokens && token < Most; token += 16, to += 16 * out.stride) {
      const auto turned = [&](uint32_t selector) {
        const auto pair = [&](int i) {
          const int eight = token / 8 + i / 2;
          return __byte_perm(bits_of(value(i % 2, eight, 0)), bits_of(value(i % 2, eight, 1)), selector);
        };
        return transposed({pair(0), pair(1), pair(2), pair(3)});
      };
      MixInputs inputs{turned(0x5410), turned(0x7632)};
#pragma unroll
      for (int stream = 0; stream < kMixStreams; ++stream)
        inputs.normed[stream] = load_shared_word(lines + (stream * kMixTokens + token - first) * kLineBytes);
      const uint32_t mixed = inputs.mixed();
      if (token + own_token < count && column < out.columns) *reinterpret_cast<uint32_t*>(to) = mixed;
    }
    arrive_as_warp(stage.emptied());
    stage.advance(task.stages);
  }
}

}  // namespace lockstep::cuda::piped
