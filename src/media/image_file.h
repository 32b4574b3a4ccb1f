// JPEG, PNG, WebP and GIF files, told by their first bytes. Errors go on from "it", which is the file.
#pragma once

#include <string_view>

#include "media/picture.h"

namespace lockstep {

inline constexpr int64_t kMostFilePixels = 250'000'000;
inline constexpr int kDecodingBytesPerPixel = 11;  // the most that any kind takes

// As stored, from the header alone.
ImageSize measure_image(std::string_view file);
// The first frame, upright and over white.
Image decode_image(std::string_view file);

}  // namespace lockstep
