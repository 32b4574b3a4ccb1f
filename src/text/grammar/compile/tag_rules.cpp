// Between tags a string stands as it is, and any other value as JSON. The rules leave out the strings that the reader
// of calls would cut short or take for another type, so that what it hands on is what the grammar saw.
#include "text/grammar/compile/tag_rules.h"

#include <mutex>

#include "text/grammar/automata/pattern.h"
#include "text/json_text.h"
#include "text/reply/argument_writer.h"

namespace lockstep::grammar {
namespace {

// A closing tag with a line to itself and a tag on the next is taken as meant, even where the call cannot end yet. If
// it could pass for text, a call that lacks an argument would go on inside this one.
constexpr std::string_view kValueEnds =
    R"((^|\n)(</parameter>\n<|<parameter=)|</parameter>?\s*(<parameter=|</function>|</?tool_call>|<function=)|)"
    R"(</function>\s*(</?tool_call>|<function=)|<function=[^<>]*>\s*(<parameter=|</function>))";

// The strings that are read back as strings, by a reader that would sooner see the types in `rivals`.
const LanguagePtr& parameter_strings(unsigned rivals) {
  static const std::vector<std::pair<unsigned, std::string_view>> kLooks = {
      {kJsonNull, "null|None"},
      {kJsonBoolean, "[Tt]rue|[Ff]alse"},
      {kJsonInteger, "-?(0|[1-9][0-9]*)"},
      {kJsonFraction, R"(-?(0|[1-9][0-9]*)(\.[0-9]+|(\.[0-9]+)?[eE][-+]?[0-9]+))"},
      {kJsonArray, R"((?s:\[.*\]))"},
      {kJsonObject, R"((?s:\{.*\}))"}};
  static std::mutex mutex;
  static std::map<unsigned, LanguagePtr> built;
  const std::scoped_lock lock(mutex);
  LanguagePtr& language = built[rivals];
  if (language) return language;
  std::string barred(kValueEnds);
  for (const auto& [type, look] : kLooks) {
    if ((rivals & type) != 0) barred += fmt::format(R"(|^({})\z)", look);
  }
  Effort effort(kUnbounded);
  return language =
             std::make_shared<Language>(complement(searched_matches(barred, Reading::kWide, effort), effort), effort);
}

const LanguagePtr& parameter_names() {
  static const LanguagePtr language = [] {
    Effort effort(kUnbounded);
    return std::make_shared<Language>(whole_matches(R"([^\s<>"]([^<>\n]*[^\s<>"])*)", effort), effort);
  }();
  return language;
}

// The reader's types of which the schema has every value.
unsigned harmless_types(unsigned certain) {
  static const std::vector<std::pair<unsigned, unsigned>> kSame = {{kNull, kJsonNull},       {kBoolean, kJsonBoolean},
                                                                   {kInteger, kJsonInteger}, {kNumber, kJsonFraction},
                                                                   {kArray, kJsonArray},     {kObject, kJsonObject}};
  unsigned types = kJsonString;
  for (const auto& [ours, theirs] : kSame) types |= (certain & ours) == ours ? theirs : 0;
  return types;
}

class TagWriter {
 public:
  TagWriter(Program& program, const Tool& tool, const Schema& schema, Effort& effort)
      : program_(program), tool_(tool), schema_(schema), effort_(effort), types_({tool}) {}

  int write(int node) {
    Node arguments;
    for (const Option option : std::vector(program_.nodes[node].options)) {
      if (option.kind == Option::Kind::kObject) arguments.options.push_back(in_tags(program_.objects[option.rule]));
    }
    return program_.add(std::move(arguments));
  }

 private:
  Option in_tags(ObjectRule object) {
    object.in_tags = true;
    std::vector<Choice::Entry> names;
    for (const auto& [name, node, required] : object.properties) {
      effort_.spend(500 + 20 * name.size());
      const int value = parameter_names()->contains(name, effort_) ? value_node(node, name) : kNone;
      if (value == kNone) {
        throw Error(schema_.refusal("properties", schema_.root(),
                                    fmt::format("a call's tags cannot hold {}", json_quoted(name))));
      }
      names.push_back({as_bytes(name + '>'), string_identity(name), value, required});
    }
    object.names = program_.add(Choice(std::move(names), false)).rule;
    for (const auto& [text, node] : std::exchange(object.others, {})) {
      const std::shared_ptr<const TextRule> keys = program_.texts[text].rule;
      const LanguagePtr language = both_languages(keys->shared_language(), parameter_names(), effort_);
      const ObjectRule::OtherKeys others{
          program_.add_keys(object, language, keys->length(), Spelling::kTagName, effort_),
          value_node(node, "<other>")};
      if (others.text != kNone && others.node != kNone) object.others.push_back(others);
    }
    return program_.add(std::move(object));
  }

  int value_node(int node, const std::string& name) {
    const unsigned rivals = types_.of(tool_.name, name) & ~harmless_types(program_.nodes[node].certain);
    const auto [entry, added] = values_.try_emplace({node, rivals}, kNone);
    if (!added) return entry->second;
    Node value;
    for (const Option option : program_.nodes[node].options) {
      if (option.kind == Option::Kind::kChoice) {
        std::vector<Choice::Entry> entries = bare_entries(program_.choices[option.rule], rivals);
        if (!entries.empty()) value.options.push_back(program_.add(Choice(std::move(entries), false)));
      } else if (option.kind == Option::Kind::kText) {
        const TextRule& quoted = *program_.texts[option.rule].rule;
        const LanguagePtr language = both_languages(quoted.shared_language(), parameter_strings(rivals), effort_);
        auto bare = std::make_shared<TextRule>(language, quoted.length(), effort_);
        if (!bare->empty()) value.options.push_back(program_.add(TextUse{std::move(bare), Spelling::kParameter}));
      } else {
        value.options.push_back(option);
      }
    }
    return entry->second = value.options.empty() ? kNone : program_.add(std::move(value));
  }

  // Some templates show models Python's spellings.
  std::vector<Choice::Entry> bare_entries(const Choice& choice, unsigned rivals) {
    static const std::map<std::string, std::string> kPython = {{"null", "None"}, {"true", "True"}, {"false", "False"}};
    std::vector<Choice::Entry> entries;
    for (const Choice::Entry& entry : choice.entries) {
      effort_.spend(300 + 20 * entry.text.size());
      const std::string text = entry.identity.substr(1);
      if (!choice.quoted) entries.push_back(entry);
      if (kPython.contains(entry.identity)) entries.push_back({as_bytes(kPython.at(entry.identity)), entry.identity});
      if (choice.quoted && parameter_strings(rivals)->contains(text, effort_))
        entries.push_back({as_bytes(text), entry.identity});
    }
    return entries;
  }

  Program& program_;
  const Tool& tool_;
  const Schema& schema_;
  Effort& effort_;
  ParameterTypes types_;
  std::map<std::pair<int, unsigned>, int> values_;
};

}  // namespace

int add_tag_rules(Program& program, int node, const Tool& tool, const Schema& schema, Effort& effort) {
  return TagWriter(program, tool, schema, effort).write(node);
}

}  // namespace lockstep::grammar
