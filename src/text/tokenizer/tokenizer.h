#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "base/numbers.h"
#include "text/utf8.h"

namespace lockstep {

// How far a piece of a prompt is trusted to name added tokens.
enum class Trust {
  kText,    // none that is special or shaped like a tag: what users and tools write
  kMarkup,  // all but the special ones: what the model or the operator writes, which may hold <think> or <tool_call>
};

// Byte-level BPE, with the ids that the `tokenizers` library gives. Every function may be called from any thread.
class Tokenizer {
 public:
  // Takes the contents of tokenizer.json and of tokenizer_config.json, which may be empty. Where transformers'
  // `tokenizer_class` brings its own steps, they replace the file's. Throws an Error that names any part of the
  // pipeline that is not served.
  Tokenizer(std::string_view tokenizer_json, std::string_view config_json);
  Tokenizer(Tokenizer&&) noexcept;
  Tokenizer& operator=(Tokenizer&&) noexcept;
  ~Tokenizer();

  // Added tokens in `text` are parsed, as a raw completion wants. `add_special_tokens` adds what the post-processor
  // puts around a text, such as Llama's first token. Bytes that are not UTF-8 are read as U+FFFD.
  [[nodiscard]] std::vector<Token> encode(std::string_view text, bool add_special_tokens = false) const;

  // Marks the added tokens in `text` that `trust` forbids, so that encode_guarded reads them as plain text wherever a
  // template copies them. The mark is a byte that no UTF-8 text holds.
  [[nodiscard]] std::string guard(std::string_view text, Trust trust) const;
  [[nodiscard]] std::vector<Token> encode_guarded(std::string_view text) const;

  // Valid UTF-8: U+FFFD stands for bytes that are not.
  [[nodiscard]] std::string decode(std::span<const Token> tokens, bool skip_special = false) const;
  // The token's raw bytes; none for an id that has no text, such as one past size().
  [[nodiscard]] std::string_view bytes(Token token) const;

  [[nodiscard]] int size() const;  // one past the highest id that has text
  [[nodiscard]] bool is_special(Token token) const;
  [[nodiscard]] const std::vector<Token>& added_tokens() const;  // rising
  // The one token whose bytes are `text`.
  [[nodiscard]] std::optional<Token> find(std::string_view text) const;

  // From tokenizer_config.json: the text of `eos_token`, `bos_token`, `pad_token` and the like, by name.
  [[nodiscard]] const std::vector<std::pair<std::string, std::string>>& named_tokens() const;
  [[nodiscard]] std::optional<Token> named_token(std::string_view name) const;
  [[nodiscard]] std::optional<Token> eos_token() const { return named_token("eos_token"); }

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// Undoes Tokenizer::guard.
std::string without_guards(std::string_view text);

// Turns a stream of tokens into pieces of valid UTF-8 that join to Tokenizer::decode of them all.
class Detokenizer {
 public:
  explicit Detokenizer(const Tokenizer& tokenizer, bool skip_special = false)
      : tokenizer_(&tokenizer), skip_special_(skip_special) {}

  std::string push(Token token) {
    return skip_special_ && tokenizer_->is_special(token) ? std::string() : stream_.push(tokenizer_->bytes(token));
  }
  std::string finish() { return stream_.finish(); }

 private:
  const Tokenizer* tokenizer_;
  bool skip_special_;
  Utf8Stream stream_;
};

}  // namespace lockstep
