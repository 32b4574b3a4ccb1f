#include "server/sights/sight_reader.h"

#include <numeric>
#include <thread>

#include "base/error.h"
#include "base/fingerprint.h"
#include "media/base64.h"
#include "media/image_file.h"
#include "media/resize.h"
#include "media/video.h"
#include "server/limits/prompt_limits.h"
#include "server/sights/web_files.h"

namespace lockstep {
namespace {

constexpr size_t kMostSights = 1024;
constexpr size_t kVideoDecodingBytes = size_t{512} << 20;
constexpr double kListedFramesPerSecond = 2;

bool is_web_address(std::string_view url) { return url.starts_with("http://") || url.starts_with("https://"); }

// Of a data URL, or of base64 alone. The base64 of no image holds a dot or a colon, as paths and other URLs do.
std::string_view payload_of(std::string_view url) {
  constexpr std::string_view kBase64 = ";base64,";
  if (url.starts_with("data:")) {
    const size_t start = url.substr(0, 200).find(kBase64);
    if (start == std::string_view::npos) fail("it is a data URL that is not in base64");
    return url.substr(start + kBase64.size());
  }
  if (url.substr(0, 4096).find_first_of(".:") != std::string_view::npos)
    fail("it is not a data URL, and the server reads no files");
  return url;
}

class SightReader {
 public:
  SightReader(const Call& call, SightUse use, const std::string& field)
      : call_(call), store_(*call.service.sights), use_(use), field_(field) {}

  SightPtr read(const SightPart& part) {
    // A history comes again with each turn, so a file is first looked up as it is spelled.
    const bool may_be_fetched = part.source.spelling().substr(0, 8).find("http") != std::string_view::npos;
    const bool is_fetched = may_be_fetched && part.source.is_text() && is_web_address(part.source.text());
    const std::string fetched = is_fetched ? file_of(part.source.text()) : "";
    const Field rate = part.part.is_object() ? part.part["fps"] : part.part;
    const double frames_per_second = rate.is_number() ? rate.number(0.01, 1000) : kListedFramesPerSecond;
    const std::string key = fmt::format("{} {} {} {} {}", call_.caller, part.is_video, is_fetched, frames_per_second,
                                        sha256_hex(is_fetched ? fetched : part.source.spelling()));
    SightPtr sight = store_.recent.find(key);
    if (!sight) {
      has_fetched_ = false;
      sight = std::make_shared<Sight>(is_fetched ? decode(fetched, part.is_video) : decode(part, frames_per_second));
      if (sight->size_bytes() > 0) ++store_.decoded;
      if (sight->size_bytes() > 0 && (is_fetched || !has_fetched_)) store_.recent.keep(key, sight);
    }
    if (sight->is_shrunk && part.part.is_object() &&
        part.part["transformations"]["oversized_image"].any_text() == "error")
      fail("it is larger than the {} pixels that the model is given", store_.rules.image.most);
    check_rows(sight->rows(), part.is_video);
    rows_ += sight->rows();
    return sight;
  }

 private:
  void check_rows(int64_t more, bool takes_memory) const {
    if (use_ == SightUse::kReading || takes_memory) check_picture_rows(call_.service, rows_ + more, field_);
  }

  std::string file_of(const std::string& url) {
    if (!is_web_address(url)) return decode_base64(payload_of(url));
    has_fetched_ = true;
    return fetch_from_hosts(url, call_.service.options.media_hosts, call_.check_client);
  }

  // Large files take turns.
  void await_memory(MemoryBudget::Share& share, size_t bytes) const {
    for (call_.check_client(); !share.try_resize(std::min(bytes, store_.decoding_memory.largest_share()));) {
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      call_.check_client();
    }
  }

  Sight decode(const SightPart& part, double frames_per_second) {
    std::vector<std::string> frames;
    if (part.is_video && part.source.is_list()) {
      for (const Field& frame : part.source.items()) frames.push_back(frame.text());
      return decode_frames(frames, frames_per_second);
    }
    const std::string url = part.source.text();
    if (!part.is_video || !url.starts_with("data:video/jpeg")) return decode(file_of(url), part.is_video);
    for (std::string_view rest = payload_of(url); !rest.empty() && std::ssize(frames) <= store_.rules.most_frames;) {
      frames.emplace_back(rest.substr(0, rest.find(',')));
      rest.remove_prefix(std::min(frames.back().size() + 1, rest.size()));
    }
    return decode_frames(frames, frames_per_second);
  }

  [[nodiscard]] Sight decode(std::string_view file, bool is_video) const {
    MemoryBudget::Share share(store_.decoding_memory);
    if (is_video) {
      await_memory(share, kVideoDecodingBytes);
      return decode_video(
          file, store_.rules, [&](int64_t rows) { check_rows(rows, true); }, call_.check_client);
    }
    const ImageSize stored = measure_image(file);
    Sight sight{.pictures = {std::make_shared<Picture>(Picture{fit_image(stored, store_.rules)})},
                .is_shrunk = stored.pixels() > store_.rules.image.most};
    if (use_ == SightUse::kCounting) return sight;
    check_rows(sight.rows(), true);
    await_memory(share, kDecodingBytesPerPixel * stored.pixels());
    std::vector<Image> frames(1);
    frames[0] = decode_image(file);
    const ImageSize size = fit_image(frames[0].size, store_.rules);
    frames[0] = resized(std::move(frames[0]), size);
    sight.pictures = {make_picture(std::move(frames))};
    return sight;
  }

  Sight decode_frames(const std::vector<std::string>& frames, double frames_per_second) {
    if (frames.size() < 2 || std::ssize(frames) > store_.rules.most_frames)
      fail("a list of frames has 2 to {} of them", store_.rules.most_frames);
    std::vector<int> all(frames.size());
    std::iota(all.begin(), all.end(), 0);
    FramePairs pairs(all, frames_per_second, store_.rules, [&](int64_t rows) { check_rows(rows, true); });
    for (const std::string& frame : frames) {
      try {
        const std::string file = file_of(frame);
        MemoryBudget::Share share(store_.decoding_memory);
        await_memory(share, kDecodingBytesPerPixel * measure_image(file).pixels());
        pairs.add(decode_image(file));
      } catch (const ApiError&) {
        throw;
      } catch (const Error& error) {
        fail("at frame {}, {}", pairs.added(), error.what());
      }
    }
    return pairs.finish();
  }

  const Call& call_;
  SightStore& store_;
  SightUse use_;
  const std::string& field_;
  int64_t rows_ = 0;
  bool has_fetched_ = false;  // for the part under way, whose spelling then does not say what it holds
};

}  // namespace

std::optional<SightPart> find_sight(const Field& part, bool is_video) {
  Field source = part;
  for (const char* key : {"image_url", "video_url", "input_video", "image", "video", "source", "url", "data"}) {
    if (source.is_object() && source[key]) source = source[key];
  }
  if (!source.is_text() && !(is_video && source.is_list())) return std::nullopt;
  return SightPart{part, source, is_video};
}

std::vector<SightPtr> read_sights(const Call& call, const std::vector<SightPart>& parts, SightUse use,
                                  const std::string& field) {
  if (parts.empty()) return {};
  if (parts.size() > kMostSights)
    parts[kMostSights].part.refuse(
        fmt::format("is past the {} images and videos that a request may hold", kMostSights));
  SightReader reader(call, use, field);
  std::vector<SightPtr> sights;
  for (const SightPart& part : parts) {
    try {
      sights.push_back(reader.read(part));
    } catch (const ApiError&) {
      throw;
    } catch (const Error& error) {
      part.part.refuse(fmt::format("cannot be read as {}: {}", part.is_video ? "a video" : "an image", error.what()));
    }
  }
  return sights;
}

}  // namespace lockstep
