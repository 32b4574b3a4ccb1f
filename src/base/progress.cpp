#include "base/progress.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

namespace lockstep {

std::string format_bytes(uint64_t size_bytes) {
  if (size_bytes < 1024) return fmt::format("{} bytes", size_bytes);
  double value = static_cast<double>(size_bytes) / 1024;
  for (const char* unit : {"KiB", "MiB", "GiB"}) {
    if (value < 1024) return fmt::format("{:.1f} {}", value, unit);
    value /= 1024;
  }
  return fmt::format("{:.1f} TiB", value);
}

ProgressBar::ProgressBar(std::string label, uint64_t total, Unit unit)
    : label_(std::move(label)), total_(total), unit_(unit), on_terminal_(isatty(STDERR_FILENO) == 1) {}

ProgressBar::~ProgressBar() {
  if (drawn_) static_cast<void>(std::fputs("\r\x1b[K", stderr));
}

void ProgressBar::show(uint64_t done) {
  constexpr size_t kCells = 30;
  const auto now = std::chrono::steady_clock::now();
  if (!on_terminal_ || total_ == 0 || now - last_drawn_ < std::chrono::milliseconds(100)) return;
  last_drawn_ = now;
  drawn_ = true;
  const size_t filled = kCells * std::min(done, total_) / total_;
  const auto amount = [this](uint64_t n) { return unit_ == Unit::kBytes ? format_bytes(n) : std::to_string(n); };
  const std::string line = fmt::format("\r{} [{}{}] {} of {}\x1b[K", label_, std::string(filled, '#'),
                                       std::string(kCells - filled, ' '), amount(done), amount(total_));
  static_cast<void>(std::fputs(line.c_str(), stderr));
}

}  // namespace lockstep
