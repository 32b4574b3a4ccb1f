#pragma once

#include <chrono>
#include <cstddef>
#include <mutex>
#include <optional>

namespace lockstep {

// Bytes that the open requests share. A share must leave as much free as it holds, so large requests never crowd out
// small ones. Any thread may use it.
class MemoryBudget {
 public:
  class Share {
   public:
    explicit Share(MemoryBudget& budget) : budget_(budget) {}
    Share(const Share&) = delete;
    Share& operator=(const Share&) = delete;
    ~Share() { release(); }

    // Each leaves the share as it is if there is no room. Shrinking always succeeds.
    [[nodiscard]] bool try_resize(size_t bytes);
    // For work that has begun, which newcomers must not be able to spoil: it may take the budget a second time.
    [[nodiscard]] bool try_overdraw(size_t bytes) { return resize_within(bytes, 2 * budget_.size_bytes_); }
    void release() { resize_within(0, 0); }

   private:
    bool resize_within(size_t bytes, size_t total);

    MemoryBudget& budget_;
    size_t bytes_ = 0;
  };

  explicit MemoryBudget(size_t size_bytes) : size_bytes_(size_bytes) {}

  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }
  [[nodiscard]] size_t largest_share() const { return size_bytes_ / 2; }
  // Whether a share has found no room in the last few seconds.
  [[nodiscard]] bool is_contended() const;

 private:
  const size_t size_bytes_;
  mutable std::mutex mutex_;
  size_t used_ = 0;
  std::optional<std::chrono::steady_clock::time_point> last_refusal_;
};

// A body counts for itself and for the text that is read from it.
inline constexpr size_t kBodyCopies = 2;

inline constexpr const char* kMemoryIsFull = "other requests hold the memory that this one needs: try again shortly";

}  // namespace lockstep
