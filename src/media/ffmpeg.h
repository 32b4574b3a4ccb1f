#pragma once

#include <sys/types.h>

#include <chrono>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/descriptor.h"

namespace lockstep {

// One run of ffmpeg on a video's bytes. It may open no file and no address, and its time and memory are limited.
class Ffmpeg {
 public:
  // `output` says what to make of the first video stream. `check` is called while it runs, and may throw.
  Ffmpeg(std::string_view file, const std::vector<std::string>& output, std::function<void()> check);
  Ffmpeg(const Ffmpeg&) = delete;
  Ffmpeg& operator=(const Ffmpeg&) = delete;
  ~Ffmpeg();

  // Both return false at the end of its output, and throw an Error if it failed or is past its time.
  bool read_line(std::string& line);
  bool read(std::span<uint8_t> bytes);
  // Throws an Error if it has complained of anything.
  void expect_silence() const;

 private:
  bool refill();

  std::function<void()> check_;
  std::chrono::steady_clock::time_point deadline_;
  Descriptor complaints_;
  Descriptor output_;
  pid_t id_ = 0;
  std::string block_;
  std::string_view unread_;
};

}  // namespace lockstep
