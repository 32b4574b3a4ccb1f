// The sizes that images and videos are given, and the frames that are taken. All follow transformers.
#pragma once

#include <cstdint>
#include <vector>

#include "media/picture.h"

namespace lockstep {

struct PixelRange {
  int64_t least = 0;
  int64_t most = 0;

  bool operator==(const PixelRange&) const = default;
};

struct SizeRules {
  PixelRange image{65536, 16777216};
  PixelRange video{4096, 25165824};  // over all frames
  double frames_per_second = 2;
  int least_frames = 4;
  int most_frames = 768;

  bool operator==(const SizeRules&) const = default;
};

// Both throw an Error if one side is over 200 times the other.
ImageSize fit_image(ImageSize size, const SizeRules& rules);
ImageSize fit_frames(ImageSize size, int frames, const SizeRules& rules);

// Of a video of two frames or more. They rise.
std::vector<int> choose_frames(int frames, double frames_per_second, const SizeRules& rules);

}  // namespace lockstep
