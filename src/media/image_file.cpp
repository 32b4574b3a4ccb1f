#include "media/image_file.h"

#include <algorithm>
#include <array>

#include "base/error.h"
#include "media/codecs.h"

namespace lockstep {
namespace {

using namespace std::string_view_literals;

struct ImageKind {
  size_t offset;
  std::string_view signature;
  const char* name;
  StoredImage (*read)(std::string_view, const SizeCheck&) = nullptr;
};

constexpr std::array kImageKinds = std::to_array<ImageKind>({{0, "\xFF\xD8\xFF", "JPEG", read_jpeg},
                                                             {0, "\x89PNG", "PNG", read_png},
                                                             {8, "WEBP", "WebP", read_webp},
                                                             {0, "GIF8", "GIF", read_gif},
                                                             {4, "ftyphei", "HEIC"},
                                                             {4, "ftypmif1", "HEIF"},
                                                             {4, "ftypavi", "AVIF"},
                                                             {0, "II*\0"sv, "TIFF"},
                                                             {0, "MM\0*"sv, "TIFF"},
                                                             {0, "BM", "BMP"},
                                                             {0, "%PDF", "PDF"},
                                                             {0, "<svg", "SVG"}});

StoredImage read_image(std::string_view file, const std::function<bool(ImageSize)>& goes_on) {
  const auto* kind = std::ranges::find_if(kImageKinds, [&](const ImageKind& one) {
    return file.substr(std::min(one.offset, file.size())).starts_with(one.signature);
  });
  if (kind == kImageKinds.end()) fail("it is not a JPEG, PNG, WebP or GIF file");
  if (kind->read == nullptr) fail("it is {}, and only JPEG, PNG, WebP and GIF are read", kind->name);
  ImageSize size;
  const auto fits = [&] { return size.pixels() > 0 && size.pixels() <= kMostFilePixels; };
  StoredImage stored;
  try {
    stored = kind->read(file, [&](ImageSize found) { return size = found, fits() && goes_on(size); });
  } catch (const Error& error) {
    fail("it is a damaged {} file: {}", kind->name, error.what());
  }
  if (!fits()) fail("it is {} x {}, and may have 1 to {} pixels", size.width, size.height, kMostFilePixels);
  return stored;
}

// Tag 274 of the block's first directory. A damaged block reads as zeros, and so turns nothing.
uint32_t orientation_of(std::string_view exif) {
  if (exif.starts_with("Exif\0\0"sv)) exif.remove_prefix(6);
  const auto number = [&](size_t at, size_t bytes) {
    uint32_t value = 0;
    for (size_t index = 0; index < bytes && at + bytes <= exif.size(); ++index)
      value = value << 8 | static_cast<uint8_t>(exif[at + (exif.starts_with("II") ? bytes - 1 - index : index)]);
    return value;
  };
  const size_t directory = number(4, 4);
  for (size_t index = 0; number(2, 2) == 42 && index < number(directory, 2); ++index) {
    const size_t entry = directory + 2 + 12 * index;
    if (number(entry, 2) == 274) return number(entry + 8, number(entry + 2, 2) == 4 ? 4 : 2);
  }
  return 1;
}

Image upright(Image image, uint32_t orientation) {
  if (orientation < 2 || orientation > 8) return image;
  const auto [height, width] = image.size;
  const bool transposes = orientation >= 5;
  const bool mirrors_x = orientation == 2 || orientation == 3 || orientation >= 7;  // of the stored image
  const bool mirrors_y = orientation == 3 || orientation == 4 || orientation == 6 || orientation == 7;
  Image turned(transposes ? ImageSize{width, height} : image.size);
  uint8_t* to = turned.rgb.data();
  for (int line = 0; line < turned.size.height; ++line) {
    for (int column = 0; column < turned.size.width; ++column) {
      const int y = transposes ? column : line;
      const ptrdiff_t x = transposes ? line : column;
      const uint8_t* from = image.line(mirrors_y ? height - 1 - y : y) + 3 * (mirrors_x ? width - 1 - x : x);
      for (int channel = 0; channel < 3; ++channel) *to++ = from[channel];
    }
  }
  return turned;
}

}  // namespace

ImageSize measure_image(std::string_view file) {
  ImageSize size;
  read_image(file, [&](ImageSize found) { return size = found, false; });
  return size;
}

Image decode_image(std::string_view file) {
  StoredImage stored = read_image(file, [](ImageSize) { return true; });
  return upright(std::move(stored.image), orientation_of(stored.exif));
}

}  // namespace lockstep
