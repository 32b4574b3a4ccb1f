// Brings bytes from files or host memory to the GPU: threads fill one pinned window while the other is copied.
#pragma once

#include <array>
#include <optional>
#include <span>

#include "backends/cuda/context.h"
#include "base/workers.h"

namespace lockstep::cuda {

class Uploader {
 public:
  static constexpr size_t kWindowBytes = size_t{64} << 20;

  struct Range {
    std::span<const std::byte> from;
    size_t offset = 0;  // where it goes
  };

  explicit Uploader(Context& context, size_t window_bytes = kWindowBytes)
      : context_(context), window_bytes_(window_bytes) {}

  // Offsets rise, and what lies between the ranges is spoiled. On return all is read and its copies are queued.
  void upload(std::span<const Range> ranges, std::byte* to);

 private:
  struct Window {
    Buffer pinned;
    Event copied;
  };

  // Pieces that span no more than a window.
  void send(std::span<const Range> pieces, std::byte* to);

  Context& context_;
  size_t window_bytes_;
  std::optional<Workers> readers_;
  std::array<Window, 2> windows_;
  size_t sent_ = 0;
};

}  // namespace lockstep::cuda
