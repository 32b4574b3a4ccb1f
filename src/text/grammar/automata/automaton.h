// Sets of texts as nondeterministic automata over characters. Every state can be reached and can reach an accepting
// one, so a text that has a state is the start of a text in the set.
#pragma once

#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "text/grammar/automata/expression.h"

namespace lockstep::grammar {

struct Automaton {
  struct Edge {
    int set;
    int to;
  };
  // Only GBNF has these: a text of the automaton that starts at `callee`, and then state `to`.
  struct Call {
    int callee;
    int to;
  };
  struct State {
    std::vector<Edge> edges;
    std::vector<Call> calls;
    bool accepting = false;
    // States at one place in the optional copies of a repeated part are a family. Of two in a family, the one of higher
    // rank has more copies left, and so has every text that the other has.
    std::vector<int> families;
    int rank = 0;
  };

  std::vector<CharSet> sets;
  std::vector<State> states;  // the first is the start. The empty set has none

  [[nodiscard]] bool empty() const { return states.empty(); }
  // Whether the state plainly accepts whatever follows.
  [[nodiscard]] bool takes_all(int state) const;
  // For each state, the fewest characters to an accepting one, or kUnbounded.
  [[nodiscard]] std::vector<int> distances() const;
};

// Numbers things in the order in which they are first seen.
template <typename Key>
class Numbering {
 public:
  int number(Key key) {
    const auto [entry, added] = numbers_.try_emplace(std::move(key), size());
    if (added) keys_.push_back(&entry->first);
    return entry->second;
  }
  const Key& operator[](int index) const { return *keys_[index]; }
  [[nodiscard]] int size() const { return static_cast<int>(keys_.size()); }

 private:
  std::map<Key, int> numbers_;
  std::vector<const Key*> keys_;
};

// Collects states in the order of their numbers. Throws an Error once they are too many.
class AutomatonDraft {
 public:
  explicit AutomatonDraft(Effort& effort) : effort_(effort) {}

  int set(CharSet characters);
  [[nodiscard]] const CharSet& characters(int number) const { return sets_[number]; }
  void add(Automaton::State state);
  // Without the states that lead to no accepting one.
  Automaton finish();

 private:
  Effort& effort_;
  Numbering<CharSet> sets_;
  Automaton automaton_;
  size_t size_ = 0;
};

Automaton automaton_of(const Expression& expression, Effort& effort);
Automaton automaton_of(std::span<const std::string> texts, Effort& effort);
Automaton intersection(const Automaton& a, const Automaton& b, Effort& effort);
// In these two, a character leads from a state to at most one other.
Automaton deterministic(const Automaton& automaton, Effort& effort);
Automaton complement(const Automaton& automaton, Effort& effort);

}  // namespace lockstep::grammar
