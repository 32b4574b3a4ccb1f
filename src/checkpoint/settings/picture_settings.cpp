#include "checkpoint/settings/picture_settings.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "checkpoint/files.h"

namespace lockstep {
namespace {

PixelRange read_pixel_range(const Config& processor, PixelRange usual) {
  for (const char* key : {"image_mean", "image_std"}) {
    if (processor.has(key) && processor.json()[key] != nlohmann::json{0.5, 0.5, 0.5})
      processor.refuse(key, "0.5 for each channel");
  }
  const Config size = processor.has("size") ? processor.section("size") : processor;
  const auto pixels = [&](const char* key, const char* edge, int64_t fallback) {
    const double count = processor.positive(key, size.positive(edge, static_cast<double>(fallback)));
    return static_cast<int64_t>(std::clamp<double>(count, kRowPixels, 1e12));
  };
  return {pixels("min_pixels", "shortest_edge", usual.least), pixels("max_pixels", "longest_edge", usual.most)};
}

}  // namespace

std::string read_processor_files(const std::filesystem::path& folder) {
  const auto read = [&](const char* file) {
    return parse_json_object(read_text_if_present(folder / file).value_or("{}"), file);
  };
  const nlohmann::json nested = read("processor_config.json");
  const nlohmann::json image = nested.value("image_processor", read("preprocessor_config.json"));
  const nlohmann::json video = nested.value("video_processor", read("video_preprocessor_config.json"));
  return image.empty() && video.empty() ? "{}"
                                        : nlohmann::json{{"image_processor", image}, {"video_processor", video}}.dump();
}

SizeRules read_size_rules(const Config& processors, int most_rows) {
  SizeRules rules;
  if (processors.has("image_processor"))
    rules.image = read_pixel_range(processors.section("image_processor"), rules.image);
  if (processors.has("video_processor")) {
    const Config video = processors.section("video_processor");
    rules.video = read_pixel_range(video, rules.video);
    rules.frames_per_second = video.positive("fps", rules.frames_per_second);
    rules.least_frames = video.count("min_frames", rules.least_frames);
    rules.most_frames = video.count("max_frames", rules.most_frames);
  }
  rules.image.most = std::min(rules.image.most, int64_t{most_rows} * kRowPixels);
  for (PixelRange* range : {&rules.image, &rules.video}) range->least = std::min(range->least, rules.image.most);
  return rules;
}

}  // namespace lockstep
