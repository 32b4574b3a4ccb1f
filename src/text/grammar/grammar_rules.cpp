#include "text/grammar/grammar_rules.h"

#include <utf8proc.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kLongestPattern = 16384;
constexpr int kDeepestPattern = 100;
constexpr int kMostRepetitions = 1000;  // compiling is quadratic in them
constexpr size_t kUnbounded = INT32_MAX;

struct PatternUse {
  bool searches;  // as in a schema, where a pattern with one anchor says nothing of the other end
  bool one_line;
};

// The pattern in ASCII and with no anchors, which is the form that XGrammar keeps within a JSON string.
std::string plain_pattern(std::string_view pattern, PatternUse use) {
  if (pattern.size() > kLongestPattern) fail("expected at most {} bytes, found {}", kLongestPattern, pattern.size());
  const std::string_view flags = pattern.starts_with("(?i)") ? "(?i)" : "";
  pattern.remove_prefix(flags.size());
  std::string plain;
  std::string option;
  bool starts = false;
  bool ends = false;
  const auto end_option = [&] {
    if (use.searches && starts != ends) option.insert(starts ? option.size() : 0, "[^\\n]*");
    plain += std::exchange(option, "");
    starts = ends = false;
  };
  int depth = 0;
  int repetitions = 0;
  bool in_class = false;
  for (size_t at = 0; at < pattern.size();) {
    const std::string_view rest = pattern.substr(at);
    const bool escaped = rest.size() > 1 && rest[0] == '\\';
    const std::string_view body = rest.substr(escaped ? 1 : 0);
    int32_t letter = 0;
    const auto size = utf8proc_iterate(reinterpret_cast<const uint8_t*>(body.data()), std::ssize(body), &letter);
    if (size < 0) fail("expected UTF-8");
    at += size + (escaped ? 1 : 0);
    if (letter < ' ' || letter > '~') {
      option += letter > 0xFFFF ? fmt::format("\\u{{{:x}}}", letter) : fmt::format("\\u{:04x}", letter);
    } else if (escaped || in_class) {
      option += rest.substr(0, escaped ? 2 : 1);
      in_class = in_class && (escaped || letter != ']');
    } else if (rest.starts_with("[^") && use.one_line) {
      option += rest.starts_with("[^-") ? "[^\\n\\" : "[^\\n";
      in_class = true;
      ++at;
    } else if (letter == '.') {
      option += "[^\\n]";
    } else if (letter == '^' && depth == 0 && option.empty()) {
      starts = true;
    } else if (letter == '$' && depth == 0 && (rest.size() == 1 || rest[1] == '|')) {
      ends = true;
    } else if (letter == '|' && depth == 0) {
      end_option();
      plain += '|';
    } else {
      option += static_cast<char>(letter);
      in_class = letter == '[';
      if (std::string_view("*+?{").find(body[0]) != std::string_view::npos && ++repetitions > kMostRepetitions) {
        fail("expected at most {} repetitions", kMostRepetitions);
      }
      depth += (letter == '(' ? 1 : 0) - (letter == ')' ? 1 : 0);
      if (depth < 0 || depth > kDeepestPattern) fail("expected paired groups, at most {} deep", kDeepestPattern);
    }
  }
  end_option();
  return fmt::format("{}(?:{})", flags, plain);
}

std::string regex_call(const std::string& pattern) { return fmt::format("Regex({})", Json(pattern).dump()); }

struct Lengths {
  size_t least;
  size_t most;
};

Lengths lengths_of(const Json& schema) {
  return {schema.value("minLength", size_t{0}), std::min(schema.value("maxLength", kUnbounded), kUnbounded)};
}

// XGrammar has two ways to bound a string. It counts a class of characters at no cost, but then no escape can be
// written. Or it gives any pattern a budget, which costs milliseconds a mask in the last tokens before the
// limit. A short string would spend all its time there.
bool is_counted(Lengths lengths) {
  constexpr size_t kShortString = 32;
  constexpr size_t kMostSpelledUnits = 8;  // each takes a pass over the vocabulary to compile
  return lengths.most <= kShortString || lengths.least > kMostSpelledUnits;
}

// `unit` matches at least one character. One that starts within the budget may pass it by `overrun`.
std::string budgeted_rule(const std::string& name, Lengths lengths, std::string_view unit, size_t overrun) {
  const std::string budget = lengths.most == kUnbounded ? "" : fmt::format("[max_chars={}]", lengths.most - overrun);
  return fmt::format("{}{} ::= {}", name, budget, regex_call(fmt::format("({}){{{},}}", unit, lengths.least)));
}

constexpr std::string_view kJsonUnit =
    R"([^"\\\x00-\x1f]|\\["\\/bfnrt]|\\u([0-9a-cA-CefEF][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})";
constexpr std::string_view kRawUnit = R"([^<]|<{1,8}([^/<]|/([^p<]|p([^a<]|a[^r<]))))";  // never "</par"
constexpr size_t kRawOverrun = 11;

// Puts `rule(name)` in place of each rule that has this body.
template <typename Rule>
void replace_rules(std::string& rules, const std::string& body, Rule rule) {
  const std::string tail = fmt::format(" ::= {}\n", body);
  for (size_t at = rules.find(tail); at != std::string::npos; at = rules.find(tail)) {
    const size_t line = rules.rfind('\n', at) + 1;
    rules.replace(line, at + tail.size() - 1 - line, rule(rules.substr(line, at - line)));
  }
}

// Rewrites the patterns, and gives each string that needs a budget a stand-in pattern whose rule can be found.
void mark_strings(Json& node, std::vector<Lengths>& marked) {
  if (!node.is_object()) return;
  if (node.contains("pattern")) node["pattern"] = plain_pattern(node["pattern"].get<std::string>(), {true, false});
  if ((node.contains("minLength") || node.contains("maxLength")) && !is_counted(lengths_of(node))) {
    marked.push_back(lengths_of(node));
    node.erase("minLength");
    node.erase("maxLength");
    node["pattern"] = fmt::format("marked{}", marked.size() - 1);
  }
  for (const char* keyword : {"items", "additionalProperties", "propertyNames"}) {
    if (node.contains(keyword)) mark_strings(node[keyword], marked);
  }
  for (const char* keyword : {"properties", "prefixItems", "anyOf", "$defs"}) {
    if (!node.contains(keyword)) continue;
    for (Json& child : node[keyword]) mark_strings(child, marked);
  }
}

}  // namespace

std::string regex_rules(std::string_view pattern) {
  return "root ::= " + regex_call(plain_pattern(pattern, {false, false}));
}

std::string json_rules(const Json& schema) {
  Json copy = schema;
  std::vector<Lengths> marked;
  mark_strings(copy, marked);
  std::string rules = "\n" + xgrammar_json_rules(copy.dump());
  for (size_t index = 0; index < marked.size(); ++index) {
    replace_rules(rules, fmt::format(R"(Regex("marked{}", json_string=true))", index),
                  [&](const std::string& name) { return budgeted_rule(name, marked[index], kJsonUnit, 0); });
  }
  // The class that XGrammar counts lets control characters through.
  replace_rules(rules, R"((([^\"\\\r\n])))", [](const std::string& name) { return name + R"( ::= [^"\\\x00-\x1f])"; });
  return rules;
}

std::string raw_string_rules(const Json& schema) {
  const std::string root = "root ::= text \"\\n\"\n";
  if (schema.contains("pattern")) {
    return root + "text ::= " + regex_call(plain_pattern(schema["pattern"].get<std::string>(), {true, true}));
  }
  if (schema.contains("format")) {  // its rule is a quote, the text and a quote
    std::string rules = json_rules(schema);
    const std::string_view quote = R"("\"")";
    const size_t line = rules.find("\nroot ::= ");
    rules.replace(rules.rfind(quote, rules.find('\n', line + 1)), quote.size(), R"("\n")");
    return rules.erase(rules.find(quote, line), quote.size());
  }
  const Lengths lengths = lengths_of(schema);
  if (!is_counted(lengths)) return root + budgeted_rule("text", lengths, kRawUnit, kRawOverrun);
  // Counting is free only where the same rule goes on with a character outside the class.
  return fmt::format(R"(root ::= [^<\n]{{{},{}}} "\n")", lengths.least, lengths.most);
}

}  // namespace lockstep::grammar
