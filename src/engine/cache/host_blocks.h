#pragma once

#include <future>
#include <vector>

#include "ops/device.h"

namespace lockstep {

// Staging memory in equal blocks, up to a cap. Pinning is slow, so it grows on another thread, ahead of need.
class HostBlocks {
 public:
  HostBlocks(Device& device, size_t block_bytes, size_t cap_bytes);

  [[nodiscard]] size_t block_bytes() const { return block_bytes_; }
  [[nodiscard]] size_t most() const { return most_; }
  [[nodiscard]] size_t used() const { return made_ - free_.size(); }

  // Starts to grow if fewer than so many are free.
  void expect(size_t count);
  // Whether so many are free, once it has grown as far as that takes.
  bool has(size_t count);
  std::vector<std::byte*> take(size_t count);
  void give_back(std::byte* block) { free_.push_back(block); }

 private:
  void collect();

  Device& device_;
  size_t block_bytes_;
  size_t most_;
  size_t made_ = 0;
  std::vector<Buffer> chunks_;
  std::vector<std::byte*> free_;
  std::future<Buffer> growing_;
};

}  // namespace lockstep
