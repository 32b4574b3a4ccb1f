#pragma once

#include <algorithm>
#include <cmath>

namespace lockstep {

// The seconds that a round waits for experts from the host. Each row is taken to miss the same share of those, which
// is learnt, and rows that miss the same expert fetch it once.
class MissCost {
 public:
  MissCost() = default;
  MissCost(double seconds_for_all, int layers) : seconds_for_all_(seconds_for_all), layers_(layers) {}

  explicit operator bool() const { return seconds_for_all_ > 0; }
  // A row of the MTP layer counts as one layer's part of a row.
  [[nodiscard]] double seconds(double rows, int mtp_rows) const {
    return seconds_for_all_ == 0 ? 0 : seconds_for_all_ * (1 - std::pow(1 - share_, rows + mtp_rows / layers_));
  }

  void observe(int rows, int mtp_rows, double took_seconds) {
    constexpr double kRoundsRemembered = 32;
    if (seconds_for_all_ == 0) return;
    const double unfetched = std::max(1 - took_seconds / seconds_for_all_, 0.01);
    rounds_ = std::min(rounds_ + 1, kRoundsRemembered);
    share_ += (1 - std::pow(unfetched, 1 / (rows + mtp_rows / layers_)) - share_) / rounds_;
  }

 private:
  double seconds_for_all_ = 0;
  double layers_ = 1;
  double share_ = 0.01;
  double rounds_ = 0;
};

}  // namespace lockstep
