#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/numbers.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep::grammar {

// Bit t % 32 of word t / 32 stands for token t.
using Mask = std::vector<uint32_t>;

inline void allow(std::span<uint32_t> mask, Token token) { mask[token >> 5] |= 1U << (token & 31); }
inline void forbid(std::span<uint32_t> mask, Token token) { mask[token >> 5] &= ~(1U << (token & 31)); }
inline bool allows(std::span<const uint32_t> mask, Token token) { return (mask[token >> 5] >> (token & 31) & 1U) != 0; }

// Tokens by their bytes, with each node before those below it.
struct TokenTrie {
  struct Node {
    Token token;  // that ends here, or -1
    int end;      // of the nodes below it
    uint16_t depth;
    uint8_t byte;
  };

  TokenTrie() = default;
  TokenTrie(const Tokenizer& tokenizer, std::span<const Token> tokens);

  std::vector<Node> nodes;
  int longest = 0;
};

// The tokens that a grammar may choose from. The tokenizer must outlive it.
struct Vocabulary {
  Vocabulary(const Tokenizer& source, int token_count, std::vector<Token> ends);

  const Tokenizer& tokenizer;
  int size;
  std::vector<Token> end_tokens;
  Mask with_text;
  TokenTrie trie;
  TokenTrie holding_tags;           // those that have within them a tag which opens a call
  std::vector<Token> special_tags;  // <tool_call> and </tool_call>, where they have text only among calls
};

}  // namespace lockstep::grammar
