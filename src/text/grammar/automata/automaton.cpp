#include "text/grammar/automata/automaton.h"

#include <algorithm>

#include "text/grammar/automata/language.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kLargestAutomaton = 500'000;  // states and edges

// Each state is a set of the automaton's, with two kept apart: the empty set, and any set that takes all.
Automaton by_subsets(const Automaton& automaton, bool inverted, Effort& effort) {
  constexpr int kTakesAll = -2;
  const Language language(automaton, effort);
  Runner runner(language, effort);
  AutomatonDraft draft(effort);
  Numbering<int> subsets;
  const auto number = [&](int subset) {
    const auto takes_all = [&](int state) { return language.takes_all[state]; };
    const bool all = subset >= 0 && std::ranges::any_of(runner.items(subset), takes_all);
    return subsets.number(all ? kTakesAll : subset);
  };
  number(runner.start());
  for (int index = 0; index < subsets.size(); ++index) {
    const int subset = subsets[index];
    Automaton::State state{.accepting = (subset == kTakesAll || (subset >= 0 && runner.accepting(subset))) != inverted};
    std::map<int, std::vector<CharRange>> by_target;
    language.alphabet.any_of({0, kLastCharacter}, [&](CharRange range, int letter) {
      effort.spend(20);
      by_target[subset < 0 ? subset : runner.after_letter(subset, letter)].push_back(range);
      return false;
    });
    for (auto& [target, ranges] : by_target) {
      CharSet characters(std::move(ranges));
      if (!characters.empty()) state.edges.push_back({draft.set(std::move(characters)), number(target)});
    }
    draft.add(std::move(state));
  }
  return draft.finish();
}

}  // namespace

bool Automaton::takes_all(int state) const {
  static const CharSet all = CharSet::all();
  const auto loops = [&](const Edge& edge) { return edge.to == state && sets[edge.set] == all; };
  return states[state].accepting && std::ranges::any_of(states[state].edges, loops);
}

std::vector<int> Automaton::distances() const {
  std::vector<std::vector<int>> sources(states.size());
  std::vector<int> result(states.size(), kUnbounded);
  std::vector<int> queue;
  for (int state = 0; state < std::ssize(states); ++state) {
    for (const Edge& edge : states[state].edges) sources[edge.to].push_back(state);
    if (!states[state].accepting) continue;
    result[state] = 0;
    queue.push_back(state);
  }
  for (size_t next = 0; next < queue.size(); ++next) {
    for (const int source : sources[queue[next]]) {
      if (result[source] != kUnbounded) continue;
      result[source] = result[queue[next]] + 1;
      queue.push_back(source);
    }
  }
  return result;
}

int AutomatonDraft::set(CharSet characters) {
  effort_.spend(30 + 4 * characters.ranges().size());
  return sets_.number(std::move(characters));
}

void AutomatonDraft::add(Automaton::State state) {
  effort_.spend(100 + 30 * state.edges.size());
  std::ranges::sort(state.edges, {}, &Automaton::Edge::to);
  Automaton::State& added = automaton_.states.emplace_back(
      Automaton::State{.accepting = state.accepting, .families = std::move(state.families), .rank = state.rank});
  for (const Automaton::Edge& edge : state.edges) {
    if (added.edges.empty() || added.edges.back().to != edge.to) added.edges.push_back(edge);
    int& joined = added.edges.back().set;
    if (joined != edge.set) joined = set(sets_[joined] | sets_[edge.set]);
  }
  size_ += 1 + added.edges.size();
  if (size_ > kLargestAutomaton) fail("it needs more than {} states and transitions", kLargestAutomaton);
}

Automaton AutomatonDraft::finish() {
  const std::vector<int> distances = automaton_.distances();
  if (distances[0] == kUnbounded) return {};
  std::vector<int> numbers;
  numbers.reserve(distances.size());
  for (int kept = 0; const int distance : distances) numbers.push_back(distance == kUnbounded ? -1 : kept++);
  Automaton trimmed;
  std::vector<int> set_numbers(sets_.size(), -1);
  for (size_t index = 0; index < numbers.size(); ++index) {
    if (numbers[index] < 0) continue;
    Automaton::State& state = trimmed.states.emplace_back(std::move(automaton_.states[index]));
    std::erase_if(state.edges, [&](const Automaton::Edge& edge) { return numbers[edge.to] < 0; });
    for (Automaton::Edge& edge : state.edges) {
      if (set_numbers[edge.set] < 0) {
        set_numbers[edge.set] = static_cast<int>(trimmed.sets.size());
        trimmed.sets.push_back(sets_[edge.set]);
      }
      edge = {set_numbers[edge.set], numbers[edge.to]};
    }
  }
  return trimmed;
}

Automaton automaton_of(std::span<const std::string> texts, Effort& effort) {
  Expression choice{Expression::Kind::kChoice};
  for (const std::string& text : texts) {
    effort.spend(50 * text.size());
    choice.parts.push_back(Expression::literal(text));
  }
  return automaton_of(choice, effort);
}

Automaton intersection(const Automaton& a, const Automaton& b, Effort& effort) {
  if (a.empty() || b.empty()) return {};
  AutomatonDraft draft(effort);
  Numbering<std::pair<int, int>> pairs;
  std::map<std::pair<int, int>, int> shared_sets;  // -1 where two sets share nothing
  pairs.number({0, 0});
  for (int index = 0; index < pairs.size(); ++index) {
    const Automaton::State& left = a.states[pairs[index].first];
    const Automaton::State& right = b.states[pairs[index].second];
    Automaton::State state{.accepting = left.accepting && right.accepting};
    effort.spend(20 * left.edges.size() * right.edges.size());
    for (const Automaton::Edge& one : left.edges) {
      for (const Automaton::Edge& other : right.edges) {
        const auto [shared, added] = shared_sets.try_emplace({one.set, other.set}, -1);
        if (added) {
          effort.spend(30 + a.sets[one.set].ranges().size() + b.sets[other.set].ranges().size());
          CharSet both = a.sets[one.set] & b.sets[other.set];
          if (!both.empty()) shared->second = draft.set(std::move(both));
        }
        if (shared->second >= 0) state.edges.push_back({shared->second, pairs.number({one.to, other.to})});
      }
    }
    draft.add(std::move(state));
  }
  return draft.finish();
}

Automaton deterministic(const Automaton& automaton, Effort& effort) { return by_subsets(automaton, false, effort); }
Automaton complement(const Automaton& automaton, Effort& effort) { return by_subsets(automaton, true, effort); }

}  // namespace lockstep::grammar
