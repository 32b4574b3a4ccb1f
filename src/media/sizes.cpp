#include "media/sizes.h"

#include <algorithm>
#include <cmath>

#include "base/error.h"
#include "base/numbers.h"

namespace lockstep {
namespace {

constexpr int kMostAspect = 200;
constexpr int64_t kMostFramePixels = int64_t{768} * kRowPixels;

// `most_each` binds only where the reference would pass its own limit, as it does for thin pictures.
ImageSize fit(ImageSize size, int frames, PixelRange range, int64_t most_each) {
  const auto [shorter, longer] = std::minmax(size.height, size.width);
  if (longer > int64_t{kMostAspect} * shorter)
    fail("it is {} x {}, and one side may be at most {} times the other", size.width, size.height, kMostAspect);
  const auto each_side = [&](auto rows) {
    return ImageSize{kRowSide * static_cast<int>(rows(size.height)), kRowSide * static_cast<int>(rows(size.width))};
  };
  const auto all = static_cast<double>(frames * size.pixels());
  ImageSize fitted = each_side([](double side) { return std::nearbyint(side / kRowSide); });
  if (frames * fitted.pixels() > range.most) {
    const double shrink = std::sqrt(all / static_cast<double>(range.most));
    fitted = each_side([&](double side) { return std::max(1.0, std::floor(side / shrink / kRowSide)); });
  } else if (frames * fitted.pixels() < range.least) {
    const double growth = std::sqrt(static_cast<double>(range.least) / all);
    fitted = each_side([&](double side) { return std::ceil(side * growth / kRowSide); });
  }
  while (fitted.pixels() > most_each) (fitted.height > fitted.width ? fitted.height : fitted.width) -= kRowSide;
  return fitted;
}

}  // namespace

ImageSize fit_image(ImageSize size, const SizeRules& rules) { return fit(size, 1, rules.image, rules.image.most); }

ImageSize fit_frames(ImageSize size, int frames, const SizeRules& rules) {
  if (const int shorter = std::min(size.height, size.width); shorter < kRowSide) {
    const double growth = double{kRowSide} / shorter;
    size = {static_cast<int>(size.height * growth), static_cast<int>(size.width * growth)};
  }
  const int64_t each = std::max(std::min({kMostFramePixels, rules.image.most, rules.video.most / frames}),
                                static_cast<int64_t>(1.05 * static_cast<double>(rules.video.least)));
  return fit(size, round_up(frames, 2), {rules.video.least, frames * each}, rules.image.most);
}

std::vector<int> choose_frames(int frames, double frames_per_second, const SizeRules& rules) {
  const double wanted = std::max<double>(frames / frames_per_second * rules.frames_per_second, rules.least_frames);
  std::vector<int> chosen(std::max(static_cast<int>(std::min<double>(wanted, std::min(rules.most_frames, frames))), 2));
  const double step = (frames - 1.0) / static_cast<double>(chosen.size() - 1);
  for (int index = 0; index < std::ssize(chosen); ++index)
    chosen[index] = static_cast<int>(std::nearbyint(index * step));
  return chosen;
}

}  // namespace lockstep
