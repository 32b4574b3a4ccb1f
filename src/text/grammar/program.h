// What a grammar is compiled to: tables of rules that name each other by index. Every rule that can be reached has a
// value, so a reply that follows them can always be finished.
#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "text/chat/conversation.h"
#include "text/grammar/automata/text_rule.h"
#include "text/grammar/schema/number_rule.h"

namespace lockstep::grammar {

inline constexpr int kNone = -1;

// How a text is written, and what ends it.
enum class Spelling : uint8_t {
  kJson,       // with escapes, up to a quote
  kParameter,  // as it is, up to any line break
  kTagName,    // as it is, up to >
  kAnswer,     // as it is, up to the end of the reply
};

inline int closing_mark(Spelling spelling) {
  return spelling == Spelling::kJson ? '"' : spelling == Spelling::kTagName ? '>' : kNone;
}

inline constexpr std::string_view kParameterEnd = "\n</parameter>\n";

struct TextUse {
  std::shared_ptr<const TextRule> rule;
  Spelling spelling = Spelling::kJson;
};

// One of a list of texts.
struct Choice {
  struct Entry {
    std::u32string text;   // characters if the choice is quoted, and bytes if not
    std::string identity;  // of the value or key
    int node = kNone;      // of what follows a key or the name of a tool
    bool required = false;
  };

  Choice(std::vector<Entry> unsorted, bool is_quoted);

  std::vector<Entry> entries;  // by text
  bool quoted;                 // it is the inside of a JSON string, and a quote ends it
};

std::u32string as_bytes(std::string_view text);

struct Option {
  enum class Kind : uint8_t { kChoice, kText, kNumber, kArray, kObject };
  Kind kind;
  int rule;

  auto operator<=>(const Option&) const = default;
};

// The values that may stand in one place.
struct Node {
  std::vector<Option> options;
  unsigned certain = 0;  // the types of which it has every value
};

struct ArrayRule {
  Count count;
  std::vector<int> prefix;
  int item = kNone;
  bool unique = false;
  // With `contains`, an item is a match, or else an `item`.
  int match = kNone;
  Count matches;
};

struct ObjectRule {
  struct Property {
    std::string name;
    int node;
    bool required;
  };
  struct OtherKeys {
    int text;
    int node;
  };

  Count count;
  std::vector<Property> properties;
  std::vector<OtherKeys> others;
  std::unordered_set<std::string> named;  // the identities that no other key may have
  int required = 0;
  int names = kNone;     // the choice of the properties
  bool in_tags = false;  // it is the arguments of a call in the XML form
};

struct ReplyRule {
  int json_answer = kNone;
  int plain_answer = kNone;
  bool has_prose = false;
  int call_heads = kNone;                                 // a choice of what follows <tool_call>, up to the arguments
  std::map<std::string, int, std::less<>> function_tags;  // these open a call in prose, at the start of a line
  CallForm call_form = CallForm::kXml;
  bool single_call = false;
};

struct Program {
  std::vector<Node> nodes;
  std::vector<Choice> choices;
  std::vector<TextUse> texts;
  std::vector<NumberRule> numbers;
  std::vector<ArrayRule> arrays;
  std::vector<ObjectRule> objects;
  ReplyRule reply;

  Option add(Choice choice);
  Option add(TextUse text);
  Option add(NumberRule number);
  Option add(ArrayRule array);
  Option add(ObjectRule object);
  int add(Node node);
  // The other keys of `object` that are in a language. kNone if there are none.
  int add_keys(const ObjectRule& object, LanguagePtr language, Count length, Spelling spelling, Effort& effort);

  // Whether one byte may cost a matcher far more than it usually does.
  [[nodiscard]] bool is_heavy() const;
  [[nodiscard]] size_t size_bytes() const;
};

const LanguagePtr& any_text();
LanguagePtr both_languages(const LanguagePtr& a, const LanguagePtr& b, Effort& effort);

}  // namespace lockstep::grammar
