#pragma once

#include <utility>

namespace lockstep {

// Gives a variable another value for as long as it lives.
template <typename T>
class Restoring {
 public:
  Restoring(T& variable, T value) : variable_(variable), before_(std::exchange(variable, std::move(value))) {}
  Restoring(const Restoring&) = delete;
  Restoring& operator=(const Restoring&) = delete;
  ~Restoring() { variable_ = std::move(before_); }

 private:
  T& variable_;
  T before_;
};

}  // namespace lockstep
