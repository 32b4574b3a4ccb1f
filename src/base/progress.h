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
  ProgressBar(std::string label, uint64_t total_bytes);
  ProgressBar(const ProgressBar&) = delete;
  ProgressBar& operator=(const ProgressBar&) = delete;
  ~ProgressBar();

  void show(uint64_t done_bytes);

 private:
  std::string label_;
  uint64_t total_bytes_;
  bool on_terminal_;
  bool drawn_ = false;
  std::chrono::steady_clock::time_point last_drawn_ = std::chrono::steady_clock::now();
};

}  // namespace lockstep
