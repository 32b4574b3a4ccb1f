// Images and videos in a conversation. A mark holds each one's place in a message's text while the history is mended.
// The template gets them as parts, and writes a pad for each, which then becomes as many pads as there are rows.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "media/picture.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

// Opens and closes a mark. No UTF-8 text holds it.
inline constexpr char kSightMark = '\xFD';

struct SightMark {
  size_t index = 0;  // in Conversation::sights
  bool is_video = false;

  [[nodiscard]] std::string text() const;
};

// Calls these with each stretch of text, empty or not, and each mark, in order.
void split_at_marks(std::string_view content, const std::function<void(std::string_view)>& on_text,
                    const std::function<void(SightMark)>& on_mark);

// Tokenizes what a template wrote for messages with `marks`, and adds the pictures' places to `placed`. Throws an Error
// unless it wrote one pad for each mark.
std::vector<Token> encode_with_sights(const Tokenizer& tokenizer, std::string guarded_text,
                                      std::span<const SightMark> marks, std::span<const SightPtr> sights,
                                      std::vector<PlacedPicture>& placed);

}  // namespace lockstep
