#include "text/tokenizer/bpe.h"

#include <algorithm>
#include <functional>
#include <nlohmann/json.hpp>
#include <queue>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr int64_t kMostTokens = 1 << 24;
constexpr Token kMergedAway = -1;

// Byte-level vocabularies write a printable Latin-1 byte as itself, and the 68 others as U+0100 and up, in order.
constexpr auto kByteOfLetter = [] {
  std::array<int, 256 + 68> table{};
  table.fill(-1);
  int next = 256;
  for (int byte = 0; byte < 256; ++byte) {
    const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
    table[printable ? byte : next++] = byte;
  }
  return table;
}();

// An entry with other letters stands for itself.
std::string bytes_of_entry(std::string_view entry) {
  std::string bytes;
  for (std::string_view rest = entry; !rest.empty();) {
    const Utf8Character letter = first_character(rest);
    if (letter.code >= kByteOfLetter.size() || kByteOfLetter[letter.code] < 0) return std::string(entry);
    bytes += static_cast<char>(kByteOfLetter[letter.code]);
    rest.remove_prefix(letter.size_bytes);
  }
  return bytes;
}

uint64_t pair_key(Token left, Token right) {
  return (uint64_t{static_cast<uint32_t>(left)} << 32) | static_cast<uint32_t>(right);
}

bool is_set(const nlohmann::json& model, const char* key) {
  const auto value = model.find(key);
  if (value == model.end() || value->is_null()) return false;
  return value->is_string() ? !value->get_ref<const std::string&>().empty() : *value != false && *value != 0;
}

}  // namespace

Token read_token_id(const nlohmann::json& id, std::string_view text) {
  if (!id.is_number_integer() || id.get<int64_t>() < 0 || id.get<int64_t>() >= kMostTokens) {
    fail("the id of token '{}' must be an integer from 0 to {}, found {}", text, kMostTokens - 1, id.dump());
  }
  return id.get<Token>();
}

Bpe::Bpe(const nlohmann::json& model) : whole_words_first_(is_set(model, "ignore_merges")) {
  if (const std::string type = model.value("type", "BPE"); type != "BPE")
    fail("model.type must be BPE, found {}", type);
  for (const char* key : {"dropout", "byte_fallback", "continuing_subword_prefix", "end_of_word_suffix"}) {
    if (is_set(model, key)) fail("model.{} is not served: only byte-level BPE is", key);
  }
  read_vocabulary(model.at("vocab"));
  read_merges(model.at("merges"));
  if (is_set(model, "unk_token") && std::ranges::count(byte_tokens_, std::optional<Token>()) > 0) {
    fail("model.unk_token is not served: the vocabulary must have a token for each byte");
  }
}

void Bpe::read_vocabulary(const nlohmann::json& vocabulary) {
  for (const auto& [entry, id] : vocabulary.get_ref<const nlohmann::json::object_t&>()) {
    const size_t token = read_token_id(id, entry);
    if (token >= token_bytes_.size()) token_bytes_.resize(token + 1);
    token_bytes_[token] = bytes_of_entry(entry);
  }
  ids_.reserve(token_bytes_.size());
  for (size_t token = 0; token < token_bytes_.size(); ++token) {
    const std::string& bytes = token_bytes_[token];
    if (!bytes.empty()) ids_.emplace(bytes, static_cast<Token>(token));
    if (bytes.size() == 1) byte_tokens_[static_cast<unsigned char>(bytes[0])] = static_cast<Token>(token);
  }
}

void Bpe::read_merges(const nlohmann::json& merges) {
  merges_.reserve(merges.size());
  int rank = 0;
  for (const nlohmann::json& merge : merges) {
    std::string left;
    std::string right;
    if (merge.is_string()) {
      const std::string_view both = merge.get_ref<const std::string&>();
      const size_t space = both.find(' ');
      left = bytes_of_entry(both.substr(0, space));
      if (space != std::string_view::npos) right = bytes_of_entry(both.substr(space + 1));
    } else {
      left = bytes_of_entry(merge.at(0).get_ref<const std::string&>());
      right = bytes_of_entry(merge.at(1).get_ref<const std::string&>());
    }
    const auto left_id = find(left);
    const auto right_id = find(right);
    const auto result = find(left + right);
    if (!left_id || !right_id || !result) fail("model.merges[{}] = {} is not in model.vocab", rank, merge.dump());
    merges_[pair_key(*left_id, *right_id)] = {rank++, *result};
  }
}

std::optional<Token> Bpe::find(std::string_view bytes) const {
  const auto found = ids_.find(bytes);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

void Bpe::encode(std::string_view word, std::vector<Token>& tokens) const {
  if (const auto whole = whole_words_first_ ? find(word) : std::nullopt) {
    tokens.push_back(*whole);
    return;
  }

  struct Symbol {
    Token token;
    int previous;
    int next;
  };
  std::vector<Symbol> symbols;
  symbols.reserve(word.size());
  for (const char byte : word) {
    // A byte that the vocabulary lacks is dropped, as the reference drops it.
    const int index = static_cast<int>(symbols.size());
    if (const auto token = byte_tokens_[static_cast<unsigned char>(byte)]) {
      symbols.push_back({*token, index - 1, index + 1});
    }
  }
  const int count = static_cast<int>(symbols.size());

  const auto merge_at = [&](int left) -> const Merge* {
    if (left < 0 || symbols[left].next == count) return nullptr;
    const auto found = merges_.find(pair_key(symbols[left].token, symbols[symbols[left].next].token));
    return found == merges_.end() ? nullptr : &found->second;
  };
  // Rank, then position: the lowest rank merges first, and the leftmost of equals.
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> candidates;
  const auto offer = [&](int left) {
    if (const Merge* merge = merge_at(left)) candidates.push(pair_key(merge->rank, left));
  };
  for (int left = 0; left < count; ++left) offer(left);

  while (!candidates.empty()) {
    const uint64_t candidate = candidates.top();
    candidates.pop();
    const int left = static_cast<int>(candidate & 0xFFFFFFFFU);
    const Merge* merge = merge_at(left);
    if (merge == nullptr || pair_key(merge->rank, left) != candidate) continue;  // a neighbour merged since
    Symbol& right = symbols[symbols[left].next];
    right.token = kMergedAway;
    symbols[left].token = merge->result;
    symbols[left].next = right.next;
    if (right.next < count) symbols[right.next].previous = left;
    offer(symbols[left].previous);
    offer(left);
  }
  for (int i = 0; i < count; i = symbols[i].next) tokens.push_back(symbols[i].token);
}

}  // namespace lockstep
