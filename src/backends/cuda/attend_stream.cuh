// Brings the keys and values that an attention block needs from their pages to shared memory.
#pragma once

#include "backends/cuda/attend_layout.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kTileKeys = 32;
inline constexpr int kShortestSpan = 128;

// What one block does. Its KV head is blockIdx.z.
struct Assignment {
  RowTile tile;
  int first_pair = 0;  // pairs count the group's heads of the tile's first row, then of its second, and so on
  int first_key = 0;
  int end_key = 0;
};

// Tiles of keys and of values pass in turn through a ring. Keys past the end arrive as zeros. Keys lie together in
// runs, which are pages or chosen blocks; where the runs start is kept in shared memory, so that no copy waits for a
// load.
template <int Width, int Teams>
class TileStream {
  static constexpr int kRing = 5;    // one tile in use, and two tiles of keys and of values on their way
  static constexpr int kRuns = 516;  // the published budget and its open block
  static constexpr int kLineBytes = 128;
  static constexpr int kKeyLines = 2 * Width * sizeof(Bf16) / kLineBytes;  // with its value
  static constexpr int kOwnKeys = Teams == 1 ? 2 : 1;                      // eight threads copy a key
  static constexpr int kLoaders = kTileKeys * 8 / kOwnKeys;

  struct alignas(16) Runs {
    const int32_t* table;  // the lane's pages, or the places of the row's blocks
    uint32_t lines[kRuns];
  };

 public:
  static constexpr int kRowBytes = Width * 2 + 16;  // the padding spreads eight rows over all banks
  static constexpr int kTileBytes = kTileKeys * kRowBytes;
  static constexpr int kBytes = kRing * kTileBytes + sizeof(Runs);

  __device__ TileStream(const Arguments& args, const Assignment& work)
      : args_(args),
        sparse_(Teams == 1 && work.tile.position >= args.first_sparse),
        shift_(sparse_ ? args.block_shift : kPageShift),
        next_key_(work.first_key),
        end_key_(work.end_key) {
    if (threadIdx.x == 0) runs().table = sparse_ ? args.chosen_by(work.tile.first_row) : args.pages_of(work.tile.lane);
    __syncthreads();
  }

  // Before the wait, when the page table may be read but not the chosen blocks.
  __device__ void look_ahead() {
    if (sparse_) return;
    list_runs();
    if (next_key_ + thread_index() >= end_key_) return;
    const std::byte* ahead = address(line_of(next_key_ + thread_index()));
#pragma unroll
    for (int line = 0; line < kKeyLines; ++line) prefetch_to_l2(ahead + line * kLineBytes);
  }

  __device__ void start() {
    if (sparse_) list_runs();
#pragma unroll
    for (int i = 0; i < kRing - 1; ++i) request(i, i % 2 == 0);
  }

  // Comes before the tiles of each kShortestSpan keys.
  __device__ void keep_up() {
    if (((min(next_key_ + kShortestSpan, end_key_) - 1) >> shift_) - first_run_ < kRuns) return;
    __syncthreads();
    list_runs();
  }

  // Both are barriers for the block. Keys and values are taken in turn, and each stays until the next is taken.
  __device__ const unsigned char* take_keys() { return take(true); }
  __device__ const unsigned char* take_values() { return take(false); }

 private:
  __device__ static Runs& runs() { return *reinterpret_cast<Runs*>(dynamic_shared() + kRing * kTileBytes); }
  __device__ static int own_key(int i) { return thread_index() / 8 + i * (kTileKeys / kOwnKeys); }

  [[nodiscard]] __device__ const std::byte* address(uint32_t line) const {
    return args_.pages + uint64_t{line} * kLineBytes;
  }
  [[nodiscard]] __device__ uint32_t line_of(int key) const {
    return runs().lines[(key >> shift_) - first_run_] + (key & ((1 << shift_) - 1)) * kKeyLines;
  }

  __device__ void list_runs() {
    first_run_ = next_key_ >> shift_;
    const int32_t* table = runs().table + first_run_;
    const int count = min(kRuns, ((end_key_ - 1) >> shift_) + 1 - first_run_);
#pragma unroll 1
    for (int i = thread_index(); i < count; i += Teams * 128) {
      const Bf16* key = args_.key_at(sparse_ ? table[i] : table[i] * kPageTokens, static_cast<int>(blockIdx.z));
      runs().lines[i] = static_cast<uint32_t>(
          static_cast<size_t>(reinterpret_cast<const std::byte*>(key) - args_.pages) / kLineBytes);
    }
    __syncthreads();
  }

  __device__ void request(int ring_index, bool keys) {
    if (next_key_ < end_key_ && (Teams == 1 || threadIdx.x < kLoaders)) {
#pragma unroll
      for (int i = 0; i < kOwnKeys; ++i) {
        const int key = next_key_ + own_key(i);
        const std::byte* from =
            address(line_of(min(key, end_key_ - 1))) + (keys ? 0 : Width * 2) + threadIdx.x % 8 * 16;
        unsigned char* to = dynamic_shared() + ring_index * kTileBytes + own_key(i) * kRowBytes + threadIdx.x % 8 * 16;
#pragma unroll
        for (int byte = 0; byte < Width * 2; byte += kLineBytes) copy_async(to + byte, from + byte, key < end_key_);
      }
    }
    commit_copies();
    if (!keys) next_key_ += kTileKeys;
  }

  __device__ const unsigned char* take(bool request_keys) {
    wait_for_copies<kRing - 2>();
    __syncthreads();

    request(taken_, request_keys);
    taken_ = taken_ == kRing - 1 ? 0 : taken_ + 1;
    return dynamic_shared() + taken_ * kTileBytes;
  }

  const Arguments& args_;
  bool sparse_;
  int shift_;  // log2 of the keys in a run
  int next_key_;
  int end_key_;
  int first_run_ = 0;
  int taken_ = kRing - 1;
};

}  // namespace lockstep::cuda::attention
