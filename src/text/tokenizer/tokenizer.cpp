#include "text/tokenizer/tokenizer.h"

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "base/error.h"
#include "text/json_text.h"
#include "text/tokenizer/added_tokens.h"
#include "text/tokenizer/bpe.h"
#include "text/tokenizer/pre_tokenizer.h"

namespace lockstep {
namespace {

// A missing member reads as null.
const nlohmann::json& member_or_null(const nlohmann::json& object, const char* key) {
  static const nlohmann::json null;
  const auto found = object.find(key);
  return found == object.end() ? null : *found;
}

bool asks_for_nfc(const nlohmann::json& normalizer) {
  if (normalizer.is_null()) return false;
  const std::string type = normalizer.at("type");
  if (type == "NFC") return true;
  if (type != "Sequence") fail("normalizer {} is not served", type);
  const nlohmann::json& steps = normalizer.at("normalizers");
  return std::count_if(steps.begin(), steps.end(), asks_for_nfc) > 0;
}

bool is_tag(std::string_view text) {
  return text.size() > 2 &&
         ((text.front() == '<' && text.back() == '>') || (text.front() == '[' && text.back() == ']'));
}

// Changes each stretch between guard marks, and keeps the marks.
std::string between_marks(std::string_view text, std::string (*change)(std::string_view)) {
  std::string result;
  for (size_t mark = 0; (mark = text.find(kGuardMark)) != std::string_view::npos; text.remove_prefix(mark + 1)) {
    result += change(text.substr(0, mark));
    result += kGuardMark;
  }
  return result += change(text);
}

// Our readers recurse, and so does the library when it copies or prints a value.
void check_depth(std::string_view json) {
  constexpr size_t kMostDepth = 64;
  JsonNesting nesting;
  for (const char byte : json) {
    nesting.push(byte);
    if (nesting.depth() > kMostDepth) fail("it is nested more than {} deep", kMostDepth);
  }
}

// These classes of transformers take only the vocabulary, the merges and the added tokens from tokenizer.json, and
// bring the other steps themselves.
void impose_steps_of_class(const nlohmann::json& config, nlohmann::json& file) {
  const nlohmann::json& name = member_or_null(config, "tokenizer_class");
  const bool is_qwen = name == "Qwen2Tokenizer" || name == "Qwen3_5Tokenizer";
  if (!is_qwen && name != "GPT2Tokenizer") return;
  nlohmann::json steps = nlohmann::json::array();
  if (is_qwen) {
    const char* marks = name == "Qwen3_5Tokenizer" ? R"(\p{M})" : "";  // which stay with their letters
    const std::string pattern = fmt::format(
        R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[\p{{L}}{0}]+|\p{{N}}| ?[^\s\p{{L}}{0}\p{{N}}]+[\r\n]*|)"
        R"(\s*[\r\n]+|\s+(?!\S)|\s+)",
        marks);
    steps.push_back({{"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", pattern}}}});
  }
  steps.push_back({{"type", "ByteLevel"},
                   {"use_regex", !is_qwen},
                   {"add_prefix_space", member_or_null(config, "add_prefix_space") == true}});
  file["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", steps}};
  file["normalizer"] = is_qwen ? nlohmann::json{{"type", "NFC"}} : nlohmann::json();
  for (const char* key : {"ignore_merges", "dropout", "byte_fallback", "unk_token"}) file.at("model").erase(key);
}

// A token in tokenizer_config.json is its text, or an object with that as its content.
nlohmann::json text_of_token(const nlohmann::json& token) {
  return token.is_object() ? member_or_null(token, "content") : token;
}

// Puts the file's name before any complaint of `read`.
template <typename Read>
void naming_file(std::string_view name, Read read) {
  try {
    read();
  } catch (const nlohmann::json::exception& error) {
    const std::string_view reason = error.what();
    fail("{}: {}", name, valid_utf8(reason.substr(reason.find(' ') + 1, 200)));  // past the library's error code
  } catch (const Error& error) {
    fail("{}: {}", name, error.what());
  }
}

template <typename Read>
void read_json_file(std::string_view name, std::string_view contents, Read read) {
  naming_file(name, [&] {
    nlohmann::json file = nlohmann::json::parse(contents);
    if (!file.is_object()) fail("expected an object, found {}", file.type_name());
    check_depth(contents);
    read(file);
  });
}

}  // namespace

struct Tokenizer::Parts {
  explicit Parts(const nlohmann::json& file)
      : bpe(file.at("model")),
        words(member_or_null(file, "pre_tokenizer")),
        composes(asks_for_nfc(member_or_null(file, "normalizer"))) {
    for (const nlohmann::json& entry : member_or_null(file, "added_tokens")) read_added_token(entry.at("id"), entry);
    read_post_processor(member_or_null(file, "post_processor"));
  }

  void read_added_token(const nlohmann::json& id, const nlohmann::json& entry) {
    const std::string text = entry.at("content");
    if (entry.value("single_word", false)) fail("single_word, of the added token '{}', is not served", text);
    const Token token = read_token_id(id, text);
    const bool special = entry.value("special", false);
    added[token] = {.id = token,
                    .text = text,
                    .special = special,
                    .normalized = entry.value("normalized", !special),
                    .takes_space_before = entry.value("lstrip", false),
                    .takes_space_after = entry.value("rstrip", false)};
  }

  void read_post_processor(const nlohmann::json& processor) {
    if (processor.is_null()) return;
    const std::string type = processor.at("type");
    if (type == "Sequence") {
      for (const nlohmann::json& step : processor.at("processors")) read_post_processor(step);
    } else if (type == "TemplateProcessing") {
      std::vector<Token>* side = &before_text;
      for (const nlohmann::json& item : processor.at("single")) {
        if (item.contains("Sequence")) {
          side = &after_text;
          continue;
        }
        const std::string name = item.at("SpecialToken").at("id");
        for (const nlohmann::json& id : processor.at("special_tokens").at(name).at("ids")) {
          side->push_back(read_token_id(id, name));
        }
      }
    } else if (type != "ByteLevel") {
      fail("post_processor {} is not served", type);
    }
  }

  void read_config(const nlohmann::json& config) {
    for (const auto& entry : member_or_null(config, "added_tokens_decoder").items()) {
      read_added_token(nlohmann::json::parse(entry.key()), entry.value());
    }
    read_named_tokens(config);
    for (const char* key : {"additional_special_tokens", "extra_special_tokens"}) {
      const nlohmann::json& tokens = member_or_null(config, key);
      if (tokens.is_object()) read_named_tokens(tokens);
      for (const nlohmann::json& token : tokens) make_special(token);
    }
  }

  void read_named_tokens(const nlohmann::json& object) {
    for (const auto& entry : object.items()) {
      const nlohmann::json& text = text_of_token(entry.value());
      if (!entry.key().ends_with("_token") || !text.is_string()) continue;
      named.emplace_back(entry.key(), text.get<std::string>());
      make_special(entry.value());
    }
  }

  // A token that the config names is matched whole, even if it is only a word of the vocabulary.
  void make_special(const nlohmann::json& token) {
    if (!text_of_token(token).is_string()) return;
    const std::string text = text_of_token(token);
    const std::optional<Token> id = bpe.find(text);
    if (!id || added.contains(*id)) return;
    if (std::ranges::any_of(added, [&](const auto& entry) { return entry.second.text == text; })) return;
    nlohmann::json entry = token.is_object() ? token : nlohmann::json{{"content", text}};
    entry["special"] = true;
    read_added_token(*id, entry);
  }

  void index_added_tokens() {
    for (const auto& [id, token] : added) {
      added_ids.push_back(id);
      added_by_text.emplace(token.text, id);
      (token.normalized ? normalized_matcher : raw_matcher).add(token);
      if (token.special) forbidden_in_markup.add(token);
      if (token.special || is_tag(token.text)) forbidden_in_text.add(token);
    }
  }

  // `text` is valid UTF-8 but for guard marks.
  void encode(std::string_view text, std::vector<Token>& tokens) const {
    // Most words of a long text have been seen in it before: their tokens are copied from where they first stand.
    std::unordered_map<std::string, std::pair<size_t, size_t>> seen;
    const PreTokenizer::WordSink encode_word = [&](std::string_view word) {
      const auto [entry, is_new] = seen.try_emplace(std::string(word), tokens.size(), tokens.size());
      auto& [start, end] = entry->second;
      if (is_new) {
        bpe.encode(word, tokens);
        end = tokens.size();
      } else {
        for (size_t i = start; i < end; ++i) tokens.push_back(tokens[i]);
      }
    };
    raw_matcher.split(text, tokens, [&](std::string_view raw) {
      const std::string normal = composes ? between_marks(raw, normalize_nfc) : std::string(raw);
      normalized_matcher.split(normal, tokens,
                               [&](std::string_view plain) { words.split(without_guards(plain), encode_word); });
    });
  }

  Bpe bpe;
  PreTokenizer words;
  bool composes;
  std::map<Token, AddedToken> added;
  std::vector<Token> added_ids;
  std::map<std::string_view, Token> added_by_text;
  AddedTokenMatcher raw_matcher;
  AddedTokenMatcher normalized_matcher;
  AddedTokenMatcher forbidden_in_text;
  AddedTokenMatcher forbidden_in_markup;
  std::vector<Token> before_text;
  std::vector<Token> after_text;
  std::vector<std::pair<std::string, std::string>> named;
};

Tokenizer::Tokenizer(std::string_view tokenizer_json, std::string_view config_json) {
  if (trim(config_json).empty()) config_json = "{}";
  nlohmann::json config;
  read_json_file("tokenizer_config.json", config_json, [&](nlohmann::json& file) { config = std::move(file); });
  read_json_file("tokenizer.json", tokenizer_json, [&](nlohmann::json& file) {
    impose_steps_of_class(config, file);
    parts_ = std::make_unique<Parts>(file);
  });
  naming_file("tokenizer_config.json", [&] { parts_->read_config(config); });
  parts_->index_added_tokens();
}

Tokenizer::Tokenizer(Tokenizer&&) noexcept = default;
Tokenizer& Tokenizer::operator=(Tokenizer&&) noexcept = default;
Tokenizer::~Tokenizer() = default;

std::vector<Token> Tokenizer::encode(std::string_view text, bool add_special_tokens) const {
  std::vector<Token> tokens;
  if (add_special_tokens) tokens = parts_->before_text;
  parts_->encode(valid_utf8(text), tokens);
  if (add_special_tokens) tokens.insert(tokens.end(), parts_->after_text.begin(), parts_->after_text.end());
  return tokens;
}

std::string Tokenizer::guard(std::string_view text, Trust trust) const {
  std::string plain = valid_utf8(text);
  // Composition could otherwise make a forbidden token out of text that holds none.
  if (parts_->composes && !parts_->normalized_matcher.empty()) plain = normalize_nfc(plain);
  const AddedTokenMatcher& forbidden = trust == Trust::kText ? parts_->forbidden_in_text : parts_->forbidden_in_markup;
  std::string guarded;
  guarded.reserve(plain.size());
  size_t copied = 0;
  for (size_t at = 0; at < plain.size(); ++at) {
    const std::string_view rest = std::string_view(plain).substr(at);
    if (forbidden.match(rest) == nullptr) continue;
    const size_t mark = at + first_character(rest).size_bytes;
    guarded.append(plain, copied, mark - copied) += kGuardMark;
    copied = mark;
  }
  guarded.append(plain, copied);
  return guarded;
}

std::vector<Token> Tokenizer::encode_guarded(std::string_view text) const {
  std::vector<Token> tokens;
  parts_->encode(between_marks(text, valid_utf8), tokens);
  return tokens;
}

std::string Tokenizer::decode(std::span<const Token> tokens, bool skip_special) const {
  std::string joined;
  for (const Token token : tokens) {
    if (!skip_special || !is_special(token)) joined += bytes(token);
  }
  return valid_utf8(joined);
}

std::string_view Tokenizer::bytes(Token token) const {
  if (const auto added = parts_->added.find(token); added != parts_->added.end()) return added->second.text;
  const std::vector<std::string>& table = parts_->bpe.token_bytes();
  return token >= 0 && token < std::ssize(table) ? std::string_view(table[token]) : std::string_view();
}

int Tokenizer::size() const {
  const int added_end = parts_->added_ids.empty() ? 0 : parts_->added_ids.back() + 1;
  return std::max(added_end, static_cast<int>(parts_->bpe.token_bytes().size()));
}

bool Tokenizer::is_special(Token token) const {
  const auto added = parts_->added.find(token);
  return added != parts_->added.end() && added->second.special;
}

const std::vector<Token>& Tokenizer::added_tokens() const { return parts_->added_ids; }

std::optional<Token> Tokenizer::find(std::string_view text) const {
  const auto added = parts_->added_by_text.find(text);
  return added == parts_->added_by_text.end() ? parts_->bpe.find(text) : added->second;
}

const std::vector<std::pair<std::string, std::string>>& Tokenizer::named_tokens() const { return parts_->named; }

std::optional<Token> Tokenizer::named_token(std::string_view name) const {
  for (const auto& [key, text] : parts_->named) {
    if (key == name) return find(text);
  }
  return std::nullopt;
}

std::string without_guards(std::string_view text) {
  std::string plain(text);
  std::erase(plain, kGuardMark);
  return plain;
}

}  // namespace lockstep
