#include "media/picture.h"

#include <fmt/core.h>

#include <algorithm>

#include "base/fingerprint.h"

namespace lockstep {

PicturePtr make_picture(std::vector<Image> frames) {
  const ImageSize size = frames.front().size;
  std::string parts = fmt::format("{} {} ", size.height, size.width);
  for (const Image& frame : frames)
    parts += sha256_hex({reinterpret_cast<const char*>(frame.rgb.data()), frame.rgb.size()});
  return std::make_shared<Picture>(Picture{size, std::move(frames), sha256_hex(parts)});
}

std::span<const PlacedPicture> pictures_from(std::span<const PlacedPicture> pictures, int position) {
  return {std::ranges::upper_bound(pictures, position, {}, &PlacedPicture::end), pictures.end()};
}

}  // namespace lockstep
