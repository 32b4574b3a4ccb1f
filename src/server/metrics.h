// Prometheus's text format.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>

namespace lockstep {

struct Service;

// Of times from a millisecond to minutes. Any thread may use it, and none waits.
class Histogram {
 public:
  void observe(double seconds);
  [[nodiscard]] std::string text(std::string_view name, std::string_view help, std::string_view labels) const;

 private:
  static constexpr std::array kBoundSeconds{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,  0.25,
                                            0.5,   1.0,    2.5,   5.0,  10.0,  30.0, 60.0, 300.0};

  std::array<std::atomic<uint64_t>, kBoundSeconds.size() + 1> counts_{};
  std::atomic<double> sum_seconds_ = 0;
};

struct Latencies {
  Histogram first_token;
  Histogram token_gap;  // between the rounds that gave a reply tokens
};

// By HTTP status. Any thread may use it.
class ResponseCounts {
 public:
  void add(int status) { ++counts_.at(static_cast<size_t>(status)); }
  [[nodiscard]] std::string text(std::string_view name, std::string_view help, std::string_view labels) const;

 private:
  std::array<std::atomic<uint64_t>, 600> counts_{};
};

std::string metrics_text(const Service& service);

}  // namespace lockstep
