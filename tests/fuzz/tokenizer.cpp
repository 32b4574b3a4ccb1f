// Sections: a text, then a tokenizer.json and a tokenizer_config.json. Without those, the toy's tokenizer reads it.
#include "text/tokenizer/tokenizer.h"

#include "fuzz/fuzz.h"
#include "text/tokenizer/pre_tokenizer.h"
#include "text/toy_text.h"

namespace lockstep {
namespace {

void check_decoding(const Tokenizer& tokenizer, std::span<const Token> tokens) {
  for (const bool skip_special : {false, true}) {
    Detokenizer stream(tokenizer, skip_special);
    std::string joined;
    for (const Token token : tokens) {
      const std::string piece = stream.push(token);
      require(valid_utf8(piece) == piece, "each streamed piece is UTF-8", piece);
      joined += piece;
    }
    joined += stream.finish();
    require(joined == tokenizer.decode(tokens, skip_special), "streamed pieces join to the whole", joined);
  }
}

// The toy composes the stretches between added tokens, and otherwise loses nothing.
void check_round_trip(std::span<const Token> tokens, std::string_view text) {
  const std::string decoded = toy_tokenizer().decode(tokens);
  require(normalize_nfc(decoded) == normalize_nfc(valid_utf8(text)), "decoding undoes encoding", decoded);
}

void check_toy(std::string_view text) {
  const Tokenizer& toy = toy_tokenizer();
  const std::vector<Token> tokens = toy.encode(text);
  check_round_trip(tokens, text);
  check_decoding(toy, tokens);

  for (const Trust trust : {Trust::kText, Trust::kMarkup}) {
    const std::vector<Token> guarded = toy.encode_guarded(toy.guard(text, trust));
    check_round_trip(guarded, text);
    for (const Token token : guarded) {
      const bool is_added = std::ranges::binary_search(toy.added_tokens(), token);
      require(trust == Trust::kText ? !is_added : !toy.is_special(token), "guarded text names no control token");
    }
  }

  // Any ids, as a model may draw them or a client send them.
  std::vector<Token> drawn;
  for (size_t at = 0; at + 1 < text.size(); at += 2) {
    drawn.push_back((static_cast<unsigned char>(text[at]) + 256 * static_cast<unsigned char>(text[at + 1])) % 1024);
  }
  check_decoding(toy, drawn);
}

}  // namespace

void fuzz_tokenizer(std::string_view input) {
  const std::array sections = sections_of<3>(input);
  const std::string_view text = sections[0];
  if (sections[1].empty()) return check_toy(text);

  const auto tokenizer = unless_refused([&] { return Tokenizer(sections[1], sections[2]); });
  if (!tokenizer) return;
  // The file's own pattern may give up on a text.
  const auto tokens = unless_refused([&] { return tokenizer->encode(text); });
  if (!tokens) return;
  for (const Token token : *tokens) require(token >= 0 && token < tokenizer->size(), "ids are in the vocabulary");
  check_decoding(*tokenizer, *tokens);
  unless_refused([&] { return tokenizer->encode(text, true); });
  unless_refused([&] { return tokenizer->encode_guarded(tokenizer->guard(text, Trust::kText)); });
}

}  // namespace lockstep
