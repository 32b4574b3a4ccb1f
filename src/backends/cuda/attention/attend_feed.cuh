// Brings the keys and values that an attention block needs from their pages to shared memory.
#pragma once

#include "backends/cuda/attention/attend_layout.cuh"

namespace lockstep::cuda::attention {

inline constexpr int kTileKeys = 32;
inline constexpr int kShortestSpan = 128;
inline constexpr int kLineBytes = 128;

// A place in a tile, in bytes from the start of shared memory. Within each line, a key's 16-byte chunks are shuffled by
// the key's low bits, so that eight keys spread over all banks. Padding would do that too, but slows the copies.
template <int Width>
class TilePlace {
 public:
  __device__ TilePlace(int tile, int key, int byte) : offset_(tile + key * Width * 2 + (byte ^ (key % 8 * 16))) {}

  // `keys` is a multiple of 8, and `bytes` has no bit in common with the place's own byte.
  [[nodiscard]] __device__ unsigned char* moved(int keys, int bytes) const {
    return dynamic_shared() + (offset_ ^ (bytes % kLineBytes)) + keys * Width * 2 + bytes / kLineBytes * kLineBytes;
  }

 private:
  int offset_;
};

// What one block does. Its KV head is blockIdx.z.
struct Assignment {
  RowTile tile;
  int first_pair = 0;  // pairs count the group's heads of the tile's first row, then of its second, and so on
  int first_key = 0;
  int end_key = 0;
};

// A ring of stages, each with a tile of keys and the values of the tile before it. Keys past the end arrive as zeros.
// Keys lie together in runs, which are pages or chosen blocks; where the runs start is kept in shared memory, so that
// no copy waits for a load.
template <int Width, int Teams>
class TileFeed {
  static constexpr int kRuns = Teams == 1 ? 516 : 128;  // 516: the published budget and its open block

  static constexpr int kKeyLines = 2 * Width * sizeof(Bf16) / kLineBytes;  // with its value
  static constexpr int kOwnKeys = Teams == 1 ? 2 : 1;                      // eight threads copy a key
  static constexpr int kLoaders = kTileKeys * 8 / kOwnKeys;

 public:
  static constexpr int kTileBytes = kTileKeys * Width * 2;
  static constexpr int kStageBytes = 2 * kTileBytes;

  struct alignas(16) Runs {
    const int32_t* pages;
    const int32_t* chosen;
    uint32_t lines[kRuns];
  };

  // The ring has two or three stages. This is a barrier for the block, as are all the steps below.
  __device__ TileFeed(const Arguments& args, const Assignment& work, Runs& runs, int ring, int stages)
      : args_(args),
        runs_(runs),
        ring_(ring),
        stages_(stages),
        sparse_(Teams == 1 && work.tile.position >= args.first_sparse),
        shift_(sparse_ ? args.block_shift : kPageShift),
        next_key_(work.first_key),
        end_key_(work.end_key) {
    if (threadIdx.x == 0) {
      runs.pages = args.pages_of(work.tile.lane);
      runs.chosen = args.chosen_by(work.tile.first_row);
    }
    __syncthreads();
  }

  // Before the wait, when the page table may be read but not the chosen blocks.
  __device__ void look_ahead() {
    if (sparse_) return;
    list_runs(next_key_);
    prefetch_span();
  }

  // Returns the first tile of keys.
  __device__ int start() {
    if (sparse_) list_runs(next_key_);
    if (sparse_ && gridDim.y > 1) prefetch_span();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) request(stage, stage > 0);
    stages_ == 3 ? wait_for_copies<2>() : wait_for_copies<1>();
    __syncthreads();
    return ring_;
  }

  // Comes before the tiles of each kShortestSpan keys.
  __device__ void keep_up() {
    if (((min(next_key_ + kShortestSpan, end_key_) - 1) >> shift_) - first_run_ < kRuns) return;
    __syncthreads();
    list_runs(next_key_ - kTileKeys);
  }

  // The stage stays until the next is taken.
  __device__ int take() {
    stages_ == 3 ? wait_for_copies<1>() : wait_for_copies<0>();
    __syncthreads();
    request(taken_, true);
    taken_ = taken_ == stages_ - 1 ? 0 : taken_ + 1;
    return ring_ + taken_ * kStageBytes;
  }

 private:
  [[nodiscard]] __device__ const std::byte* address(int key) const {
    const uint32_t line = runs_.lines[(key >> shift_) - first_run_] + (key & ((1 << shift_) - 1)) * kKeyLines;
    return args_.pages + uint64_t{line} * kLineBytes;
  }

  __device__ void list_runs(int first_key) {
    first_run_ = first_key >> shift_;
    const int count = min(kRuns, ((end_key_ - 1) >> shift_) + 1 - first_run_);
#pragma unroll 1
    for (int i = thread_index(); i < count; i += Teams * 128) {
      const int position = (sparse_ ? runs_.chosen[first_run_ + i] : first_run_ + i) << shift_;
      const Bf16* key = args_.key_at(Arguments::place_in(runs_.pages, position), static_cast<int>(blockIdx.z));
      runs_.lines[i] = static_cast<uint32_t>(
          static_cast<size_t>(reinterpret_cast<const std::byte*>(key) - args_.pages) / kLineBytes);
    }
    __syncthreads();
  }

  __device__ void prefetch_span() const {
    const int key = next_key_ + (thread_index() << shift_);
    if (key >= min(next_key_ + kShortestSpan, end_key_)) return;
    prefetch_range_to_l2(address(key), min(1 << shift_, end_key_ - key) * kKeyLines * kLineBytes);
  }

  __device__ void copy_tile(int tile, int first_key, int offset_bytes) const {
#pragma unroll
    for (int i = 0; i < kOwnKeys; ++i) {
      const int own = thread_index() / 8 + i * (kTileKeys / kOwnKeys);
      const std::byte* from = address(min(first_key + own, end_key_ - 1)) + offset_bytes + threadIdx.x % 8 * 16;
      const TilePlace<Width> to(tile, own, thread_index() % 8 * 16);
#pragma unroll
      for (int byte = 0; byte < Width * 2; byte += kLineBytes) {
        copy_async(to.moved(0, byte), from + byte, first_key + own < end_key_);
      }
    }
  }

  __device__ void request(int stage, bool with_values) {
    if (next_key_ - kTileKeys < end_key_ && (Teams == 1 || threadIdx.x < kLoaders)) {
      copy_tile(ring_ + stage * kStageBytes, next_key_, 0);
      if (with_values) copy_tile(ring_ + stage * kStageBytes + kTileBytes, next_key_ - kTileKeys, Width * 2);
    }
    commit_copies();
    next_key_ += kTileKeys;
  }

  const Arguments& args_;
  Runs& runs_;
  int ring_;
  int stages_;
  bool sparse_;
  int shift_;  // log2 of the keys in a run
  int next_key_;
  int end_key_;
  int first_run_ = 0;
  int taken_ = 0;
};

}  // namespace lockstep::cuda::attention
