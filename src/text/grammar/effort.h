#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <utility>

#include "base/error.h"

namespace lockstep::grammar {

class TooMuchWork : public Error {
 public:
  using Error::Error;
};

// Bounds work by counting steps of a few nanoseconds. A clock would make what is served depend on the machine's load.
class Effort {
 public:
  // `checkpoint` is called about every millisecond, and may throw to end the work.
  explicit Effort(int64_t most_steps, std::function<void()> checkpoint = {})
      : left_(most_steps), next_check_(next_check()), checkpoint_(std::move(checkpoint)) {}

  void spend(size_t steps) {
    left_ -= static_cast<int64_t>(steps);
    if (left_ < next_check_) check();
  }

  // For work whose result is kept.
  void spend_once(const std::string& name, size_t steps) {
    if (paid_.insert(name).second) spend(steps);
  }

 private:
  [[nodiscard]] int64_t next_check() const { return std::max<int64_t>(left_ - 250'000, 0); }

  void check() {
    if (left_ < 0) throw TooMuchWork("it takes too much work");
    next_check_ = next_check();
    if (checkpoint_) checkpoint_();
  }

  int64_t left_;
  int64_t next_check_;
  std::function<void()> checkpoint_;
  std::set<std::string> paid_;
};

}  // namespace lockstep::grammar
