#include "text/grammar/automata/text_rule.h"

namespace lockstep::grammar {

TextRule::TextRule(LanguagePtr language, Count length, Effort& effort)
    : language_(std::move(language)), length_(length) {
  const std::vector<Automaton::State>& states = language_->automaton.states;
  if (states.empty() || length_.least > length_.most) return;
  effort.spend(100 + states.size());
  find_shortest(effort);
  const auto goes_on = [](const Automaton::State& state) { return !state.edges.empty(); };
  is_endless_ = length_.most == kUnbounded && std::ranges::all_of(states, goes_on);
  some_texts_ = is_endless_ ? kUnbounded : language_->has_calls ? 1 : count_along_one_path(effort);
}

void TextRule::find_shortest(Effort& effort) {
  const std::vector<Automaton::State>& states = language_->automaton.states;
  if (length_.least == 0) return;
  shortest_ = language_->distances;
  bool has_every_length = true;
  for (int least = 1; least <= length_.least; ++least) {
    const size_t before = shortest_.size() - states.size();
    for (size_t state = 0; state < states.size(); ++state) {
      effort.spend(8 + states[state].edges.size());
      int rest = kUnbounded;
      for (const Automaton::Edge& edge : states[state].edges) rest = std::min(rest, shortest_[before + edge.to]);
      shortest_.push_back(rest == kUnbounded ? rest : rest + 1);
      has_every_length = has_every_length && shortest_.back() == std::max(least, language_->distances[state]);
    }
    if (has_every_length && least >= language_->farthest) break;
  }
  if (has_every_length) shortest_ = {};
}

int TextRule::stretched_rest(const Runner::Items& states, int count) const {
  const size_t row = (length_.least - count) * language_->automaton.states.size();
  int rest = kUnbounded;
  for (const int state : states) rest = std::min(rest, shortest_[row + state]);
  return rest;
}

int TextRule::count_along_one_path(Effort& effort) const {
  constexpr int64_t kEnough = 1 << 20;
  constexpr int kLongestPath = 256;
  Runner runner(*language_, effort);
  int state = runner.start();
  if (!lives(runner, state, 0)) return 0;
  int64_t texts = 1;
  for (int count = 0; count < kLongestPath && texts < kEnough; ++count) {
    std::map<int, int64_t> widths;
    language_->alphabet.any_of({0, kLastCharacter}, [&](CharRange range, int letter) {
      effort.spend(10);
      const int next = runner.after_letter(state, letter);
      if (lives(runner, next, count + 1)) widths[next] += range.last - range.first + 1;
      return false;
    });
    if (widths.empty()) break;
    const auto widest = std::ranges::max_element(widths, {}, [](const auto& entry) { return entry.second; });
    int64_t others = ends(runner, state, count) ? 1 : 0;
    for (const auto& [next, width] : widths) others += next == widest->first ? 0 : width;
    texts = texts * widest->second + others;
    state = widest->first;
  }
  return static_cast<int>(std::min(texts, kEnough));
}

}  // namespace lockstep::grammar
