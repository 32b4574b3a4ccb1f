#include "text/grammar/program.h"

#include <algorithm>

namespace lockstep::grammar {
namespace {

template <typename Rule>
int append_to_table(std::vector<Rule>& table, Rule rule) {
  table.push_back(std::move(rule));
  return static_cast<int>(table.size()) - 1;
}

}  // namespace

Choice::Choice(std::vector<Entry> unsorted, bool is_quoted) : entries(std::move(unsorted)), quoted(is_quoted) {
  std::ranges::sort(entries, {}, &Entry::text);
}

std::u32string as_bytes(std::string_view text) {
  std::u32string bytes;
  for (const unsigned char byte : text) bytes += byte;
  return bytes;
}

Option Program::add(Choice choice) { return {Option::Kind::kChoice, append_to_table(choices, std::move(choice))}; }
Option Program::add(TextUse text) { return {Option::Kind::kText, append_to_table(texts, std::move(text))}; }
Option Program::add(NumberRule number) { return {Option::Kind::kNumber, append_to_table(numbers, std::move(number))}; }
Option Program::add(ArrayRule array) { return {Option::Kind::kArray, append_to_table(arrays, std::move(array))}; }
Option Program::add(ObjectRule object) { return {Option::Kind::kObject, append_to_table(objects, std::move(object))}; }
int Program::add(Node node) { return append_to_table(nodes, std::move(node)); }

// Where a key can always go on, a named one is turned away at its end, and all objects share one language's masks.
int Program::add_keys(const ObjectRule& object, LanguagePtr language, Count length, Spelling spelling, Effort& effort) {
  auto rule = std::make_shared<TextRule>(language, length, effort);
  if (!rule->empty() && !rule->is_endless() && !object.named.empty()) {
    std::vector<std::string> names;
    names.reserve(object.named.size());
    for (const std::string& identity : object.named) names.push_back(identity.substr(1));
    const Automaton others = complement(automaton_of(names, effort), effort);
    language = std::make_shared<Language>(intersection(language->automaton, others, effort), effort);
    rule = std::make_shared<TextRule>(language, length, effort);
  }
  return rule->empty() ? kNone : add(TextUse{std::move(rule), spelling}).rule;
}

bool Program::is_heavy() const {
  constexpr size_t kFewOptions = 16;
  constexpr size_t kSmallLanguageBytes = 256 << 10;
  const auto is_large = [](const TextUse& text) {
    return text.rule->language().has_calls || text.rule->language().size_bytes() > kSmallLanguageBytes;
  };
  return std::ranges::any_of(nodes, [](const Node& node) { return node.options.size() > kFewOptions; }) ||
         std::ranges::any_of(objects, [](const ObjectRule& object) { return object.others.size() > kFewOptions; }) ||
         std::ranges::any_of(texts, is_large) || std::ranges::any_of(numbers, &NumberRule::is_slow);
}

size_t Program::size_bytes() const {
  size_t size = 100 * nodes.size() + 300 * (numbers.size() + arrays.size() + objects.size());
  for (const TextUse& text : texts) size += text.rule->size_bytes();
  for (const Choice& choice : choices) {
    for (const Choice::Entry& entry : choice.entries) size += 300 + 8 * entry.text.size();
  }
  return size;
}

const LanguagePtr& any_text() {
  static const LanguagePtr language = [] {
    Effort effort(kUnbounded);
    return std::make_shared<Language>(automaton_of(Expression::any_text(), effort), effort);
  }();
  return language;
}

LanguagePtr both_languages(const LanguagePtr& a, const LanguagePtr& b, Effort& effort) {
  if (a == any_text() || b == any_text()) return a == any_text() ? b : a;
  return std::make_shared<Language>(intersection(a->automaton, b->automaton, effort), effort);
}

}  // namespace lockstep::grammar
