// An automaton made ready to run, and a deterministic one that is built from it as far as texts lead.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "text/grammar/automata/automaton.h"

namespace lockstep::grammar {

// A letter stands for all the characters that no set of an automaton tells apart.
class Alphabet {
 public:
  Alphabet(const std::vector<CharSet>& sets, Effort& effort);

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int letter(char32_t character) const {
    return character < ascii_.size() ? ascii_[character] : letters_[stretch(character)];
  }
  [[nodiscard]] bool holds(int set, int letter) const { return members_[static_cast<size_t>(set) * size_ + letter]; }

  // Calls `test` with each stretch of `range` that is one letter, until it holds.
  template <typename Test>
  bool any_of(CharRange range, Test test) const {
    for (size_t at = stretch(range.first); starts_[at] <= range.last; ++at) {
      const CharRange part{std::max(starts_[at], range.first), std::min<char32_t>(starts_[at + 1] - 1, range.last)};
      if (test(part, letters_[at])) return true;
    }
    return false;
  }

 private:
  [[nodiscard]] size_t stretch(char32_t character) const {
    return std::ranges::upper_bound(starts_, character) - starts_.begin() - 1;
  }

  std::vector<char32_t> starts_;  // of the stretches, and one past the last
  std::vector<int> letters_;
  std::array<int, 128> ascii_{};
  std::vector<bool> members_;
  int size_ = 1;
};

struct Language {
  Language(Automaton source, Effort& effort);

  [[nodiscard]] bool contains(std::string_view text, Effort& effort) const;
  [[nodiscard]] size_t size_bytes() const;

  const Automaton automaton;
  const Alphabet alphabet;
  const std::vector<int> distances;
  const uint64_t id;  // no other language has it
  std::vector<bool> takes_all;
  int farthest = 0;  // of the distances
  bool has_calls = false;
};

using LanguagePtr = std::shared_ptr<const Language>;

class Runner {
 public:
  // What a state stands for: the automaton's states, rising. With calls, each is a stack of them after its size.
  using Items = std::vector<int>;
  static constexpr int kDead = -1;

  // Both must outlive the runner.
  Runner(const Language& language, Effort& effort) : language_(language), effort_(effort) {}

  int start(int automaton_state = 0);
  int state_of(Items items);
  int after(int state, char32_t character) { return after_letter(state, language_.alphabet.letter(character)); }
  int after_letter(int state, int letter) {
    const int known = table_[static_cast<size_t>(state) * language_.alphabet.size() + letter];
    return known == kUnknown ? find_next(state, letter) : known;
  }

  [[nodiscard]] const Language& language() const { return language_; }
  [[nodiscard]] const Items& items(int state) const { return states_[state]; }
  [[nodiscard]] bool accepting(int state) const { return distances_[state] == 0; }
  // The fewest characters to the end. With calls, only whether that is 0 can be relied on.
  [[nodiscard]] int distance(int state) const { return distances_[state]; }
  [[nodiscard]] size_t size_bytes() const { return size_bytes_; }

 private:
  static constexpr int kUnknown = -2;

  int find_next(int state, int letter);
  Items next_states(const Items& items, int letter);
  void drop_outranked(Items& items);
  Items next_stacks(const Items& items, int letter);
  Items with_calls_followed(std::vector<Items> stacks);

  const Language& language_;
  Effort& effort_;
  Numbering<Items> states_;
  std::vector<int> distances_;
  std::vector<int> table_;
  std::vector<bool> reached_;
  size_t size_bytes_ = 0;
};

}  // namespace lockstep::grammar
