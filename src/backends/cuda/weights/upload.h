// Brings bytes from files or host memory to the GPU. A chunk is what one pinned buffer holds and one copy sends.
// Readers take its shares from one queue, and whoever ends the last queues the copy, so that none waits for another.
// The copies have a stream of their own, and run beside the kernels that pack what came before.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <thread>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/cuda/weights/load_times.h"
#include "checkpoint/file_cache.h"

namespace lockstep::cuda {

class Uploader {
 public:
  struct Range {
    std::span<const std::byte> from;
    size_t offset = 0;  // where it goes
  };

  explicit Uploader(Context& context);
  Uploader(const Uploader&) = delete;
  Uploader& operator=(const Uploader&) = delete;
  // Drops what has not been read, and waits for the rest.
  ~Uploader();

  // Returns at once. Offsets rise, and what lies between the ranges is spoiled.
  void start(std::span<const Range> ranges, std::byte* to);
  // Waits until the oldest upload that was started is read, and makes the context's stream wait for its copies.
  void finish_oldest();

  LoadTimes take_times();

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Staging {
    std::byte* pinned = nullptr;
    Event copied;
  };

  struct Chunk {
    std::byte* to = nullptr;
    size_t start = 0;  // offsets from `to`
    size_t end = 0;
    size_t unread_shares = 0;
    Staging* buffer = nullptr;  // from when its first share is taken
    size_t* unsent = nullptr;
  };

  struct Share {
    std::shared_ptr<Chunk> chunk;
    std::vector<Range> pieces;
  };

  static std::vector<Share> share_out(std::span<const Range> ranges, std::byte* to);
  void serve(const std::stop_token& stop);
  void read(const Share& share, Lock& lock);
  void send(const Chunk& chunk, Lock& lock);

  Context& context_;
  Queue queue_ = create_queue();
  Event sent_ = create_event();
  Buffer pinned_;
  std::vector<Staging> buffers_;
  std::optional<CacheSweeper> sweeper_;  // where the GPU's memory is the host's

  std::mutex mutex_;
  std::condition_variable_any offered_;  // a share or a buffer
  std::condition_variable progressed_;
  std::deque<Share> shares_;
  std::deque<Staging*> spare_buffers_;  // in the order of their copies, which may still run
  std::deque<size_t> unsent_;           // the chunks of each upload that is not finished
  std::exception_ptr failure_;
  LoadTimes times_;
  std::vector<std::jthread> readers_;
};

}  // namespace lockstep::cuda
