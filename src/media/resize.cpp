#include "media/resize.h"

#include <algorithm>
#include <array>
#include <cmath>

namespace lockstep {
namespace {

constexpr int kWeightBits = 22;
constexpr int32_t kHalf = 1 << (kWeightBits - 1);

struct Taps {
  int first = 0;
  std::vector<int32_t> weights;
};

double cubic(double x) {
  x = std::abs(x);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

Taps taps_of(int index, int from, int to) {
  const double step = static_cast<double>(from) / to;
  const double reach = std::max(step, 1.0);
  const double centre = (index + 0.5) * step;
  Taps taps{.first = std::max(static_cast<int>(std::trunc(centre - 2 * reach + 0.5)), 0)};
  const int end = std::min(static_cast<int>(std::trunc(centre + 2 * reach + 0.5)), from);
  const auto weight = [&](int at) { return cubic((at - centre + 0.5) * (1 / reach)); };
  double total = 0;
  for (int at = taps.first; at < end; ++at) total += weight(at);
  for (int at = taps.first; at < end; ++at)
    taps.weights.push_back(static_cast<int32_t>(std::lround(weight(at) / total * (1 << kWeightBits))));
  return taps;
}

uint8_t byte_of(int32_t sum) { return static_cast<uint8_t>(std::clamp(sum >> kWeightBits, 0, 255)); }

Image with_width(const Image& image, int width) {
  std::vector<Taps> columns(width);
  for (int x = 0; x < width; ++x) columns[x] = taps_of(x, image.size.width, width);
  Image made({image.size.height, width});
  uint8_t* to = made.rgb.data();
  for (int y = 0; y < image.size.height; ++y) {
    for (const Taps& taps : columns) {
      const uint8_t* from = image.line(y) + ptrdiff_t{3} * taps.first;
      std::array<int32_t, 3> sums = {kHalf, kHalf, kHalf};
      for (const int32_t weight : taps.weights) {
        for (int32_t& sum : sums) sum += weight * *from++;
      }
      to = std::ranges::transform(sums, to, byte_of).out;
    }
  }
  return made;
}

Image with_height(const Image& image, int height) {
  Image made({height, image.size.width});
  std::vector<int32_t> sums(size_t{3} * image.size.width);
  for (int y = 0; y < height; ++y) {
    const Taps taps = taps_of(y, image.size.height, height);
    std::ranges::fill(sums, kHalf);
    const uint8_t* from = image.line(taps.first);
    for (const int32_t weight : taps.weights) {
      for (int32_t& sum : sums) sum += weight * *from++;
    }
    std::ranges::transform(sums, made.line(y), byte_of);
  }
  return made;
}

}  // namespace

Image resized(Image image, ImageSize size) {
  if (image.size.width != size.width) image = with_width(image, size.width);
  if (image.size.height != size.height) image = with_height(image, size.height);
  return image;
}

}  // namespace lockstep
