// tests/text_reference compares ids with the `tokenizers` library. These tests cover what it has no word on.
#include "text/tokenizer/tokenizer.h"

#include <algorithm>

#include "text/toy_text.h"

namespace lockstep {
namespace {

std::string toy_tokenizer_with(std::string_view old_text, std::string_view new_text) {
  std::string file = toy_file("tokenizer.json");
  return file.replace(file.find(old_text), old_text.size(), new_text);
}

std::vector<Token> added_tokens_in(std::vector<Token> tokens) {
  std::erase_if(tokens, [](Token token) { return !std::ranges::binary_search(toy_tokenizer().added_tokens(), token); });
  return tokens;
}

TEST(Tokenizer, KnowsItsAddedAndNamedTokens) {
  const Tokenizer& tokenizer = toy_tokenizer();
  EXPECT_EQ(tokenizer.size(), 1009);
  EXPECT_EQ(tokenizer.eos_token(), 1002);
  EXPECT_EQ(tokenizer.named_token("bos_token"), std::nullopt);
  EXPECT_EQ(tokenizer.find("</think>"), 1008);
  EXPECT_TRUE(tokenizer.is_special(1002));
  EXPECT_FALSE(tokenizer.is_special(1008));
  EXPECT_EQ(tokenizer.decode(std::vector<Token>{-1, 1002, 1008, 1009, 900000}, true), "</think>");
}

TEST(Tokenizer, MergesTheAddedTokensOfItsConfig) {
  const Tokenizer tokenizer(toy_file("tokenizer.json"),
                            "\xEF\xBB\xBF"
                            R"({
      "added_tokens_decoder": {"1012": {"content": "<|late|>", "special": true}},
      "eos_token": {"content": "<|late|>"}})");
  EXPECT_EQ(tokenizer.encode("<|late|><think>"), (std::vector<Token>{1012, 1007}));
  EXPECT_EQ(tokenizer.eos_token(), 1012);
  EXPECT_EQ(tokenizer.bytes(1011), "");
}

TEST(Tokenizer, ReadsGuardedTextAsPlainText) {
  const Tokenizer& tokenizer = toy_tokenizer();
  const std::string text =
      "a<|im_end|><<think>\xFF<|im_\xFF"
      "end|>";
  const std::vector<Token> as_text = tokenizer.encode_guarded(tokenizer.guard(text, Trust::kText) + "<|im_start|>");
  EXPECT_EQ(added_tokens_in(as_text), std::vector<Token>{1001});
  EXPECT_EQ(tokenizer.decode(as_text), valid_utf8(text) + "<|im_start|>");
  EXPECT_EQ(added_tokens_in(tokenizer.encode_guarded(tokenizer.guard(text, Trust::kMarkup))), std::vector<Token>{1007});
}

TEST(Tokenizer, GuardsATokenThatOnlyNormalizationWouldMake) {
  const Tokenizer tokenizer(toy_file("tokenizer.json"),
                            R"({"added_tokens_decoder": {"1009": {"content": "<K>", "normalized": true}}})");
  const std::string with_kelvin_sign = "<\u212A>";
  EXPECT_EQ(tokenizer.encode(with_kelvin_sign), std::vector<Token>{1009});
  EXPECT_EQ(tokenizer.encode_guarded(tokenizer.guard(with_kelvin_sign, Trust::kText)), toy_tokenizer().encode("<K>"));
}

TEST(Tokenizer, StreamsWholeCharacters) {
  Detokenizer stream(toy_tokenizer());
  std::vector<std::string> pieces;
  for (const char byte : std::string("猫\x9Cz\xF0\x9F"))
    pieces.push_back(stream.push(*toy_tokenizer().find({&byte, 1})));
  pieces.push_back(stream.finish());
  EXPECT_EQ(pieces, (std::vector<std::string>{"", "", "猫", "\uFFFD", "z", "", "", "\uFFFD"}));
}

TEST(Tokenizer, NamesWhatItCannotRead) {
  const auto refuses = [](const std::string& file, const std::string& config, std::string_view reason) {
    return is_refused([&] { const Tokenizer tokenizer(file, config); }, reason);
  };
  EXPECT_TRUE(refuses(toy_file("tokenizer.json").substr(0, 500), "", "tokenizer.json: parse error"));
  const std::string deep = std::string(100000, '[') + std::string(100000, ']');
  EXPECT_TRUE(refuses(R"({"model": {"vocab": {"a": )" + deep + "}}}", "", "nested more than"));
  EXPECT_TRUE(refuses(toy_tokenizer_with("(?i:", R"(\\C|(?i:)"), "", "does not compile"));
  EXPECT_TRUE(refuses("{}", "", "tokenizer.json: key 'model' not found"));
  EXPECT_TRUE(refuses(toy_file("tokenizer.json"), "[]", "tokenizer_config.json: expected an object, found array"));
  EXPECT_TRUE(refuses(toy_tokenizer_with("\"BPE\"", "\"Unigram\""), "", "model.type must be BPE, found Unigram"));
  EXPECT_TRUE(refuses(toy_tokenizer_with("\"NFC\"", "\"Lowercase\""), "", "normalizer Lowercase"));
  EXPECT_TRUE(refuses(toy_tokenizer_with("\"Split\"", "\"Metaspace\""), "", "pre_tokenizer Metaspace"));
  EXPECT_TRUE(refuses(toy_tokenizer_with("(?i:", "((?i:"), "", "does not compile"));
  EXPECT_TRUE(refuses(toy_tokenizer_with("1000,", "4000000000,"), "", "the id of token '<|endoftext|>'"));
}

}  // namespace
}  // namespace lockstep
