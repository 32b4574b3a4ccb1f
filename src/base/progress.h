#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace lockstep {

// Such as "71.4 GiB" or "12 bytes".
std::string format_bytes(uint64_t size_bytes);

// A bar on standard error. It draws only on a terminal, and erases itself at the end.
class ProgressBar {
 public:
  enum class Unit { kBytes, kCount };

  ProgressBar(std::string label, uint64_t total, Unit unit = Unit::kBytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show(uint64_t done);

 private:
  std::string label_;
  uint64_t total_;
  Unit unit_;
  bool on_terminal_;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point last_drawn_ = std::chrono::steady_clock::now();
};

}  // namespace lockstep
