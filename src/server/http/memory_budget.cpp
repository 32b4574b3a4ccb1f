#include "server/http/memory_budget.h"

namespace lockstep {

bool MemoryBudget::Share::try_resize(size_t bytes) {
  constexpr size_t kSmallBytes = 64 << 10;  // these get in even while others overdraw
  return bytes <= kSmallBytes ? try_overdraw(bytes) : resize_within(bytes, budget_.size_bytes_);
}

bool MemoryBudget::Share::resize_within(size_t bytes, size_t total) {
  if (bytes == bytes_) return true;
  const std::lock_guard lock(budget_.mutex_);
  const size_t others = budget_.used_ - bytes_;
  if (bytes > bytes_ && others + 2 * bytes > total) {
    budget_.last_refusal_ = std::chrono::steady_clock::now();
    return false;
  }
  budget_.used_ = others + bytes;
  bytes_ = bytes;
  return true;
}

bool MemoryBudget::is_contended() const {
  constexpr std::chrono::seconds kLately(3);
  const std::lock_guard lock(mutex_);
  return last_refusal_ && std::chrono::steady_clock::now() - *last_refusal_ < kLately;
}

}  // namespace lockstep
