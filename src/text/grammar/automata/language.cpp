#include "text/grammar/automata/language.h"

#include <atomic>
#include <set>

namespace lockstep::grammar {
namespace {

constexpr size_t kLargestRunnerBytes = size_t{128} << 20;
constexpr size_t kMostStackItems = 50'000;

uint64_t next_language_id() {
  static std::atomic<uint64_t> count = 0;
  return ++count;
}

}  // namespace

Alphabet::Alphabet(const std::vector<CharSet>& sets, Effort& effort) : starts_{0, kLastCharacter + 1} {
  for (const CharSet& set : sets) {
    effort.spend(20 * set.ranges().size());
    for (const CharRange& range : set.ranges()) starts_.insert(starts_.end(), {range.first, range.last + 1});
  }
  std::ranges::sort(starts_);
  starts_.erase(std::ranges::unique(starts_).begin(), starts_.end());
  letters_.resize(starts_.size() - 1);
  const auto each_stretch = [&](const CharSet& set, auto visit) {
    for (const CharRange& range : set.ranges()) {
      for (size_t at = stretch(range.first); starts_[at] <= range.last; ++at) visit(letters_[at]);
    }
  };
  // Each set splits the letters that it meets from the rest of their stretches.
  for (const CharSet& set : sets) {
    std::map<int, int> split;
    each_stretch(set, [&](int& letter) {
      effort.spend(15);
      letter = split.try_emplace(letter, size_ + static_cast<int>(split.size())).first->second;
    });
    size_ += static_cast<int>(split.size());
  }
  Numbering<int> dense;
  for (int& letter : letters_) letter = dense.number(letter);
  size_ = dense.size();

  effort.spend(sets.size() * size_ / 8);
  members_.resize(sets.size() * size_);
  for (size_t set = 0; set < sets.size(); ++set) {
    each_stretch(sets[set], [&](int letter) { members_[set * size_ + letter] = true; });
  }
  for (char32_t character = 0; character < ascii_.size(); ++character) ascii_[character] = letters_[stretch(character)];
}

Language::Language(Automaton source, Effort& effort)
    : automaton(std::move(source)),
      alphabet(automaton.sets, effort),
      distances(automaton.distances()),
      id(next_language_id()) {
  for (int state = 0; state < std::ssize(automaton.states); ++state) {
    effort.spend(30 + 5 * automaton.states[state].edges.size());
    takes_all.push_back(automaton.takes_all(state));
    has_calls = has_calls || !automaton.states[state].calls.empty();
    if (distances[state] != kUnbounded) farthest = std::max(farthest, distances[state]);
  }
}

bool Language::contains(std::string_view text, Effort& effort) const {
  effort.spend(100 + 3 * text.size());
  Runner runner(*this, effort);
  int state = runner.start();
  for (const char32_t character : code_points(text)) {
    if (state != Runner::kDead) state = runner.after(state, character);
  }
  return state != Runner::kDead && runner.accepting(state);
}

size_t Language::size_bytes() const {
  size_t size = sizeof(Language) + automaton.sets.size() * alphabet.size() / 8;
  for (const Automaton::State& state : automaton.states) size += sizeof state + 8 * state.edges.size();
  for (const CharSet& set : automaton.sets) size += 24 * set.ranges().size();
  return size;
}

int Runner::start(int automaton_state) {
  if (language_.automaton.empty()) return kDead;
  const Items one = {automaton_state};
  return state_of(language_.has_calls ? with_calls_followed({one}) : one);
}

int Runner::state_of(Items items) {
  if (items.empty()) return kDead;
  effort_.spend(40 + items.size());
  const int state = states_.number(std::move(items));
  if (state < std::ssize(distances_)) return state;
  const Items& added = states_[state];
  int nearest = kUnbounded;
  if (language_.has_calls) {
    nearest = added[0] == 0 ? 0 : 1;  // the empty stack sorts first
  } else {
    for (const int member : added) nearest = std::min(nearest, language_.distances[member]);
  }
  distances_.push_back(nearest);
  table_.resize(table_.size() + language_.alphabet.size(), kUnknown);
  size_bytes_ += 100 + sizeof(int) * (added.size() + language_.alphabet.size());
  if (size_bytes_ > kLargestRunnerBytes) throw TooMuchWork("it takes too much memory");
  effort_.spend(language_.alphabet.size() / 4);
  return state;
}

int Runner::find_next(int state, int letter) {
  const Items& from = states_[state];
  const int next = state_of(language_.has_calls ? next_stacks(from, letter) : next_states(from, letter));
  table_[static_cast<size_t>(state) * language_.alphabet.size() + letter] = next;
  return next;
}

Runner::Items Runner::next_states(const Items& items, int letter) {
  reached_.resize(language_.automaton.states.size());
  Items next;
  size_t steps = 10;
  for (const int member : items) {
    const std::vector<Automaton::Edge>& edges = language_.automaton.states[member].edges;
    steps += 1 + edges.size();
    for (const Automaton::Edge& edge : edges) {
      if (reached_[edge.to] || !language_.alphabet.holds(edge.set, letter)) continue;
      reached_[edge.to] = true;
      next.push_back(edge.to);
    }
  }
  for (const int member : next) reached_[member] = false;
  effort_.spend(steps + 8 * next.size());
  drop_outranked(next);
  std::ranges::sort(next);
  return next;
}

// Without this, a text under (\S+\s*){1,1000} would be in every copy of the group that it can have reached.
void Runner::drop_outranked(Items& items) {
  const std::vector<Automaton::State>& states = language_.automaton.states;
  std::map<int, int> highest;  // by family
  for (const int member : items) {
    effort_.spend(20 * states[member].families.size());
    for (const int family : states[member].families) highest[family] = std::max(highest[family], states[member].rank);
  }
  std::erase_if(items, [&](int member) {
    return std::ranges::any_of(states[member].families,
                               [&](int family) { return highest[family] > states[member].rank; });
  });
}

Runner::Items Runner::next_stacks(const Items& items, int letter) {
  std::vector<Items> stacks;
  for (auto at = items.begin(); at != items.end(); at += 1 + *at) {
    if (*at == 0) continue;
    const std::vector<Automaton::Edge>& edges = language_.automaton.states[at[*at]].edges;
    effort_.spend(2 + edges.size());
    for (const Automaton::Edge& edge : edges) {
      if (language_.alphabet.holds(edge.set, letter)) stacks.emplace_back(at + 1, at + 1 + *at).back() = edge.to;
    }
  }
  return with_calls_followed(std::move(stacks));
}

// The stacks that wait for a character, and the empty one if the text may end.
Runner::Items Runner::with_calls_followed(std::vector<Items> stacks) {
  const std::vector<Automaton::State>& states = language_.automaton.states;
  const auto only_returns = [&](int state) { return states[state].edges.empty() && states[state].calls.empty(); };
  std::set<Items> found;
  size_t size = 0;
  while (!stacks.empty()) {
    Items stack = std::move(stacks.back());
    stacks.pop_back();
    effort_.spend(60 + 2 * stack.size());
    if (!found.insert(stack).second || stack.empty()) continue;
    size += stack.size();
    if (size > kMostStackItems) throw TooMuchWork("it is left-recursive, or has too many ways to read one text");
    const Automaton::State& state = states[stack.back()];
    stack.pop_back();
    for (const Automaton::Call& call : state.calls) {
      Items& deeper = stacks.emplace_back(stack);
      if (!only_returns(call.to)) deeper.push_back(call.to);
      deeper.push_back(call.callee);
    }
    if (state.accepting) stacks.push_back(std::move(stack));
  }
  Items items;
  for (const Items& stack : found) {
    if (!stack.empty() && states[stack.back()].edges.empty()) continue;
    items.push_back(static_cast<int>(stack.size()));
    items.insert(items.end(), stack.begin(), stack.end());
  }
  return items;
}

}  // namespace lockstep::grammar
