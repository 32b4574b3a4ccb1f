#include "text/grammar/automata/pattern.h"

#include <cctype>
#include <optional>

#include "text/grammar/automata/cursor.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kLongestPattern = 16384;

// A class of characters as each language has it.
struct Dialects {
  CharSet ecma;
  CharSet python;

  Dialects operator~() const { return {~ecma, ~python}; }
};

class PatternReader {
 public:
  PatternReader(std::string_view pattern, Reading reading, Effort& effort)
      : cursor_{pattern}, mode_{.narrow = reading == Reading::kNarrow}, effort_(effort) {
    if (pattern.size() > kLongestPattern) fail("expected at most {} bytes, found {}", kLongestPattern, pattern.size());
  }

  Expression read() {
    Expression whole = choice(0);
    if (!cursor_.rest.empty()) fail("a ) closes no group");
    return whole;
  }

 private:
  using Kind = Expression::Kind;

  struct Mode {
    bool narrow = true;
    bool any_case = false;
    bool dot_is_all = false;
    bool lines = false;
  };

  Expression choice(int depth) {
    if (depth > kDeepestGroup) fail("expected groups at most {} deep", kDeepestGroup);
    Expression options{Kind::kChoice};
    do {
      Expression& sequence = options.parts.emplace_back();
      while (!cursor_.rest.empty() && cursor_.rest[0] != '|' && cursor_.rest[0] != ')') {
        sequence.parts.push_back(repeated(atom(depth)));
      }
    } while (cursor_.take("|"));
    return options;
  }

  Expression repeated(Expression part) {
    const std::optional<Count> count = cursor_.repeats();
    if (!count) return part;
    cursor_.take("?");  // laziness does not change what matches
    if (cursor_.rest.starts_with('+')) fail("possessive repetition is not served");
    return Expression::around(Kind::kRepeat, std::move(part), *count);
  }

  Expression atom(int depth) {
    if (cursor_.repeats()) fail("a repetition has nothing to repeat");
    if (cursor_.take("(")) return group(depth);
    if (cursor_.take("[")) return settled(bracketed());
    if (cursor_.take(".")) return settled(dot());
    if (cursor_.take("^")) return {Kind::kNotBehind, {}, mode_.lines ? ~CharSet('\n', '\n') : CharSet::all()};
    if (cursor_.take("$")) return dollar();
    if (cursor_.take("\\A")) return {Kind::kNotBehind, {}, CharSet::all()};
    if (cursor_.take("\\Z") || cursor_.take("\\z")) return not_before(CharSet::all());
    if (cursor_.take("\\b")) return boundary(true);
    if (cursor_.take("\\B")) return boundary(false);
    if (const std::optional<Dialects> named = named_class()) return settled(*named);
    const char32_t code = single_character();
    return settled(cased({code, code}));
  }

  Expression group(int depth) {
    const Mode outer = mode_;
    Kind kind = Kind::kSequence;
    if (cursor_.take("?=")) {
      kind = Kind::kAhead;
    } else if (cursor_.take("?!")) {
      kind = Kind::kNotAhead;
    } else if (cursor_.take("?<=")) {
      kind = Kind::kBehind;
    } else if (cursor_.take("?<!")) {
      kind = Kind::kNotBehind;
    } else if (cursor_.take("?<") || cursor_.take("?P<")) {
      cursor_.up_to(">");
    } else if (cursor_.take("?") && !flags_open_a_group()) {
      return {};
    }
    if (kind == Kind::kNotAhead || kind == Kind::kNotBehind) mode_.narrow = !mode_.narrow;
    Expression inside = choice(depth + 1);
    cursor_.expect(")");
    mode_ = outer;
    if (kind != Kind::kBehind && kind != Kind::kNotBehind) return Expression::around(kind, std::move(inside));
    const std::vector<Expression>& sequence = inside.parts[0].parts;
    if (inside.parts.size() != 1 || sequence.size() != 1 || sequence[0].kind != Kind::kCharacter) {
      fail("a lookbehind is served only for one character");
    }
    return {kind, {}, sequence[0].characters};
  }

  bool flags_open_a_group() {
    for (bool on = true;;) {
      const char32_t flag = cursor_.character();
      if (flag == ':' || flag == ')') return flag == ':';
      if (flag == '-') on = false;
      if (flag == 'i') mode_.any_case = on;
      if (flag == 's') mode_.dot_is_all = on;
      if (flag == 'm') mode_.lines = on;
      if (std::u32string_view(U"-ismu").find(flag) == std::u32string_view::npos) {
        fail("of the groups that start with (? only names, lookaround and the flags i, m, s and u are served");
      }
    }
  }

  static Expression not_before(CharSet characters) {
    return Expression::around(Kind::kNotAhead, Expression::one_of(std::move(characters)));
  }

  // Python's also matches before a last line break.
  [[nodiscard]] Expression dollar() const {
    if (mode_.lines) return not_before(~CharSet('\n', '\n'));
    if (mode_.narrow) return not_before(CharSet::all());
    const Expression line_break = Expression::around(Kind::kRepeat, Expression::literal("\n"), {0, 1});
    return Expression::around(Kind::kAhead, {Kind::kSequence, {line_break, not_before(CharSet::all())}});
  }

  Expression boundary(bool sides_differ) {
    const Dialects word = word_class();
    const CharSet& is = mode_.narrow ? word.ecma : word.python;
    const CharSet& is_not = mode_.narrow ? word.python : word.ecma;
    const Expression word_before{Kind::kBehind, {}, is};
    const Expression none_before{Kind::kNotBehind, {}, is_not};
    const Expression word_after = Expression::around(Kind::kAhead, Expression::one_of(is));
    const Expression none_after = not_before(is_not);
    return {Kind::kChoice,
            {{Kind::kSequence, {word_before, sides_differ ? none_after : word_after}},
             {Kind::kSequence, {none_before, sides_differ ? word_after : none_after}}}};
  }

  [[nodiscard]] Dialects dot() const {
    if (mode_.dot_is_all) return {CharSet::all(), CharSet::all()};
    return ~Dialects{CharSet({{'\n', '\n'}, {'\r', '\r'}, {0x2028, 0x2029}}), {'\n', '\n'}};
  }

  Dialects bracketed() {
    const bool negated = cursor_.take("^");
    std::vector<CharRange> ranges;
    Dialects all;
    // A ] that comes first is a member, unless no other would close the class.
    if (cursor_.rest.starts_with(']') && cursor_.rest.find(']', 1) != std::string_view::npos && cursor_.take("]")) {
      ranges.push_back({']', ']'});
    }
    while (!cursor_.take("]")) {
      if (cursor_.rest.starts_with("[:") && cursor_.rest.find(":]", 2) != std::string_view::npos) {
        fail("POSIX classes are not served");
      }
      if (const std::optional<Dialects> named = named_class()) {
        all = {all.ecma | named->ecma, all.python | named->python};
        continue;
      }
      const char32_t first = single_character();
      const char32_t last = takes_range_dash() ? single_character() : first;
      if (last < first) fail("a range of characters runs backwards");
      ranges.push_back({first, last});
    }
    const Dialects listed = cased(CharSet(std::move(ranges)));
    all = {all.ecma | listed.ecma, all.python | listed.python};
    return negated ? ~all : all;
  }

  bool takes_range_dash() {
    const std::string_view rest = cursor_.rest;
    const bool before_class = rest.size() > 2 && rest[1] == '\\' && is_class_letter(rest[2]);
    return !rest.starts_with("-]") && !before_class && cursor_.take("-");
  }

  static bool is_class_letter(char letter) { return std::string_view("dDwWsSpP").find(letter) != std::string::npos; }

  std::optional<Dialects> named_class() {
    if (cursor_.rest.size() < 2 || cursor_.rest[0] != '\\' || !is_class_letter(cursor_.rest[1])) return std::nullopt;
    const char letter = cursor_.rest[1];
    cursor_.rest.remove_prefix(2);
    Dialects named;
    if (letter == 'd' || letter == 'D') named = {{'0', '9'}, in_some_version("Nd")};
    if (letter == 'w' || letter == 'W') named = word_class();
    if (letter == 's' || letter == 'S') named = space_class();
    if (letter == 'p' || letter == 'P') {
      std::string name;
      if (cursor_.take("{")) {
        name = cursor_.up_to("}");
      } else {
        append_utf8(name, cursor_.character());
      }
      named = {with_property(name, effort_), in_some_version(name)};
    }
    effort_.spend(40 * named.python.ranges().size());
    return letter < 'a' ? ~named : named;
  }

  // A later Unicode may give the property to characters that have none yet.
  CharSet in_some_version(std::string_view property) {
    return with_property(property, effort_) | with_property("Cn", effort_);
  }

  Dialects word_class() {
    if (!word_) {
      const CharSet wide = in_some_version("Xan") | with_property("M", effort_) | with_property("Pc", effort_);
      word_ = {CharSet({{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}}), wide};
    }
    effort_.spend(10 * word_->python.ranges().size());
    return *word_;
  }

  static Dialects space_class() {
    const CharSet shared({{'\t', '\r'},
                          {' ', ' '},
                          {0xA0, 0xA0},
                          {0x1680, 0x1680},
                          {0x2000, 0x200A},
                          {0x2028, 0x2029},
                          {0x202F, 0x202F},
                          {0x205F, 0x205F},
                          {0x3000, 0x3000}});
    return {shared | CharSet(0xFEFF, 0xFEFF), shared | CharSet(0x1C, 0x1F) | CharSet(0x85, 0x85)};
  }

  char32_t single_character() {
    if (!cursor_.take("\\")) return cursor_.character();
    const char32_t letter = cursor_.character();
    if (const size_t named = std::u32string_view(U"abfnrtv").find(letter); named != std::string::npos) {
      return U"\a\b\f\n\r\t\v"[named];
    }
    if ((letter == 'x' || letter == 'u') && cursor_.take("{")) {
      const std::string_view digits = cursor_.up_to("}");
      return Cursor{digits}.hexadecimal(digits.size());
    }
    if (letter == 'x') return cursor_.hexadecimal(2);
    if (letter == 'U') return cursor_.hexadecimal(8);
    if (letter == 'c') return cursor_.character() % 32;
    if (letter == 'u') return utf16_character();
    if (letter == '0' && !Cursor(cursor_).number()) return 0;
    if ((letter >= '1' && letter <= '9') || letter == 'k') fail("backreferences are not served");
    if (letter < 0x80 && std::isalnum(static_cast<int>(letter)) != 0) {
      fail("the escape \\{} is not served", static_cast<char>(letter));
    }
    return letter;
  }

  char32_t utf16_character() {
    const char32_t high = cursor_.hexadecimal(4);
    Cursor ahead = cursor_;
    if ((high & 0xFC00) != 0xD800 || !ahead.take("\\u")) return high;
    const char32_t low = ahead.hexadecimal(4);
    if ((low & 0xFC00) != 0xDC00) return high;
    cursor_ = ahead;
    return 0x10000 + ((high & 0x3FF) << 10) + (low & 0x3FF);
  }

  Dialects cased(const CharSet& characters) {
    const CharSet all = mode_.any_case ? in_either_case(characters, effort_) : characters;
    return {all, all};
  }

  [[nodiscard]] Expression settled(const Dialects& set) const {
    return Expression::one_of(mode_.narrow ? set.ecma & set.python : set.ecma | set.python);
  }

  Cursor cursor_;
  Mode mode_;
  Effort& effort_;
  std::optional<Dialects> word_;
};

}  // namespace

Automaton whole_matches(std::string_view pattern, Effort& effort) {
  return automaton_of(PatternReader(pattern, Reading::kNarrow, effort).read(), effort);
}

Automaton searched_matches(std::string_view pattern, Reading reading, Effort& effort) {
  Expression search{Expression::Kind::kSequence, {Expression::any_text(), {}, Expression::any_text()}};
  search.parts[1] = PatternReader(pattern, reading, effort).read();
  return automaton_of(search, effort);
}

}  // namespace lockstep::grammar
