// The tower's attention. A block takes 128 queries of one head through all keys, 64 at a time from the first, with a
// running softmax. The tensor cores limit it.
#include "backends/cuda/launch.cuh"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/primitives/arithmetic.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kStageKeys = 64;
constexpr int kStages = 3;
constexpr int kLineBytes = 144;  // an odd count of 16 bytes, so that eight lines meet all banks
constexpr int kValuesOffset = kStageKeys * kLineBytes;
constexpr int kStageBytes = 2 * kValuesOffset;

// One warp's 32 queries, as two tiles. A head is `Chunks` times eight wide.
template <int Chunks>
class PatchQueries {
 public:
  __device__ PatchQueries(RowsView queries, int first, float scale) : scale_(scale) {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const Bf16* own = queries.row(min(first + 8 * row + thread_in_warp() / 4, queries.count - 1));
#pragma unroll
      for (int chunk = 0; chunk < Chunks; ++chunk)
        queries_[row / 2][chunk / 2][chunk % 2 * 2 + row % 2] =
            reinterpret_cast<const uint32_t*>(own)[4 * chunk + thread_in_warp() % 4];
      leads_[row] = -HUGE_VALF;
    }
  }

  __device__ __forceinline__ void take(const unsigned char* stage, int keys) {
    Scores scores = {};
    score(stage, scores);
    if (keys < kStageKeys) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        if (i / 4 % 8 * 8 + thread_in_warp() % 4 * 2 + i % 2 >= keys) scores[i / 32][i / 4 % 8][i % 4] = -HUGE_VALF;
      }
    }
    follow_leads(scores);
    add_values(stage + kValuesOffset, scores);
  }

  __device__ void store(RowsView out, int first) const {
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      const float share = hardware_reciprocal(warp_sum<4>(totals_[row]));
      const int own = first + 8 * row + thread_in_warp() / 4;
      if (own >= out.count) continue;
#pragma unroll
      for (int chunk = 0; chunk < Chunks; ++chunk) {
        const float* pair = &sums_[row / 2][chunk][row % 2 * 2];
        reinterpret_cast<uint32_t*>(out.row(own))[4 * chunk + thread_in_warp() % 4] =
            pack_bf16(pair[0] * share, pair[1] * share);
      }
    }
  }

 private:
  using Scores = float[2][kStageKeys / 8][4];

  __device__ __forceinline__ void score(const unsigned char* keys, Scores& scores) const {
    const int thread = thread_in_warp();
    const unsigned char* own = keys + (thread / 16 * 8 + thread % 8) * kLineBytes + thread / 8 % 2 * 16;
    uint32_t read[4];
#pragma unroll
    for (int step = 0; step < Chunks / 2; ++step) {
#pragma unroll
      for (int eight = 0; eight < kStageKeys / 8; eight += 2) {
        load_matrices(read, own + eight * 8 * kLineBytes + step * 32);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          multiply_add(scores[i % 2][eight + i / 2], queries_[i % 2][step], read[i / 2 * 2], read[i / 2 * 2 + 1]);
      }
    }
    if constexpr (Chunks % 2 != 0) {
#pragma unroll
      for (int eight = 0; eight < kStageKeys / 8; eight += 4) {
        load_matrices(read, keys + (eight * 8 + thread) * kLineBytes + (Chunks - 1) * 16);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const uint32_t* last = queries_[i % 2][Chunks / 2];
          multiply_add_eight(scores[i % 2][eight + i / 2], last[0], last[1], read[i / 2]);
        }
      }
    }
  }

  // A row's lead is raised only when a score passes it by far, which soon stops happening. fp32 has the room.
  __device__ __forceinline__ void follow_leads(const Scores& scores) {
    constexpr float kSlack = 8;
    float highest[4];
    bool passes = false;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      highest[row] = scores[row / 2][0][row % 2 * 2];
#pragma unroll
      for (int i = 1; i < 16; ++i) highest[row] = fmaxf(highest[row], scores[row / 2][i / 2][row % 2 * 2 + i % 2]);
      passes |= highest[row] * scale_ > leads_[row] + kSlack;
    }
    if (!__any_sync(kWholeWarp, passes)) return;
#pragma unroll
    for (int row = 0; row < 4; ++row) {
      float lead = fmaxf(highest[row], __shfl_xor_sync(kWholeWarp, highest[row], 1));
      lead = fmaxf(lead, __shfl_xor_sync(kWholeWarp, lead, 2)) * scale_;
      if (!(lead > leads_[row] + kSlack)) continue;
      const float shrink = hardware_exp2(leads_[row] - lead);
      leads_[row] = lead;
      totals_[row] *= shrink;
#pragma unroll
      for (int i = 0; i < 2 * Chunks; ++i) sums_[row / 2][i / 2][row % 2 * 2 + i % 2] *= shrink;
    }
  }

  __device__ __forceinline__ void add_values(const unsigned char* values, const Scores& scores) {
    const int thread = thread_in_warp();
    const unsigned char* own = values + thread % 16 * kLineBytes + thread / 16 * 16;
    uint32_t last[4];
#pragma unroll
    for (int step = 0; step < kStageKeys / 16; ++step) {
      uint32_t weights[2][4];
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i / 4 * 2 + i % 2;
        const float* pair = &scores[i / 4][2 * step + i / 2 % 2][i % 2 * 2];
        const float one = hardware_exp2(fmaf(pair[0], scale_, -leads_[row]));
        const float other = hardware_exp2(fmaf(pair[1], scale_, -leads_[row]));
        totals_[row] += one + other;
        weights[i / 4][i % 4] = pack_bf16(one, other);
      }
#pragma unroll
      for (int chunk = 0; chunk + 1 < Chunks; chunk += 2) {
        uint32_t read[4];
        load_matrices_transposed(read, own + step * 16 * kLineBytes + chunk * 16);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          multiply_add(sums_[i % 2][chunk + i / 2], weights[i % 2], read[i / 2 * 2], read[i / 2 * 2 + 1]);
      }
      if constexpr (Chunks % 2 != 0) {
        if (step % 2 == 0)
          load_matrices_transposed(last, values + (step * 16 + thread) * kLineBytes + (Chunks - 1) * 16);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile)
          multiply_add(sums_[tile][Chunks - 1], weights[tile], last[step % 2 * 2], last[step % 2 * 2 + 1]);
      }
    }
  }

  float scale_;  // of a score, to powers of two
  uint32_t queries_[2][(Chunks + 1) / 2][4];
  float sums_[2][Chunks][4] = {};
  float leads_[4];
  float totals_[4] = {};
};

// Grid: runs of queries, heads.
template <int Chunks>
struct AttendPatches : Kernel {
  static constexpr int kThreads = 128;
  static constexpr int kBlocksPerMultiprocessor = 2;
  static constexpr int kMaxSharedBytes = kStages * kStageBytes;
  RowsView turned;
  int first;
  float scale;
  RowsView out;

  [[nodiscard]] Footprint footprint() const { return {.writes = {out}}; }

  __device__ void run(Turn turn) const {
    turn.wait();
    const int column = static_cast<int>(blockIdx.y) * Chunks * 8;
    const int first_row = static_cast<int>(blockIdx.x) * kThreads + warp_index() * 32;
    // Eight threads copy 128 bytes of a line, and then each the rest of one line. Keys past the last are zeros.
    const auto fetch = [&](int start, int stage) {
      const auto copy = [&](int part, int key, int chunk) {
        const bool present = start + key < turned.count;
        copy_async(dynamic_shared() + stage * kStageBytes + part * kValuesOffset + key * kLineBytes + chunk * 16,
                   turned.row(present ? start + key : 0) + (1 + part) * out.width + column + chunk * 8, present);
      };
      if (start < turned.count) {
#pragma unroll
        for (int i = 0; i < 8; ++i) copy(i % 2, i / 2 * 16 + thread_index() / 8, thread_index() % 8);
        if (Chunks > 8) copy(thread_index() / kStageKeys, thread_index() % kStageKeys, 8);
      }
      commit_copies();
    };
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) fetch(stage * kStageKeys, stage);
    PatchQueries<Chunks> queries({turned.row(first) + column, out.count, 0, turned.stride}, first_row, scale);
#pragma unroll 1
    for (int start = 0, stage = 0; start < turned.count; start += kStageKeys) {
      wait_for_copies<kStages - 2>();
      __syncthreads();
      fetch(start + (kStages - 1) * kStageKeys, stage == 0 ? kStages - 1 : stage - 1);
      queries.take(dynamic_shared() + stage * kStageBytes, turned.count - start);
      stage = stage == kStages - 1 ? 0 : stage + 1;
    }
    queries.store({out.data + column, out.count, 0, out.stride}, first_row);
  }
};

}  // namespace

void run(Context& context, const op::AttendPatches& call) {
  const auto& [heads, turned, first, out] = call;
  const float scale = kLog2E / std::sqrt(static_cast<float>(heads.width));
  const dim3 grid(ceil_div(out.count, AttendPatches<8>::kThreads), heads.count);
  if (heads.width == 64) return launch(context, AttendPatches<8>{{}, turned, first, scale, out}, grid);
  if (heads.width == 72) return launch(context, AttendPatches<9>{{}, turned, first, scale, out}, grid);
  fail("the CUDA backend takes a tower's heads of 64 or 72, found {}: give --no-vision", heads.width);
}

}  // namespace lockstep::cuda
