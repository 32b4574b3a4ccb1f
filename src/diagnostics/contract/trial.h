// What a case of the contract works with: the backend, guarded memory, and a place to report what broke.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "backends/cpu/thread_pool.h"
#include "base/error.h"
#include "ops/backend.h"

namespace lockstep::contract {

enum class Gate : int { kReference = 1, kInvariance, kRepeat, kBounds, kContainment, kLimits };
const char* gate_name(Gate gate);

struct Settings {
  bool published = false;  // the published widths run as well as the small ones
  bool quick = false;      // only enough to launch every kernel, under gates 1, 2 and 4
  int max_rows = std::numeric_limits<int>::max();
  std::string filter;  // parts of names, with commas between them; empty for every case
  std::string model = "synthetic:flash-next-fp4,layers=2,experts=32";  // for the cases that need a whole one
};

struct Breach {
  Gate gate;
  std::string message;
};

class GuardedBytes;

// One run of one case.
class Trial {
 public:
  Trial(Backend& device, ThreadPool& threads, const Settings& chosen);
  Trial(const Trial&) = delete;
  Trial& operator=(const Trial&) = delete;
  ~Trial();

  // Reserves scratch for `work`, runs it, waits, and notes the kernels that it launched. `work` is called more than
  // once, and holds only ops. A kernel counts as covered only if it ran through here, `profiled`.
  void launch(const std::function<void()>& work, bool profiled = true);

  // Fails the case, which may go on. The message follows the current `shape`.
  template <typename... Args>
  void breach(Gate gate, fmt::format_string<Args...> format, Args&&... args) {
    add_breach(gate, fmt::format(format, std::forward<Args>(args)...));
  }

  // A weight vector in guarded memory, which `check_constants` expects to find as it was.
  Buffer constant(const std::string& name, std::span<const float> values);
  void check_constants();

  // Folds results into `digest`, which tells whether a change to a kernel changed its bits.
  void note_bits(std::span<const std::byte> bytes);

  Backend& backend;
  ThreadPool& pool;  // for references
  const Settings& settings;
  std::string shape;    // what is being run, such as "65 rows"
  uint8_t dirt = 0xFF;  // fills new guards and outputs; 0xFF makes NaN in bf16 and fp32, and kNone in int32

  std::vector<Breach> breaches;
  std::set<std::string> kernels;
  uint64_t digest = 0;
  double worst_error = 0;  // the largest that gate 1 saw, as a share of its bound

 private:
  void add_breach(Gate gate, const std::string& message);

  std::vector<std::unique_ptr<GuardedBytes>> constants_;
};

// Memory of the backend between two guards of dirt. Reading it checks them (gate 4).
class GuardedBytes {
 public:
  GuardedBytes(Trial& trial, std::string name, size_t size_bytes);  // all dirt
  GuardedBytes(Trial& trial, std::string name, std::span<const std::byte> contents);

  template <typename T = std::byte>
  [[nodiscard]] T* data() const {
    return reinterpret_cast<T*>(buffer_.data() + kGuardBytes);
  }
  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }

  template <typename T>
  [[nodiscard]] std::vector<T> read() const {
    std::vector<T> values(size_bytes_ / sizeof(T));
    read_into(values.data());
    return values;
  }
  // For an input: its guards and its contents are as they were made.
  void expect_unchanged() const;

 private:
  static constexpr size_t kGuardBytes = 4096;
  void read_into(void* host) const;

  Trial* trial_;
  std::string name_;
  size_t size_bytes_;
  uint8_t dirt_;
  Buffer buffer_;
  std::vector<std::byte> contents_;
};

template <typename T>
GuardedBytes guarded(Trial& trial, std::string name, const std::vector<T>& values) {
  return {trial, std::move(name), std::as_bytes(std::span(values))};
}

}  // namespace lockstep::contract
