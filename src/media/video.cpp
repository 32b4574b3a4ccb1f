#include "media/video.h"

#include <algorithm>
#include <cmath>
#include <sstream>

#include "base/error.h"
#include "media/ffmpeg.h"
#include "media/image_file.h"
#include "media/resize.h"

namespace lockstep {
namespace {

constexpr int kMostVideoFrames = 1'000'000;
constexpr double kUsualFramesPerSecond = 24;

struct Timing {
  int frames = 0;
  double frames_per_second = 0;
};

// Lists the packets, and decodes none. Each is "stream, decoding time, time, duration, size, checksum[, F=flags]".
Timing time_frames(std::string_view file, const std::function<void()>& check) {
  constexpr int kDiscardedFlag = 4;
  Ffmpeg ffmpeg(file, {"-c", "copy", "-f", "framecrc"}, check);
  int frames = 0;
  double tick = 0;
  double first = HUGE_VAL;
  double last = -HUGE_VAL;
  for (std::string line; ffmpeg.read_line(line);) {
    const size_t flags = line.find("F=0x");
    if (flags != std::string::npos && (std::stoi(line.substr(flags + 2), nullptr, 16) & kDiscardedFlag) != 0) continue;
    std::ranges::replace_if(
        line, [](char letter) { return letter == ',' || letter == '/'; }, ' ');
    std::string word;
    double one = 0;
    double other = 0;
    std::istringstream fields(line);
    if (line.starts_with("#tb") && fields >> word >> word >> one >> other) tick = one / other;
    if (line.starts_with('#') || !(fields >> word >> one >> other)) continue;
    if (++frames > kMostVideoFrames) fail("it has more than {} frames", kMostVideoFrames);
    first = std::min(first, other);
    last = std::max(last, other);
  }
  ffmpeg.expect_silence();
  if (frames < 2) fail("it has fewer than two frames");
  const double rate = (frames - 1) / ((last - first) * tick);
  // Times are whole ticks, so 30 a second may read as 29.99999.
  return {frames, std::isfinite(rate) && rate >= 0.01 ? std::round(rate * 100) / 100 : kUsualFramesPerSecond};
}

// "P6", the size, the highest value, and the bytes.
bool read_frame(Ffmpeg& ffmpeg, Image& frame) {
  std::string kind;
  std::string sides;
  ImageSize size;
  if (!ffmpeg.read_line(kind) || !ffmpeg.read_line(sides) || !ffmpeg.read_line(kind)) return false;
  std::istringstream(sides) >> size.width >> size.height;
  if (size.width < 1 || size.height < 1 || size.pixels() > kMostFilePixels) fail("its frames cannot be read");
  frame = Image(size);
  return ffmpeg.read(frame.rgb);
}

}  // namespace

FramePairs::FramePairs(std::vector<int> chosen, double frames_per_second, const SizeRules& rules,
                       std::function<void(int64_t)> check_rows)
    : chosen_(std::move(chosen)),
      frames_per_second_(frames_per_second),
      rules_(rules),
      check_rows_(std::move(check_rows)) {}

void FramePairs::add(Image frame) {
  if (added_ == 0) {
    size_ = fit_frames(frame.size, static_cast<int>(chosen_.size()), rules_);
    check_rows_((std::ssize(chosen_) + 1) / 2 * size_.pixels() / kRowPixels);
  }
  add_fitted(resized(std::move(frame), size_));
}

void FramePairs::add_fitted(Image frame) {
  pair_.push_back(std::move(frame));
  if (++added_ % 2 != 0) return;
  const auto time = [&](size_t index) { return chosen_[std::min(index, chosen_.size() - 1)] / frames_per_second_; };
  sight_.seconds.push_back((time(added_ - 2) + time(added_ - 1)) / 2);
  sight_.pictures.push_back(make_picture(std::exchange(pair_, {})));
}

Sight FramePairs::finish() {
  if (!pair_.empty()) add_fitted(pair_.front());
  return std::move(sight_);
}

Sight decode_video(std::string_view file, const SizeRules& rules, const std::function<void(int64_t)>& check_rows,
                   const std::function<void()>& check) {
  const auto [frames, frames_per_second] = time_frames(file, check);
  const std::vector<int> chosen = choose_frames(frames, frames_per_second, rules);
  // ffmpeg hands over the frames within a half of each even step: those that are chosen, and the other one at a tie.
  const int64_t span = frames - 1;
  const int64_t steps = std::ssize(chosen) - 1;
  const auto is_sent = [&](int64_t frame) {
    const int64_t past = frame * steps % span;
    return 2 * std::min(past, span - past) <= steps;
  };
  Ffmpeg ffmpeg(file,
                {"-vf", fmt::format("select='lte(2*min(mod(n*{1},{0}),{0}-mod(n*{1},{0})),{1})'", span, steps),
                 "-vsync", "passthrough", "-sws_flags", "bicubic+accurate_rnd+bitexact+full_chroma_int", "-pix_fmt",
                 "rgb24", "-c:v", "ppm", "-f", "image2pipe"},
                check);
  FramePairs pairs(chosen, frames_per_second, rules, check_rows);
  Image last;
  for (int index = 0; pairs.added() < chosen.size(); ++index) {
    if (!is_sent(index)) continue;
    // A stream that was cut out of a longer one may have a few packets that make no frame.
    if (Image frame; read_frame(ffmpeg, frame)) {
      last = std::move(frame);
    } else {
      ffmpeg.expect_silence();
      if (pairs.added() + 1 < chosen.size()) fail("it is damaged: some of its frames are missing");
    }
    if (index == chosen[pairs.added()]) pairs.add(last);
  }
  return pairs.finish();
}

}  // namespace lockstep
