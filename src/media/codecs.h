// A reader for each kind of image file. Each throws an Error with its library's reason.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "media/picture.h"

namespace lockstep {

struct StoredImage {
  Image image;
  std::string exif;
};

// Is told the size before any memory is taken for it, and says whether to read the pixels.
using SizeCheck = std::function<bool(ImageSize)>;

StoredImage read_jpeg(std::string_view file, const SizeCheck& goes_on);
StoredImage read_png(std::string_view file, const SizeCheck& goes_on);
StoredImage read_webp(std::string_view file, const SizeCheck& goes_on);
StoredImage read_gif(std::string_view file, const SizeCheck& goes_on);

}  // namespace lockstep
