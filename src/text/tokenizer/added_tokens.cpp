#include "text/tokenizer/added_tokens.h"

#include <algorithm>

#include "text/utf8.h"

namespace lockstep {
namespace {

// Python calls these four spaces; Unicode, and so the reference, does not.
constexpr std::string_view kSeparatorControls = "\x1C\x1D\x1E\x1F";

std::string_view without_leading_space(std::string_view text) {
  const size_t spaces = text.size() - trim_start(text).size();
  return text.substr(std::min(spaces, text.substr(0, spaces).find_first_of(kSeparatorControls)));
}

std::string_view without_trailing_space(std::string_view text) {
  return text.substr(0, std::max(trim_end(text).size(), text.find_last_of(kSeparatorControls) + 1));
}

}  // namespace

void AddedTokenMatcher::add(const AddedToken& token) {
  if (token.text.empty()) return;
  starts_token_[static_cast<unsigned char>(token.text[0])] = true;
  size_t node = 0;
  for (const char byte : token.text) {
    node = nodes_[node].children.emplace(byte, nodes_.size()).first->second;
    if (node == nodes_.size()) nodes_.emplace_back();
  }
  nodes_[node].token = &token;
}

const AddedToken* AddedTokenMatcher::match(std::string_view text) const {
  if (!starts_token_[static_cast<unsigned char>(text[0])]) return nullptr;
  if (text.substr(first_character(text).size_bytes).starts_with(kGuardMark)) return nullptr;
  const AddedToken* longest = nullptr;
  const Node* node = nodes_.data();
  for (const char byte : text) {
    const auto child = node->children.find(byte);
    if (child == node->children.end()) break;
    node = &nodes_[child->second];
    if (node->token != nullptr) longest = node->token;
  }
  return longest;
}

void AddedTokenMatcher::split(std::string_view text, std::vector<Token>& tokens,
                              const std::function<void(std::string_view)>& encode_text) const {
  for (size_t at = 0; at < text.size();) {
    const AddedToken* token = match(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    const std::string_view before =
        token->takes_space_before ? without_trailing_space(text.substr(0, at)) : text.substr(0, at);
    if (!before.empty()) encode_text(before);
    tokens.push_back(token->id);
    text.remove_prefix(at + token->text.size());
    if (token->takes_space_after) text = without_leading_space(text);
    at = 0;
  }
  if (!text.empty()) encode_text(text);
}

}  // namespace lockstep
