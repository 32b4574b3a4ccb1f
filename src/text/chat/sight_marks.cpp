#include "text/chat/sight_marks.h"

#include "base/error.h"

namespace lockstep {
namespace {

constexpr std::string_view kFramedVideoPad = "<|vision_start|><|video_pad|><|vision_end|>";

[[noreturn]] void refuse_blind_template() { fail("the chat template does not show each image and video once"); }

// A time is text, and may join the text before it in one token.
std::string with_times(std::string text, std::span<const SightMark> marks, std::span<const SightPtr> sights) {
  size_t at = 0;
  for (const SightMark mark : marks) {
    if (!mark.is_video) continue;
    std::string timed;
    for (const double seconds : sights[mark.index]->seconds)
      timed += fmt::format("<{:.1f} seconds>{}", seconds, kFramedVideoPad);
    at = text.find(kFramedVideoPad, at);
    if (at == std::string::npos) refuse_blind_template();
    text.replace(at, kFramedVideoPad.size(), timed);
    at += timed.size();
  }
  return text;
}

}  // namespace

std::string SightMark::text() const { return fmt::format("{0}{1}{2}{0}", kSightMark, is_video ? 'v' : 'i', index); }

void split_at_marks(std::string_view content, const std::function<void(std::string_view)>& on_text,
                    const std::function<void(SightMark)>& on_mark) {
  for (size_t open = 0; (open = content.find(kSightMark)) != std::string_view::npos;) {
    const size_t close = content.find(kSightMark, open + 1);
    on_text(content.substr(0, open));
    on_mark({std::stoul(std::string(content.substr(open + 2, close - open - 2))), content[open + 1] == 'v'});
    content.remove_prefix(close + 1);
  }
  on_text(content);
}

std::vector<Token> encode_with_sights(const Tokenizer& tokenizer, std::string guarded_text,
                                      std::span<const SightMark> marks, std::span<const SightPtr> sights,
                                      std::vector<PlacedPicture>& placed) {
  for (const SightMark mark : marks) {
    for (const PicturePtr& picture : sights[mark.index]->pictures) placed.push_back({.picture = picture});
  }
  const std::optional<Token> image_pad = tokenizer.find("<|image_pad|>");
  const std::optional<Token> video_pad = tokenizer.find("<|video_pad|>");
  std::vector<Token> tokens;
  auto next = placed.begin();
  for (const Token token : tokenizer.encode_guarded(with_times(std::move(guarded_text), marks, sights))) {
    const bool is_pad = token == image_pad || token == video_pad;
    if (is_pad && next == placed.end()) refuse_blind_template();
    if (is_pad) next->first = static_cast<int>(tokens.size());
    tokens.insert(tokens.end(), is_pad ? next++->picture->rows() : 1, token);
  }
  if (next != placed.end()) refuse_blind_template();
  return tokens;
}

}  // namespace lockstep
