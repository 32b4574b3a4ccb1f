// What the attention kernels share: the layer's shape, its part of a page, and which keys a row sees.
#pragma once

#include <bit>
#include <climits>

#include "backends/cuda/launch.cuh"
#include "backends/cuda/primitives/float4.cuh"
#include "backends/cuda/primitives/row_tiles.cuh"
#include "ops/batch.h"

namespace lockstep::cuda::attention {

inline constexpr int kMaxHeadWidth = 256;
inline constexpr int kIndexWidth = 128;  // narrower indexer heads are padded with zeros
inline constexpr int kPageShift = 6;
static_assert(kPageTokens == 1 << kPageShift);

// A layer's part of a page is bf16:
//   [KV heads][kPageTokens][key, value][padded_width]
//   [kPageTokens][kIndexWidth]        raw indexer keys, all of them, so that rolling back is only a matter of length
//   [blocks in a page][kIndexWidth]   the keys of complete blocks
// A position's place in the pool is its page times kPageTokens, plus its index in the page.
struct Arguments {
  Batch batch;
  RowsView projected;
  RowsView out;
  std::byte* pages;  // moved on to this layer's part
  int query_heads;
  int kv_heads;
  int group;  // query heads of a KV head
  int head_width;
  int padded_width;
  bool gated;
  float score_scale;  // to powers of two
  int index_heads = 0;
  int block_shift = 0;         // log2 of the positions in a block
  int budget_blocks = 0;       // that a row chooses
  int first_sparse = INT_MAX;  // the first position that does not see all before it

  Bf16* queries = nullptr;        // [rows][query heads][padded_width], in the order of mma fragments
  Bf16* index_queries = nullptr;  // [rows][index heads][kIndexWidth]
  int32_t* chosen = nullptr;      // [rows][budget_blocks + 1]: the chosen blocks, rising, then the open one

  [[nodiscard]] __device__ const int32_t* pages_of(int lane) const {
    return batch.memory.page_table + int64_t{lane} * batch.memory.pages_per_lane;
  }
  __device__ static int place_in(const int32_t* pages, int position) {
    return pages[position >> kPageShift] * kPageTokens + (position & (kPageTokens - 1));
  }
  [[nodiscard]] __device__ int place_of(int lane, int position) const { return place_in(pages_of(lane), position); }
  [[nodiscard]] __device__ Bf16* page_at(int place) const {
    return reinterpret_cast<Bf16*>(pages + static_cast<uint32_t>(place >> kPageShift) * batch.memory.page_bytes);
  }
  [[nodiscard]] __device__ Bf16* key_at(int place, int kv_head) const {
    return page_at(place) + (kv_head * kPageTokens + (place & (kPageTokens - 1))) * 2 * padded_width;
  }
  [[nodiscard]] __device__ Bf16* raw_index_key_at(int place) const {
    return page_at(place) + kv_heads * kPageTokens * 2 * padded_width + (place & (kPageTokens - 1)) * kIndexWidth;
  }
  [[nodiscard]] __device__ Bf16* block_key_at(int place) const {
    return page_at(place) + kPageTokens * (kv_heads * 2 * padded_width + kIndexWidth) +
           ((place & (kPageTokens - 1)) >> block_shift) * kIndexWidth;
  }
  [[nodiscard]] __device__ int32_t* chosen_by(int row) const { return chosen + int64_t{row} * (budget_blocks + 1); }
  [[nodiscard]] __device__ int query_column(int head) const { return head * head_width * (gated ? 2 : 1); }

  [[nodiscard]] __device__ int complete_blocks(int position) const { return (position + 1) >> block_shift; }
  [[nodiscard]] __device__ int keys_seen(int position) const {
    if (position < first_sparse) return position + 1;
    return (budget_blocks << block_shift) + ((position + 1) & ((1 << block_shift) - 1));
  }
};

// The keys that a row sees, in rising order, are cut into spans: of 128 up to 4,096 keys, and then sixteen to each
// doubling, so that a long dense context has few partial results.
LOCKSTEP_HOST_DEVICE inline int span_shift(int key) {
#ifdef __CUDA_ARCH__
  return 27 - __clz(key | 2048);
#else
  return 27 - std::countl_zero(static_cast<uint32_t>(key) | 2048U);
#endif
}

LOCKSTEP_HOST_DEVICE inline int span_of(int key) { return 16 * (span_shift(key) - 7) + (key >> span_shift(key)); }

LOCKSTEP_HOST_DEVICE inline int span_start(int key) { return key >> span_shift(key) << span_shift(key); }

}  // namespace lockstep::cuda::attention
