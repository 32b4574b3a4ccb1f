#include "server/api/token_sorter.h"

#include <algorithm>
#include <utility>

namespace lockstep {

SortedTokens TokenSorter::take(const Choice& choice, bool closed) {
  SortedTokens sorted = take_parts(choice, closed);
  while (next_token_ < choice.tokens.size() && (closed || choice.tokens[next_token_].in_reasoning)) {
    pass_one(choice, sorted);
  }
  return sorted;
}

SortedTokens TokenSorter::take_parts(const Choice& choice, bool closed) {
  SortedTokens sorted;
  for (; next_part_ < choice.parts.size(); ++next_part_) {
    const Part& part = choice.parts[next_part_];
    const bool is_whole = closed || next_part_ + 1 < choice.parts.size();
    if (part.kind == Part::Kind::kContent && !part.text.empty()) spell(choice, part, is_whole, sorted);
    if (!is_whole) break;
    progress_ = {};
  }
  return sorted;
}

std::string_view TokenSorter::shown_bytes(const Scored& token) const {
  return skips_special_ && tokenizer_->is_special(token.token) ? std::string_view() : tokenizer_->bytes(token.token);
}

void TokenSorter::pass_one(const Choice& choice, SortedTokens& sorted) {
  const Scored& token = choice.tokens[next_token_++];
  (token.in_reasoning ? sorted.reasoning : sorted.other).push_back({&token, tokenizer_->bytes(token.token)});
}

// The tokens that gave a part's first text may open with spaces or markup that it leaves out.
void TokenSorter::find_start(const Choice& choice, const Part& part, SortedTokens& sorted) {
  while (next_token_ < choice.tokens.size() &&
         (next_token_ < part.first_token || choice.tokens[next_token_].in_reasoning)) {
    pass_one(choice, sorted);
  }
  std::string written;
  for (size_t i = next_token_; i < part.end_token; ++i) written += shown_bytes(choice.tokens[i]);
  const std::string_view first = std::string_view(part.text).substr(0, first_character(part.text).size_bytes);
  // U+FFFD may stand for other bytes.
  size_t lead = first == "\uFFFD" ? written.size() - trim_start(written).size() : written.find(first);
  if (lead == std::string::npos) return;
  while (lead > 0 && lead >= shown_bytes(choice.tokens[next_token_]).size()) {
    lead -= shown_bytes(choice.tokens[next_token_]).size();
    pass_one(choice, sorted);
  }
  progress_.lead_bytes = lead;
}

void TokenSorter::spell(const Choice& choice, const Part& part, bool closed, SortedTokens& sorted) {
  if (!std::exchange(progress_.begun, true)) find_start(choice, part, sorted);
  while (next_token_ < part.end_token && progress_.spelled_bytes < part.text.size()) {
    const Scored& token = choice.tokens[next_token_];
    std::string_view bytes = shown_bytes(token).substr(progress_.lead_bytes);
    if (bytes.empty()) {
      pass_one(choice, sorted);
      continue;
    }
    Utf8Stream characters = progress_.characters;
    const size_t spelled = progress_.spelled_bytes + characters.push(bytes).size();
    if (spelled > part.text.size()) {
      if (!closed) return;
      bytes.remove_suffix(std::min(spelled - part.text.size(), bytes.size() - 1));
    }
    progress_ = {.begun = true, .spelled_bytes = spelled, .characters = std::move(characters)};
    sorted.content.push_back({&token, bytes, next_part_});
    ++next_token_;
  }
}

}  // namespace lockstep
