// What the tower takes: a still image or two frames of a video, at its final size.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

inline constexpr int kRowSide = 32;  // of the pixels that become one row of the prompt
inline constexpr int kRowPixels = kRowSide * kRowSide;

struct ImageSize {
  int height = 0;
  int width = 0;

  [[nodiscard]] int64_t pixels() const { return int64_t{height} * width; }
  bool operator==(const ImageSize&) const = default;
};

struct Image {
  Image() = default;
  explicit Image(ImageSize its_size) : size(its_size), rgb(3 * size.pixels()) {}

  [[nodiscard]] uint8_t* line(int y) { return rgb.data() + int64_t{3} * y * size.width; }
  [[nodiscard]] const uint8_t* line(int y) const { return rgb.data() + int64_t{3} * y * size.width; }

  ImageSize size;
  std::vector<uint8_t> rgb;
};

struct Picture {
  ImageSize size;             // multiples of kRowSide
  std::vector<Image> frames;  // one or two; none in a picture that is only counted
  std::string digest;         // of its size and its bytes

  [[nodiscard]] int rows() const { return static_cast<int>(size.pixels() / kRowPixels); }
  [[nodiscard]] size_t size_bytes() const { return 3 * frames.size() * size.pixels(); }
};
using PicturePtr = std::shared_ptr<const Picture>;

PicturePtr make_picture(std::vector<Image> frames);

// An image or a video.
struct Sight {
  std::vector<PicturePtr> pictures;
  std::vector<double> seconds;  // of a video's pictures
  bool is_shrunk = false;

  [[nodiscard]] int64_t rows() const { return std::ssize(pictures) * pictures.front()->rows(); }
  [[nodiscard]] size_t size_bytes() const { return pictures.size() * pictures.front()->size_bytes(); }
};
using SightPtr = std::shared_ptr<const Sight>;

// A picture in a prompt. A list of them rises, and none overlaps the next.
struct PlacedPicture {
  int first = 0;
  PicturePtr picture;

  [[nodiscard]] int end() const { return first + picture->rows(); }
};

// Those that end after `position`.
std::span<const PlacedPicture> pictures_from(std::span<const PlacedPicture> pictures, int position);

}  // namespace lockstep
