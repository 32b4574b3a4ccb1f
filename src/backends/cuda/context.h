// What an op needs to launch kernels: the stream, scratch memory and facts about the GPU.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "backends/cuda/overlap.h"
#include "backends/cuda/registry.h"
#include "backends/cuda/runtime.h"
#include "ops/backend.h"

namespace lockstep::cuda {

// The most shared memory that a block has on sm_86, 89, 120 and 121.
inline constexpr int kPortableSharedBytes = 99 * 1024;
// Two blocks of this size fit a Hopper multiprocessor, so the next kernel can start beside one and fetch its weights.
inline constexpr int kHopperHalfBytes = 113 * 1024 - 128;
inline constexpr int kHopperPairBytes = 77 * 1024;          // so many that only two blocks fit
inline constexpr int kHopperAloneBytes = 113 * 1024 + 128;  // Context::alone_bytes there
inline constexpr int kCounters = 1 << 16;

class Context {
 public:
  explicit Context(const cudaDeviceProp& properties);

  [[nodiscard]] cudaStream_t queue() const { return (is_aside_ ? aside_ : queue_).get(); }
  // These may choose a grid or a variant, never the order of a sum.
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  [[nodiscard]] bool hopper() const { return hopper_; }
  [[nodiscard]] bool trades_registers() const { return trades_registers_; }
  // A block that asks for this much shared memory fits beside a smaller one, but not beside its like. A kernel that
  // starts early is placed wherever there is room, and would else give some multiprocessors two blocks and others none.
  // 0 where none starts early.
  [[nodiscard]] int alone_bytes() const { return alone_bytes_; }

  // Checks the next launch against the kernels that may still be running, and says whether it starts beside them.
  bool admit(const KernelEntry& kernel, const Footprint& footprint);
  // The queue, for a copy, a graph or a wait: no kernel runs across those.
  cudaStream_t ordered_queue();
  // The queue, for an event: the next kernel does not start early.
  cudaStream_t queue_between_kernels();

  // The kernels that `work` launches start once all before them have ended, and run beside later ones until `join`.
  // `ordered_queue` joins too.
  void launch_aside(const std::function<void()>& work);
  void join();

  // Frees the previous op's scratch.
  void begin_op(const char* name);

  // Dirty memory, aligned to 256 bytes, until the op ends.
  template <typename T>
  T* scratch(size_t count) {
    return reinterpret_cast<T*>(take_scratch(count * sizeof(T)));
  }
  RowsView scratch_rows(int count, int width);
  // kCounters zeros, by which blocks tell each other what is done. An op leaves them zero.
  [[nodiscard]] int32_t* counters() const { return counters_.data<int32_t>(); }

  // While sizing, ops only take scratch: nothing is launched.
  [[nodiscard]] bool sizing() const { return sizing_; }
  size_t reserve_scratch(const std::function<void()>& largest, RunKind kind);
  // Once no graph is left.
  void shrink_scratch() { scratch_.resize(1); }

  // Between these two, each launch notes the time at which the one before it had ended.
  void begin_timeline();
  std::vector<LaunchTime> end_timeline();
  // Where the next launch of `kernel` writes its time; null outside a timeline.
  uint64_t* stamp_for(const KernelEntry& kernel);

 private:
  std::byte* take_scratch(size_t size_bytes);

  Queue queue_ = create_queue();
  Queue aside_ = create_queue();
  Event forked_ = create_event();
  Event joined_ = create_event();
  bool is_aside_ = false;
  bool is_forked_ = false;
  int multiprocessors_;
  bool hopper_;
  bool trades_registers_;
  bool overlaps_launches_;
  int alone_bytes_;
  Buffer counters_;
  RunningKernels running_;
  bool follows_load_ = false;

  std::vector<Buffer> scratch_;  // the last is in use; recorded graphs may still point into the others
  size_t scratch_taken_ = 0;
  size_t scratch_peak_ = 0;
  bool sizing_ = false;

  Buffer stamps_;
  std::vector<LaunchTime> timeline_;
  const char* op_ = "";
  int call_ = 0;
};

}  // namespace lockstep::cuda
