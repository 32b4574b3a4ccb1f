// Brings bytes from files or host memory to the GPU. Each of several readers takes the next chunk from one queue, reads
// it into a pinned buffer of its own and queues its copy, so that none ever waits for another. The copies have a stream
// of their own, and run beside the kernels that pack what came before.
#pragma once

#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/cuda/load_times.h"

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
  struct Chunk {
    std::vector<Range> pieces;  // they span no more than a pinned buffer
    std::byte* to = nullptr;
    size_t* unsent = nullptr;
  };

  struct Slot {
    std::byte* pinned = nullptr;
    Event copied;
  };

  void read_chunks(std::span<Slot> slots, const std::stop_token& stop);
  LoadTimes send(const Chunk& chunk, Slot& slot);

  Context& context_;
  Stream stream_;
  Event sent_ = create_event();
  Buffer pinned_;
  std::vector<Slot> slots_;

  std::mutex mutex_;
  std::condition_variable_any queued_;
  std::condition_variable progressed_;
  std::deque<Chunk> chunks_;
  std::deque<size_t> unsent_;  // the chunks of each upload that is not finished
  std::exception_ptr failure_;
  LoadTimes times_;
  std::vector<std::jthread> readers_;
};

}  // namespace lockstep::cuda
