#include "engine/cache/host_blocks.h"

#include <algorithm>

#include "base/error.h"
#include "base/log.h"

namespace lockstep {

HostBlocks::HostBlocks(Device& device, size_t block_bytes, size_t cap_bytes)
    : device_(device), block_bytes_(block_bytes), most_(block_bytes > 0 ? cap_bytes / block_bytes : 0) {}

void HostBlocks::expect(size_t count) {
  constexpr size_t kChunkBytes = size_t{128} << 20;
  if (growing_.valid() && growing_.wait_for(std::chrono::seconds(0)) == std::future_status::ready) collect();
  if (growing_.valid() || free_.size() >= count || made_ == most_) return;
  const size_t size_bytes = std::min(ceil_div(kChunkBytes, block_bytes_), most_ - made_) * block_bytes_;
  growing_ =
      std::async(std::launch::async, [&device = device_, size_bytes] { return device.allocate_staging(size_bytes); });
}

bool HostBlocks::has(size_t count) {
  while (free_.size() < count && made_ < most_) {
    expect(count);
    if (growing_.valid()) collect();
  }
  return free_.size() >= count;
}

void HostBlocks::collect() {
  try {
    const Buffer& chunk = chunks_.emplace_back(growing_.get());
    for (size_t at = 0; at < chunk.size_bytes(); at += block_bytes_, ++made_) free_.push_back(chunk.data() + at);
  } catch (const Error& error) {
    log_info("the prompt cache takes no more host memory: {}", error.what());
    most_ = made_;
  }
}

std::vector<std::byte*> HostBlocks::take(size_t count) {
  std::vector<std::byte*> taken(free_.end() - static_cast<ptrdiff_t>(count), free_.end());
  free_.resize(free_.size() - count);
  return taken;
}

}  // namespace lockstep
