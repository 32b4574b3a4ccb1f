#pragma once

#include <array>
#include <cstdint>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/numbers.h"

namespace lockstep {

// The `model` of tokenizer.json, with its tokens turned back into raw bytes.
class Bpe {
 public:
  explicit Bpe(const nlohmann::json& model);
  Bpe(const Bpe&) = delete;
  Bpe& operator=(const Bpe&) = delete;

  // Appends the tokens of one word, in O(n log n) of its length.
  void encode(std::string_view word, std::vector<Token>& tokens) const;

  [[nodiscard]] const std::vector<std::string>& token_bytes() const { return token_bytes_; }
  [[nodiscard]] std::optional<Token> find(std::string_view bytes) const;

 private:
  struct Merge {
    int rank;
    Token result;
  };

  void read_vocabulary(const nlohmann::json& vocabulary);
  void read_merges(const nlohmann::json& merges);

  std::vector<std::string> token_bytes_;
  std::unordered_map<std::string_view, Token> ids_;  // the keys point into token_bytes_
  std::array<std::optional<Token>, 256> byte_tokens_;
  std::unordered_map<uint64_t, Merge> merges_;
  bool whole_words_first_;
};

// Refuses an id that is not an integer, or so large that a table by id could not be made.
Token read_token_id(const nlohmann::json& id, std::string_view text);

}  // namespace lockstep
