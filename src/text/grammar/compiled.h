// What the compiler and the matcher share.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "text/grammar/compile/reply_rules.h"
#include "text/grammar/masks/text_masks.h"

namespace lockstep {
namespace grammar {

// One for each compiler.
struct TokenTables {
  TokenTables(const Tokenizer& tokenizer, int size, std::vector<Token> end_tokens)
      : vocabulary(tokenizer, size, std::move(end_tokens)) {}

  const Vocabulary vocabulary;
  TextMasks texts{vocabulary};
};

}  // namespace grammar

struct Grammar {
  grammar::ReplyRules rules;
  std::shared_ptr<grammar::TokenTables> tables;
  bool is_heavy = false;  // a mask may take long even where no text is new
  std::shared_ptr<const grammar::Mask> first_mask;

  [[nodiscard]] size_t size_bytes() const { return rules.size_bytes() + first_mask->size() * sizeof(uint32_t); }
};

}  // namespace lockstep
