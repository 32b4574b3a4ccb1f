#pragma once

#include <vector>

#include "text/grammar/automata/language.h"

namespace lockstep::grammar {

// The texts of a language that have a length in bounds. Characters are counted beside the automaton, not in it.
class TextRule {
 public:
  TextRule(LanguagePtr language, Count length, Effort& effort);

  [[nodiscard]] const Language& language() const { return *language_; }
  [[nodiscard]] const LanguagePtr& shared_language() const { return language_; }
  [[nodiscard]] const Count& length() const { return length_; }

  // Whether a text of `count` characters that led to `state` can be completed.
  [[nodiscard]] bool lives(const Runner& runner, int state, int count) const {
    if (state == Runner::kDead) return false;
    const int rest = shortest_rest(runner, state, count);
    return rest != kUnbounded && rest <= length_.most - count;
  }
  // The fewest characters that complete it, or kUnbounded. Unless `must_stretch`, the least length is left aside.
  [[nodiscard]] int shortest_rest(const Runner& runner, int state, int count) const {
    return must_stretch(count) ? stretched_rest(runner.items(state), count) : runner.distance(state);
  }
  [[nodiscard]] bool ends(const Runner& runner, int state, int count) const {
    return runner.accepting(state) && count >= length_.least;
  }
  // Whether the least length has a say in `lives`, and not only in `ends`.
  [[nodiscard]] bool must_stretch(int count) const { return count < length_.least && !shortest_.empty(); }

  [[nodiscard]] bool empty() const { return some_texts_ == 0; }
  // Whether whatever lives has endless completions, so that no list of texts can exhaust them.
  [[nodiscard]] bool is_endless() const { return is_endless_; }
  // No more than the number of its texts.
  [[nodiscard]] int some_texts() const { return some_texts_; }
  [[nodiscard]] size_t size_bytes() const { return language_->size_bytes() + sizeof(int) * shortest_.size(); }

 private:
  void find_shortest(Effort& effort);
  int count_along_one_path(Effort& effort) const;
  [[nodiscard]] int stretched_rest(const Runner::Items& states, int count) const;

  LanguagePtr language_;
  Count length_;
  // By n and then by state: the length of the shortest completion that has n characters or more. Empty if every
  // state has one of each length from its distance on.
  std::vector<int> shortest_;
  bool is_endless_ = false;
  int some_texts_ = 0;
};

}  // namespace lockstep::grammar
