#include "media/codecs.h"

// clang-format off
#include <cstdio>  // jpeglib.h needs it first
#include <jpeglib.h>
#include <jerror.h>
// clang-format on
#include <gif_lib.h>
#include <png.h>
#include <webp/demux.h>

#include <algorithm>
#include <array>
#include <cstring>

#include "base/error.h"

namespace lockstep {
namespace {

constexpr int kMostJpegScans = 500;  // each goes over the whole image, however few its bytes
constexpr const char* kCutOff = "it is cut off";

template <typename T, typename Release>
auto owning(T* pointer, Release release) {
  return std::unique_ptr<T, Release>(pointer, release);
}

const uint8_t* bytes_of(std::string_view file) { return reinterpret_cast<const uint8_t*>(file.data()); }

void lay_over_white(const uint8_t* rgba, Image& image) {
  for (size_t at = 0; at < image.rgb.size(); at += 3, rgba += 4) {
    for (int channel = 0; channel < 3; ++channel)
      image.rgb[at + channel] = static_cast<uint8_t>((rgba[channel] * rgba[3] + 255 * (255 - rgba[3]) + 127) / 255);
  }
}

size_t take_bytes(std::string_view& rest, void* to, size_t count) {
  count = rest.copy(static_cast<char*>(to), count);
  rest.remove_prefix(count);
  return count;
}

[[noreturn]] void stop_jpeg(j_common_ptr jpeg) {
  std::array<char, JMSG_LENGTH_MAX> message{};
  jpeg->err->format_message(jpeg, message.data());
  throw Error(message.data());
}

// The library would go on, and make up what it cannot read. A plain file may lack its last marker.
void judge_jpeg_warning(j_common_ptr jpeg, int /*level*/) {
  const int code = jpeg->err->msg_code;
  if (code == JWRN_JPEG_EOF && reinterpret_cast<j_decompress_ptr>(jpeg)->progressive_mode != 0) throw Error(kCutOff);
  if (code == JWRN_HIT_MARKER || code == JWRN_HUFF_BAD_CODE || code == JWRN_MUST_RESYNC) stop_jpeg(jpeg);
}

void limit_jpeg_scans(j_common_ptr jpeg) {
  if (reinterpret_cast<j_decompress_ptr>(jpeg)->input_scan_number > kMostJpegScans)
    fail("it has more than {} scans", kMostJpegScans);
}

void expect_gif(int status, const GifFileType& gif) {
  if (status != GIF_OK) throw Error(gif.Error == D_GIF_ERR_READ_FAILED ? kCutOff : GifErrorString(gif.Error));
}

// Reads up to the first frame's pixels, and returns its transparent colour.
int reach_gif_frame(GifFileType& gif) {
  GraphicsControlBlock control{.TransparentColor = NO_TRANSPARENT_COLOR};
  for (GifRecordType record{}; expect_gif(DGifGetRecordType(&gif, &record), gif), record != IMAGE_DESC_RECORD_TYPE;) {
    if (record != EXTENSION_RECORD_TYPE) fail("it has no frame");
    int code = 0;
    GifByteType* block = nullptr;
    expect_gif(DGifGetExtension(&gif, &code, &block), gif);
    if (code == GRAPHICS_EXT_FUNC_CODE && block != nullptr) DGifExtensionToGCB(block[0], block + 1, &control);
    while (block != nullptr) expect_gif(DGifGetExtensionNext(&gif, &block), gif);
  }
  expect_gif(DGifGetImageDesc(&gif), gif);
  return control.TransparentColor;
}

}  // namespace

StoredImage read_jpeg(std::string_view file, const SizeCheck& goes_on) {
  jpeg_error_mgr errors{};
  jpeg_progress_mgr progress{.progress_monitor = limit_jpeg_scans};
  jpeg_decompress_struct jpeg{.err = jpeg_std_error(&errors)};
  errors.error_exit = stop_jpeg;
  errors.emit_message = judge_jpeg_warning;
  jpeg_create_decompress(&jpeg);
  const auto owner = owning(&jpeg, jpeg_destroy_decompress);
  jpeg.progress = &progress;
  jpeg_mem_src(&jpeg, bytes_of(file), file.size());
  jpeg_save_markers(&jpeg, JPEG_APP0 + 1, 0xFFFF);
  jpeg_read_header(&jpeg, TRUE);
  const ImageSize size{static_cast<int>(jpeg.image_height), static_cast<int>(jpeg.image_width)};
  if (!goes_on(size)) return {};

  StoredImage stored{Image(size)};
  for (jpeg_saved_marker_ptr marker = jpeg.marker_list; marker != nullptr; marker = marker->next) {
    const std::string_view data(reinterpret_cast<const char*>(marker->data), marker->data_length);
    if (data.starts_with("Exif") && stored.exif.empty()) stored.exif = data;
  }
  const bool has_inks = jpeg.num_components == 4;
  jpeg.out_color_space = has_inks ? JCS_CMYK : JCS_RGB;
  jpeg_start_decompress(&jpeg);
  std::vector<uint8_t> inks(size_t{4} * size.width);
  for (int y = 0; y < size.height; ++y) {
    uint8_t* line = stored.image.line(y);
    uint8_t* read = has_inks ? inks.data() : line;
    jpeg_read_scanlines(&jpeg, &read, 1);
    for (size_t at = 0; has_inks && at < inks.size(); ++at) {
      if (at % 4 < 3) *line++ = static_cast<uint8_t>((inks[at] * inks[at | 3] + 127) / 255);
    }
  }
  return stored;
}

StoredImage read_png(std::string_view file, const SizeCheck& goes_on) {
  png_structp png = png_create_read_struct(
      PNG_LIBPNG_VER_STRING, nullptr, [](png_structp, const char* message) { throw Error(message); },
      [](png_structp, const char*) {});
  png_infop info = png_create_info_struct(png);
  const auto owner = owning(png, [&](png_structp) { png_destroy_read_struct(&png, &info, nullptr); });
  png_set_read_fn(png, &file, [](png_structp own, png_bytep to, size_t count) {
    if (take_bytes(*static_cast<std::string_view*>(png_get_io_ptr(own)), to, count) < count) throw Error(kCutOff);
  });
  // Text and profiles are not needed, and may unpack to any size.
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, nullptr, -1);
  png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, bytes_of("eXIf"), 1);
  png_read_info(png, info);
  const ImageSize size{static_cast<int>(png_get_image_height(png, info)),
                       static_cast<int>(png_get_image_width(png, info))};
  if (!goes_on(size)) return {};

  png_set_expand(png);
  png_set_strip_16(png);
  png_set_gray_to_rgb(png);
  const int passes = png_set_interlace_handling(png);
  png_read_update_info(png, info);
  StoredImage stored{Image(size)};
  std::vector<uint8_t> rgba(png_get_channels(png, info) == 4 ? 4 * size.pixels() : 0);
  for (int line = 0; line < passes * size.height; ++line) {
    const int y = line % size.height;
    png_read_row(png, rgba.empty() ? stored.image.line(y) : &rgba[size_t{4} * y * size.width], nullptr);
  }
  if (!rgba.empty()) lay_over_white(rgba.data(), stored.image);
  png_read_end(png, info);
  png_uint_32 exif_bytes = 0;
  png_bytep exif = nullptr;
  if (png_get_eXIf_1(png, info, &exif_bytes, &exif) != 0) stored.exif.assign(exif, exif + exif_bytes);
  return stored;
}

StoredImage read_webp(std::string_view file, const SizeCheck& goes_on) {
  ImageSize size;
  if (WebPGetInfo(bytes_of(file), file.size(), &size.width, &size.height) == 0) fail("its header cannot be read");
  if (!goes_on(size)) return {};
  const WebPData data{bytes_of(file), file.size()};
  const auto decoder = owning(WebPAnimDecoderNew(&data, nullptr), WebPAnimDecoderDelete);
  WebPAnimInfo canvas{};
  uint8_t* rgba = nullptr;
  int milliseconds = 0;
  if (WebPAnimDecoderGetInfo(decoder.get(), &canvas) == 0 || std::cmp_not_equal(canvas.canvas_width, size.width) ||
      std::cmp_not_equal(canvas.canvas_height, size.height) ||
      WebPAnimDecoderGetNext(decoder.get(), &rgba, &milliseconds) == 0) {
    fail("it is cut off, or its pixels cannot be read");
  }
  StoredImage stored{Image(size)};
  lay_over_white(rgba, stored.image);
  WebPChunkIterator exif{};
  if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder.get()), "EXIF", 1, &exif) != 0)
    stored.exif.assign(exif.chunk.bytes, exif.chunk.bytes + exif.chunk.size);
  WebPDemuxReleaseChunkIterator(&exif);
  return stored;
}

StoredImage read_gif(std::string_view file, const SizeCheck& goes_on) {
  const auto read = [](GifFileType* own, GifByteType* to, int count) {
    return static_cast<int>(take_bytes(*static_cast<std::string_view*>(own->UserData), to, count));
  };
  const auto gif = owning(DGifOpen(&file, read, nullptr), [](GifFileType* own) { DGifCloseFile(own, nullptr); });
  if (!gif) fail("its header cannot be read");
  const int transparent = reach_gif_frame(*gif);
  const GifImageDesc& frame = gif->Image;
  const ImageSize size{std::max(gif->SHeight, frame.Top + frame.Height),
                       std::max(gif->SWidth, frame.Left + frame.Width)};
  if (!goes_on(size)) return {};

  std::vector<uint8_t> indices(size.pixels(), std::max(transparent, 0));
  using Passes = std::vector<std::pair<int, int>>;  // the first line, and the step
  for (const auto& [first, step] : frame.Interlace ? Passes{{0, 8}, {4, 8}, {2, 4}, {1, 2}} : Passes{{0, 1}}) {
    for (int y = first; y < frame.Height && frame.Width > 0; y += step) {
      uint8_t* line = &indices[static_cast<size_t>(frame.Top + y) * size.width + frame.Left];
      expect_gif(DGifGetLine(gif.get(), line, frame.Width), *gif);
    }
  }
  const ColorMapObject* map = frame.ColorMap != nullptr ? frame.ColorMap : gif->SColorMap;
  if (map == nullptr) fail("it has no colours");
  std::array<GifColorType, 256> colours{};
  std::copy_n(map->Colors, std::min(map->ColorCount, 256), colours.begin());
  if (transparent >= 0) colours.at(transparent) = {255, 255, 255};
  StoredImage stored{Image(size)};
  for (size_t at = 0; at < indices.size(); ++at) std::memcpy(&stored.image.rgb[3 * at], &colours.at(indices[at]), 3);
  return stored;
}

}  // namespace lockstep
