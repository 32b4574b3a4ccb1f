#include "text/grammar/masks/text_masks.h"

#include <algorithm>
#include <array>
#include <bit>

namespace lockstep::grammar {
namespace {

std::string key_of(const TextPlace& place) {
  const TextRule& rule = *place.text.rule;
  const int stretch = rule.must_stretch(place.thread.count) ? rule.length().least - place.thread.count : 0;
  const std::array<uint64_t, 5> parts = {rule.language().id, static_cast<uint64_t>(place.text.spelling),
                                         place.thread.reader.number(), static_cast<uint64_t>(stretch),
                                         rule.length().most == kUnbounded ? 0U : 1U};
  const Runner::Items& items = place.runner.items(place.thread.state);
  return std::string(reinterpret_cast<const char*>(parts.data()), sizeof parts)
      .append(reinterpret_cast<const char*>(items.data()), items.size() * sizeof(int));
}

// Whether the rest of a token, after the byte at which a text ends, could be allowed somewhere.
bool may_follow_text(Spelling spelling, std::string_view rest) {
  if (spelling == Spelling::kParameter) {
    const std::string_view tag = kParameterEnd.substr(1);
    return tag.starts_with(rest) || rest.starts_with(tag);
  }
  if (spelling == Spelling::kTagName) return rest.empty() || rest[0] == '\n';
  const size_t next = rest.find_first_not_of(" \t\r\n");
  return next == std::string_view::npos || std::string_view(",:]}").find(rest[next]) != std::string_view::npos;
}

class TextWalk {
 public:
  TextWalk(const Vocabulary& vocabulary, const TextPlace& place, Effort& effort)
      : vocabulary_(vocabulary),
        nodes_(vocabulary.trie.nodes),
        rule_(*place.text.rule),
        spelling_(place.text.spelling),
        is_bounded_(rule_.length().most != kUnbounded),
        runner_(place.runner),
        effort_(effort),
        path_(vocabulary.trie.longest + 1, {place.thread.state, place.thread.count, place.thread.reader}),
        shortest_(place.thread.count + rule_.shortest_rest(runner_, place.thread.state, place.thread.count)) {
    mask_.inside.resize(vocabulary.with_text.size());
  }

  TextMask run() {
    const int closer = closing_mark(spelling_);
    const int exit = spelling_ == Spelling::kParameter ? '\n' : closer;
    for (int index = 0; index < std::ssize(nodes_);) {
      effort_.spend(4);
      const TokenTrie::Node& node = nodes_[index];
      Position& at = path_[node.depth] = path_[node.depth - 1];
      const bool is_idle = at.reader.is_idle();
      if (is_idle && node.byte == exit && runner_.accepting(at.state)) note_exits(index);
      const int length = is_idle && node.byte == closer ? kUnbounded : read(at, node.byte);
      if (length != kUnbounded && node.token >= 0) note_inside(node.token, length - shortest_);
      index = length == kUnbounded ? node.end : index + 1;
    }
    if (!is_bounded_) std::erase_if(exits_, [&](Token token) { return allows(mask_.inside, token); });
    std::ranges::sort(exits_);
    exits_.erase(std::ranges::unique(exits_).begin(), exits_.end());
    effort_.spend(50 * exits_.size());
    mask_.exits = TokenTrie(vocabulary_.tokenizer, exits_);
    return std::move(mask_);
  }

 private:
  struct Position {
    int state;
    int count;
    CharReader reader;
  };

  [[nodiscard]] int shortest_length(int state, int count) const {
    const int rest = state == Runner::kDead ? kUnbounded : rule_.shortest_rest(runner_, state, count);
    return rest == kUnbounded ? kUnbounded : count + rest;
  }

  // Returns the length of the shortest whole text, or kUnbounded if there is none.
  int read(Position& at, uint8_t byte) {
    const CharReader::Read outcome = at.reader.push(byte, spelling_ == Spelling::kJson);
    if (outcome == CharReader::Read::kDead) return kUnbounded;
    if (outcome == CharReader::Read::kWhole) {
      at.state = runner_.after(at.state, at.reader.take());
      return shortest_length(at.state, ++at.count);
    }
    int length = kUnbounded;
    const bool cannot_be_shorter = at.reader.may_become([&](CharRange range) {
      return rule_.language().alphabet.any_of(range, [&](CharRange /*part*/, int letter) {
        effort_.spend(3);
        length = std::min(length, shortest_length(runner_.after_letter(at.state, letter), at.count + 1));
        return length <= (is_bounded_ ? std::max(shortest_, at.count + 1) : kUnbounded - 1);
      });
    });
    return cannot_be_shorter || is_bounded_ ? length : kUnbounded;
  }

  void note_inside(Token token, int growth) {
    allow(mask_.inside, token);
    if (!is_bounded_) return;
    for (size_t plane = 0; growth > 0; ++plane, growth >>= 1) {
      if (plane == mask_.growth.size()) mask_.growth.emplace_back(mask_.inside.size());
      if ((growth & 1) != 0) allow(mask_.growth[plane], token);
    }
  }

  void note_exits(int first) {
    effort_.spend(5 * (nodes_[first].end - first));
    for (int index = first; index < nodes_[first].end; ++index) {
      const Token token = nodes_[index].token;
      if (token >= 0 && may_follow_text(spelling_, vocabulary_.tokenizer.bytes(token).substr(nodes_[first].depth))) {
        exits_.push_back(token);
      }
    }
  }

  const Vocabulary& vocabulary_;
  const std::vector<TokenTrie::Node>& nodes_;
  const TextRule& rule_;
  Spelling spelling_;
  bool is_bounded_;
  Runner& runner_;
  Effort& effort_;
  std::vector<Position> path_;  // by depth
  int shortest_;
  TextMask mask_;
  std::vector<Token> exits_;
};

}  // namespace

void TextMask::add_to(std::span<uint32_t> mask, const TextPlace& place) const {
  const TextRule& rule = *place.text.rule;
  const int count = place.thread.count;
  const auto room =
      static_cast<uint32_t>(rule.length().most - count - rule.shortest_rest(place.runner, place.thread.state, count));
  const size_t planes = std::cmp_greater(std::bit_width(room), growth.size()) ? 0 : growth.size();
  for (size_t word = 0; word < inside.size(); ++word) {
    // Whether the growth is above the room, from the lowest bit up.
    uint32_t above = 0;
    for (size_t plane = 0; plane < planes; ++plane) {
      above = (room >> plane & 1U) != 0 ? above & growth[plane][word] : above | growth[plane][word];
    }
    mask[word] |= inside[word] & ~above;
  }
}

size_t TextMask::size_bytes() const {
  return 200 + (1 + growth.size()) * inside.size() * sizeof(uint32_t) + exits.nodes.size() * sizeof(TokenTrie::Node);
}

bool TextMasks::has(const TextPlace& place) { return recent_.find(key_of(place)) != nullptr; }

std::shared_ptr<const TextMask> TextMasks::get(const TextPlace& place, Effort& effort) {
  std::string key = key_of(place);
  effort.spend(100 + key.size() / 4 + vocabulary_.with_text.size() / 4);
  if (auto kept = recent_.find(key)) return kept;
  auto made = std::make_shared<const TextMask>(TextWalk(vocabulary_, place, effort).run());
  recent_.keep(std::move(key), made);
  return made;
}

}  // namespace lockstep::grammar
