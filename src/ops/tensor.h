// Views of a backend's memory, and the owners of it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "base/numbers.h"

namespace lockstep {

// A dry run finds out what memory a real one would take, and takes none.
enum class RunKind { kReal, kDry };

// Memory from a backend, aligned to 256 bytes. It must not outlive that backend.
class Buffer {
 public:
  Buffer() = default;
  Buffer(void* data, size_t size_bytes, std::function<void(void*)> release)
      : data_(data, std::move(release)), size_bytes_(size_bytes) {}

  template <typename T = std::byte>
  [[nodiscard]] T* data() const {
    return static_cast<T*>(data_.get());
  }
  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }
  explicit operator bool() const { return data_ != nullptr; }

 private:
  std::unique_ptr<void, std::function<void(void*)>> data_;
  size_t size_bytes_ = 0;
};

// Rows start at multiples of this many elements (16 bytes). An op refuses a view that does not.
inline constexpr int kRowAlignment = 8;

// bf16 activations in a backend's memory: `count` rows of `width` values, `stride` elements apart.
struct RowsView {
  Bf16* data = nullptr;
  int count = 0;
  int width = 0;
  int stride = 0;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE Bf16* row(int index) const { return data + int64_t{index} * stride; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool empty() const { return data == nullptr; }
  [[nodiscard]] RowsView first(int rows) const { return {data, rows, width, stride}; }
  [[nodiscard]] RowsView run(int start, int rows) const { return {row(start), rows, width, stride}; }
  [[nodiscard]] RowsView columns(int start, int columns) const { return {data + start, count, columns, stride}; }
};

}  // namespace lockstep
