// From an expression to an automaton, in two steps. The expression becomes a graph with forks and assertions. Then the
// graph is unfolded: a state is a node, what the lookbehinds would say of the last character, and the lookaheads that
// are still open, each as a state of a deterministic automaton for the rest of the text.
#include <algorithm>
#include <set>
#include <tuple>

#include "text/grammar/automata/automaton.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kLargestGraph = 400'000;
constexpr size_t kMostLookbehinds = 16;

bool is_lookbehind(const Expression& expression) {
  return expression.kind == Expression::Kind::kBehind || expression.kind == Expression::Kind::kNotBehind;
}

void collect_lookbehinds(const Expression& expression, std::vector<CharSet>& sets) {
  if (is_lookbehind(expression) && std::ranges::find(sets, expression.characters) == sets.end()) {
    if (sets.size() == kMostLookbehinds) fail("expected at most {} different lookbehinds", kMostLookbehinds);
    sets.push_back(expression.characters);
  }
  for (const Expression& part : expression.parts) collect_lookbehinds(part, sets);
}

bool holds_lookbehind(const Expression& expression) {
  return is_lookbehind(expression) || std::ranges::any_of(expression.parts, holds_lookbehind);
}

class Unfolder {
 public:
  Unfolder(const std::vector<CharSet>& lookbehinds, Effort& effort)
      : lookbehinds_(lookbehinds), effort_(effort), draft_(effort) {}

  // Bit i of `behind` says that the character before the text is in lookbehind i.
  Automaton unfold(const Expression& expression, bool any_text_follows, unsigned behind) {
    static const Expression any_text = Expression::any_text();
    nodes_.emplace_back();
    const int start = graph(expression, any_text_follows ? graph(any_text, kEnd) : kEnd);
    mark_nodes_that_look_back();
    visits_.assign(nodes_.size(), -1);
    promises_.number({});
    number(start, behind, 0);
    for (int index = 0; index < places_.size(); ++index) draft_.add(state_at(index));
    return draft_.finish();
  }

 private:
  using Kind = Expression::Kind;
  using Promises = std::set<std::pair<int, int>>;  // of each open lookahead, its automaton and state
  static constexpr int kEnd = 0;

  // A character or an assertion, and then `next`; or with neither, a fork.
  struct Node {
    const Expression* expression = nullptr;
    int next = -1;
    int other = -1;
    int set = -1;
    bool looks_back = false;  // before another character is read
    std::vector<int> twins;   // for each repetition that it is in an optional copy of, the same node in the last copy
  };
  struct Move {
    CharSet characters;
    unsigned behind;
    Promises promises;
  };
  struct NumberedMove {
    int set;
    unsigned behind;
    int promises;
  };

  int add(const Node& node) {
    effort_.spend(10);
    if (nodes_.size() == kLargestGraph)
      fail("it has more than {} parts once repetitions are spelled out", kLargestGraph);
    nodes_.push_back(node);
    return static_cast<int>(nodes_.size()) - 1;
  }

  int graph(const Expression& expression, int next) {
    effort_.spend(5);
    const std::vector<Expression>& parts = expression.parts;
    int first = -1;
    switch (expression.kind) {
      case Kind::kSequence:
        for (auto part = parts.rbegin(); part != parts.rend(); ++part) next = graph(*part, next);
        return next;
      case Kind::kChoice:
        for (const Expression& part : parts) first = add({.next = graph(part, next), .other = first});
        return first < 0 ? add({}) : first;
      case Kind::kRepeat:
        return repetition(parts[0], expression.repeats, next);
      case Kind::kCharacter:
        return add({.expression = &expression, .next = next, .set = draft_.set(expression.characters)});
      default:
        return add({.expression = &expression, .next = next, .looks_back = holds_lookbehind(expression)});
    }
  }

  int repetition(const Expression& part, Count count, int next) {
    int first = next;
    if (count.most == kUnbounded) {
      const int loop = add({.other = next});
      const int body = graph(part, loop);
      nodes_[loop].next = body;
      first = count.least > 0 ? body : loop;
      --count.least;
    } else {
      const auto last_copy = static_cast<int>(nodes_.size());
      for (int copy = count.least; copy < count.most; ++copy) {
        const auto begin = static_cast<int>(nodes_.size());
        first = add({.next = graph(part, first), .other = next});
        if (count.most - count.least == 1) break;
        effort_.spend(10 * (first - begin));
        for (int node = begin; node <= first; ++node) nodes_[node].twins.push_back(last_copy + node - begin);
      }
    }
    for (int copy = 0; copy < count.least; ++copy) first = graph(part, first);
    return first;
  }

  void mark_nodes_that_look_back() {
    const auto looks_back = [&](int node) { return node >= 0 && nodes_[node].looks_back; };
    for (bool changed = !lookbehinds_.empty(); std::exchange(changed, false);) {
      effort_.spend(nodes_.size());
      for (Node& node : nodes_) {
        if (node.looks_back || node.set >= 0 || !(looks_back(node.next) || looks_back(node.other))) continue;
        node.looks_back = changed = true;
      }
    }
  }

  int number(int node, unsigned behind, int promises) {
    return places_.number({node, nodes_[node].looks_back ? behind : 0, promises});
  }

  Automaton::State state_at(int index) {
    const auto [start, behind, first_promises] = places_[index];
    Automaton::State state{.rank = start};
    for (size_t level = 0; level < nodes_[start].twins.size(); ++level) {
      effort_.spend(50);
      state.families.push_back(families_.number({level, nodes_[start].twins[level], behind, first_promises}));
    }
    std::set<std::pair<int, int>> visited;  // with promises; those without are in `visits_`
    std::vector<std::pair<int, int>> open = {{start, first_promises}};
    while (!open.empty()) {
      const auto [at, promises] = open.back();
      open.pop_back();
      effort_.spend(promises == 0 ? 4 : 30);
      if (at < 0 || promises < 0) continue;
      if (promises == 0 ? std::exchange(visits_[at], index) == index : !visited.emplace(at, promises).second) continue;
      const Node& node = nodes_[at];
      if (at == kEnd) {
        state.accepting = state.accepting || may_end(promises_[promises]);
      } else if (node.set >= 0) {
        for (const NumberedMove& move : moves(node.set, promises)) {
          effort_.spend(30);
          state.edges.push_back({move.set, number(node.next, move.behind, move.promises)});
        }
      } else {
        open.emplace_back(node.other, promises);
        open.emplace_back(node.next,
                          node.expression != nullptr ? asserted(*node.expression, behind, promises) : promises);
      }
    }
    return state;
  }

  [[nodiscard]] bool may_end(const Promises& promises) const {
    return std::ranges::all_of(
        promises, [&](auto promise) { return lookaheads_[promise.first].states[promise.second].accepting; });
  }

  // The promises after an assertion, or -1 if it fails.
  int asserted(const Expression& assertion, unsigned behind, int promises) {
    if (is_lookbehind(assertion)) {
      const auto bit = std::ranges::find(lookbehinds_, assertion.characters) - lookbehinds_.begin();
      return (((behind >> bit) & 1U) != 0) == (assertion.kind == Kind::kBehind) ? promises : -1;
    }
    const int lookahead = lookahead_numbers_.number({&assertion, behind});
    if (lookahead == std::ssize(lookaheads_)) {
      const Automaton rest = Unfolder(lookbehinds_, effort_).unfold(assertion.parts[0], true, behind);
      lookaheads_.push_back(assertion.kind == Kind::kAhead ? deterministic(rest, effort_) : complement(rest, effort_));
    }
    if (lookaheads_[lookahead].empty()) return -1;
    Promises more = promises_[promises];
    effort_.spend(50 + 30 * more.size());
    promise(more, lookahead, 0);
    return promises_.number(std::move(more));
  }

  void promise(Promises& promises, int lookahead, int state) const {
    if (!lookaheads_[lookahead].takes_all(state)) promises.emplace(lookahead, state);
  }

  // Splits a set of characters by what they do to the lookbehinds and the promises.
  const std::vector<NumberedMove>& moves(int set, int promises) {
    const auto [entry, added] = moves_.try_emplace({set, promises});
    if (!added) return entry->second;
    std::vector<Move> pieces = {{draft_.characters(set), 0, {}}};
    for (const auto& [lookahead, state] : promises_[promises]) {
      const Automaton& automaton = lookaheads_[lookahead];
      for (const Move& piece : std::exchange(pieces, {})) {
        for (const Automaton::Edge& edge : automaton.states[state].edges) {
          if (keep(pieces, piece, automaton.sets[edge.set])) promise(pieces.back().promises, lookahead, edge.to);
        }
      }
    }
    for (size_t bit = 0; bit < lookbehinds_.size(); ++bit) {
      for (const Move& piece : std::exchange(pieces, {})) {
        keep(pieces, piece, ~lookbehinds_[bit]);
        if (keep(pieces, piece, lookbehinds_[bit])) pieces.back().behind |= 1U << bit;
      }
    }
    for (Move& piece : pieces) {
      if (piece.characters.empty()) continue;
      entry->second.push_back(
          {draft_.set(std::move(piece.characters)), piece.behind, promises_.number(std::move(piece.promises))});
    }
    return entry->second;
  }

  bool keep(std::vector<Move>& pieces, const Move& piece, const CharSet& within) {
    effort_.spend(50 + 30 * piece.promises.size() + 4 * (piece.characters.ranges().size() + within.ranges().size()));
    CharSet shared = piece.characters & within;
    if (shared.empty()) return false;
    pieces.push_back({std::move(shared), piece.behind, piece.promises});
    return true;
  }

  const std::vector<CharSet>& lookbehinds_;
  Effort& effort_;
  AutomatonDraft draft_;
  std::vector<Node> nodes_;
  std::vector<int> visits_;  // for each node, the last state that came by it
  Numbering<std::pair<const Expression*, unsigned>> lookahead_numbers_;
  std::vector<Automaton> lookaheads_;
  Numbering<Promises> promises_;
  Numbering<std::tuple<size_t, int, unsigned, int>> families_;
  Numbering<std::tuple<int, unsigned, int>> places_;
  std::map<std::pair<int, int>, std::vector<NumberedMove>> moves_;
};

}  // namespace

Automaton automaton_of(const Expression& expression, Effort& effort) {
  std::vector<CharSet> lookbehinds;
  collect_lookbehinds(expression, lookbehinds);
  return Unfolder(lookbehinds, effort).unfold(expression, false, 0);
}

}  // namespace lockstep::grammar
