#include "text/grammar/masks/vocabulary.h"

#include <algorithm>
#include <limits>
#include <string_view>
#include <utility>

#include "text/tags.h"

namespace lockstep::grammar {

TokenTrie::TokenTrie(const Tokenizer& tokenizer, std::span<const Token> tokens) {
  std::vector<std::pair<std::string_view, Token>> sorted;
  sorted.reserve(tokens.size());
  for (const Token token : tokens) sorted.emplace_back(tokenizer.bytes(token), token);
  std::ranges::sort(sorted);
  std::vector<int> path;
  const auto close_to = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back()) nodes[path.back()].end = static_cast<int>(nodes.size());
  };
  std::string_view before;
  for (const auto& [text, token] : sorted) {
    // A second token with the same bytes gets a node of its own.
    close_to(std::min<size_t>(std::ranges::mismatch(text, before).in1 - text.begin(), text.size() - 1));
    for (const char byte : text.substr(path.size())) {
      path.push_back(static_cast<int>(nodes.size()));
      nodes.push_back({-1, 0, static_cast<uint16_t>(path.size()), static_cast<uint8_t>(byte)});
    }
    nodes.back().token = token;
    longest = std::max(longest, static_cast<int>(text.size()));
    before = text;
  }
  close_to(0);
}

Vocabulary::Vocabulary(const Tokenizer& source, int token_count, std::vector<Token> ends)
    : tokenizer(source), size(token_count), end_tokens(std::move(ends)), with_text(ceil_div(token_count, 32)) {
  std::erase_if(end_tokens, [&](Token token) { return token >= size; });
  std::vector<Token> all;
  std::vector<Token> with_tags;
  for (Token token = 0; token < std::min(size, tokenizer.size()); ++token) {
    const std::string_view text = tokenizer.bytes(token);
    if (text.empty() || text.size() > std::numeric_limits<uint16_t>::max()) continue;
    if (std::ranges::find(end_tokens, token) != end_tokens.end()) continue;
    if (tokenizer.is_special(token)) {
      if (text != kToolCallOpen && text != kToolCallClose) continue;
      special_tags.push_back(token);
    }
    allow(with_text, token);
    all.push_back(token);
    if (text.find(kToolCallOpen) != std::string_view::npos || text.find(kFunctionOpen) != std::string_view::npos) {
      with_tags.push_back(token);
    }
  }
  trie = TokenTrie(tokenizer, all);
  holding_tags = TokenTrie(tokenizer, with_tags);
}

}  // namespace lockstep::grammar
