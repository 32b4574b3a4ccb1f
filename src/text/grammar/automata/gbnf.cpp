// A rule is a regular expression in which other rules stand as characters past Unicode's. Their edges become calls.
#include "text/grammar/automata/gbnf.h"

#include <cctype>
#include <optional>

#include "text/grammar/automata/cursor.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kLongestGbnf = 256 << 10;
constexpr char32_t kFirstRule = kLastCharacter + 2;  // a gap keeps it out of ranges of characters

class GbnfReader {
 public:
  explicit GbnfReader(std::string_view source) : cursor_{source} {
    names.number("root");
    for (skip_space(); !cursor_.rest.empty();) {
      const std::string name = take_name();
      if (name.empty()) cursor_.expect("the name of a rule");
      cursor_.expect("::=");
      const int rule = names.number(name);
      if (!rules.emplace(rule, choice(0)).second) fail("the rule {} is defined twice", name);
    }
  }

  Numbering<std::string> names;
  std::map<int, Expression> rules;

 private:
  using Kind = Expression::Kind;

  void skip_space() {
    std::string_view& rest = cursor_.rest;
    for (rest = trim_start(rest); rest.starts_with('#'); rest = trim_start(rest)) {
      rest.remove_prefix(std::min(rest.find('\n'), rest.size()));
    }
  }

  std::string take_name() {
    std::string name;
    for (const unsigned char byte : cursor_.rest) {
      if (std::isalnum(byte) == 0 && byte != '-' && byte != '_') break;
      name += static_cast<char>(byte);
    }
    cursor_.rest.remove_prefix(name.size());
    skip_space();
    return name;
  }

  bool at_end_of_sequence() {
    skip_space();
    const Cursor here = cursor_;
    const bool at_next_rule = !take_name().empty() && cursor_.take("::=");
    cursor_ = here;
    return at_next_rule || here.rest.empty() || here.rest[0] == '|' || here.rest[0] == ')';
  }

  Expression choice(int depth) {
    if (depth > kDeepestGroup) fail("expected groups at most {} deep", kDeepestGroup);
    Expression options{Kind::kChoice};
    do {
      Expression& sequence = options.parts.emplace_back();
      while (!at_end_of_sequence()) {
        Expression part = atom(depth);
        skip_space();
        if (const auto count = cursor_.repeats()) part = Expression::around(Kind::kRepeat, std::move(part), *count);
        sequence.parts.push_back(std::move(part));
      }
    } while (cursor_.take("|"));
    return options;
  }

  Expression atom(int depth) {
    Expression part;
    if (cursor_.take("(")) {
      part = choice(depth + 1);
      cursor_.expect(")");
    } else if (cursor_.take("\"")) {
      while (!cursor_.take("\"")) {
        const char32_t code = character();
        part.parts.push_back(Expression::one_of({code, code}));
      }
    } else if (cursor_.take("[")) {
      part = Expression::one_of(bracketed());
    } else if (cursor_.take(".")) {
      part = Expression::one_of(CharSet::all());
    } else {
      const std::string name = take_name();
      if (name.empty()) cursor_.expect("a string, a class, a group or the name of a rule");
      const char32_t code = kFirstRule + names.number(name);
      part = Expression::one_of({code, code});
    }
    return part;
  }

  CharSet bracketed() {
    const bool negated = cursor_.take("^");
    std::vector<CharRange> ranges;
    while (!cursor_.take("]")) {
      const char32_t first = character();
      ranges.push_back({first, !cursor_.rest.starts_with("-]") && cursor_.take("-") ? character() : first});
    }
    const CharSet listed(std::move(ranges));
    return negated ? ~listed : listed;
  }

  char32_t character() {
    if (!cursor_.take("\\")) return cursor_.character();
    const char32_t letter = cursor_.character();
    if (letter == 'x' || letter == 'u' || letter == 'U')
      return cursor_.hexadecimal(letter == 'x' ? 2 : letter == 'u' ? 4 : 8);
    if (letter == 'n' || letter == 'r' || letter == 't') return letter == 'n' ? '\n' : letter == 'r' ? '\r' : '\t';
    if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) {
      fail("the escape \\{} is not known", static_cast<char>(letter));
    }
    return letter;
  }

  Cursor cursor_;
};

// Appends a rule's states. Until all rules have theirs, a call names a rule.
void append_rule(Automaton& whole, const Automaton& rule, Numbering<CharSet>& sets, Effort& effort) {
  const int first = static_cast<int>(whole.states.size());
  for (const Automaton::State& source : rule.states) {
    Automaton::State& state = whole.states.emplace_back(Automaton::State{.accepting = source.accepting});
    for (const Automaton::Edge& edge : source.edges) {
      effort.spend(60 + 4 * rule.sets[edge.set].ranges().size());
      CharSet characters = rule.sets[edge.set] & CharSet::all();
      if (!characters.empty()) state.edges.push_back({sets.number(std::move(characters)), first + edge.to});
      for (const CharRange& range : rule.sets[edge.set].ranges()) {
        for (char32_t code = std::max(range.first, kFirstRule); code <= range.last; ++code) {
          effort.spend(10);
          state.calls.push_back({static_cast<int>(code - kFirstRule), first + edge.to});
        }
      }
    }
  }
}

std::vector<bool> states_that_can_end(const Automaton& automaton, Effort& effort) {
  std::vector<bool> ends(automaton.states.size());
  const auto edge_ends = [&](const Automaton::Edge& edge) -> bool { return ends[edge.to]; };
  const auto call_ends = [&](const Automaton::Call& call) { return ends[call.callee] && ends[call.to]; };
  for (bool changed = true; std::exchange(changed, false);) {
    for (size_t index = ends.size(); index-- > 0;) {
      const Automaton::State& state = automaton.states[index];
      effort.spend(ends[index] ? 1 : 2 + state.edges.size() + state.calls.size());
      if (ends[index]) continue;
      ends[index] =
          state.accepting || std::ranges::any_of(state.edges, edge_ends) || std::ranges::any_of(state.calls, call_ends);
      changed = changed || ends[index];
    }
  }
  return ends;
}

}  // namespace

LanguagePtr gbnf_language(std::string_view source, Effort& effort) {
  if (source.size() > kLongestGbnf) fail("expected at most {} bytes, found {}", kLongestGbnf, source.size());
  const GbnfReader reader(source);
  Automaton whole;
  Numbering<CharSet> sets;
  std::vector<int> starts;
  for (int rule = 0; rule < reader.names.size(); ++rule) {
    if (!reader.rules.contains(rule)) fail("the rule {} is not defined", reader.names[rule]);
    starts.push_back(static_cast<int>(whole.states.size()));
    append_rule(whole, automaton_of(reader.rules.at(rule), effort), sets, effort);
    if (starts.back() == std::ssize(whole.states)) fail("no text fits the rule {}", reader.names[rule]);
  }
  for (int set = 0; set < sets.size(); ++set) whole.sets.push_back(sets[set]);
  for (Automaton::State& state : whole.states) {
    for (Automaton::Call& call : state.calls) call.callee = starts[call.callee];
  }
  const std::vector<bool> ends = states_that_can_end(whole, effort);
  auto language = std::make_shared<const Language>(std::move(whole), effort);
  for (int rule = 0; rule < reader.names.size(); ++rule) {
    if (!ends[starts[rule]]) fail("the rule {} never ends", reader.names[rule]);
    try {
      Runner(*language, effort).start(starts[rule]);
    } catch (const TooMuchWork& error) {
      fail("the rule {}: {}", reader.names[rule], error.what());
    }
  }
  return language;
}

}  // namespace lockstep::grammar
