// Brings bytes from files or host memory to the GPU: threads fill one pinned window while the others are copied.
// The copies have a stream of their own, so that they run beside the kernels that pack what came before.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "backends/cuda/context.h"
#include "backends/cuda/load_times.h"
#include "base/workers.h"

namespace lockstep::cuda {

class Uploader {
 public:
  static constexpr size_t kWindowBytes = size_t{64} << 20;

  struct Range {
    std::span<const std::byte> from;
    size_t offset = 0;  // where it goes
  };

  Uploader(Context& context, LoadTimes& times);

  // Offsets rise, and what lies between the ranges is spoiled. Nothing is written before the event `vacated`. On return
  // all is read, and the context's stream waits for the copies.
  void upload(std::span<const Range> ranges, std::byte* to, const Event& vacated);

 private:
  struct Window {
    Buffer pinned;
    Event copied;
  };

  // Pieces that span no more than a window.
  void send(std::span<const Range> pieces, std::byte* to);

  Context& context_;
  LoadTimes& times_;
  Stream stream_;
  std::optional<Workers> readers_;
  std::array<Window, 3> windows_;
  size_t sent_ = 0;
};

}  // namespace lockstep::cuda
