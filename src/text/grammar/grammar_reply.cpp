#include "text/grammar/grammar_reply.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/grammar/grammar_rules.h"

namespace lockstep::grammar {
namespace {

constexpr const char* kOpenCall = "<tool_call>";
constexpr const char* kCloseParameter = "</parameter>";

Json literal(const std::string& text) { return {{"type", "const_string"}, {"value", text}}; }
Json by_rules(const std::string& rules) { return {{"type", "grammar"}, {"grammar", rules}}; }
Json in_order(const std::vector<Json>& parts) { return {{"type", "sequence"}, {"elements", parts}}; }
Json line_of(const Json& part) { return in_order({part, literal("\n")}); }
Json one_of(const std::vector<Json>& options) { return {{"type", "or"}, {"elements", options}}; }
Json maybe(const Json& part) { return {{"type", "optional"}, {"content", part}}; }
Json any_number_of(const Json& part) { return {{"type", "star"}, {"content", part}}; }
Json text_without(const std::vector<std::string>& tags) { return {{"type", "any_text"}, {"excludes", tags}}; }

// Arguments in the XML form: a string stands as it is, and any other value as JSON.
class XmlArguments {
 public:
  XmlArguments(const Json& root, const std::string& owner) : root_(root), owner_(owner) {}

  [[nodiscard]] Json all() const { return arguments(root_, 0); }

 private:
  template <typename Each>
  [[nodiscard]] Json each_option(const Json& node, int depth, Each each) const {
    constexpr int kDeepestChoice = 8;
    if (depth == kDeepestChoice) fail("{}: `anyOf` cannot be enforced: it nests over {} deep", owner_, kDeepestChoice);
    std::vector<Json> options;
    for (const Json& option : node["anyOf"]) options.push_back((this->*each)(option, depth + 1));
    return one_of(options);
  }

  // With the newline after it.
  [[nodiscard]] Json value(const Json& schema, int depth) const {
    Json node = followed(root_, schema);
    if (node.contains("anyOf")) return each_option(node, depth, &XmlArguments::value);
    if (node.contains("enum")) {
      std::vector<Json> options;
      for (const Json& option : node["enum"]) {
        options.push_back(option.is_string() ? literal(option)
                                             : by_rules(json_rules({{"enum", Json::array({option})}})));
      }
      return line_of(one_of(options));
    }
    if (node.value("type", "string") == "string") {
      return node.size() > 1 ? by_rules(raw_string_rules(node)) : line_of(text_without({kCloseParameter}));
    }
    if (root_.contains("$defs")) node["$defs"] = root_["$defs"];
    return line_of(by_rules(json_rules(node)));
  }

  [[nodiscard]] Json parameter(const Json& name, const Json& schema) const {
    return in_order({literal("<parameter="), name, literal(">\n"), value(schema, 0),
                     literal(fmt::format("{}\n", kCloseParameter))});
  }

  [[nodiscard]] Json arguments(const Json& schema, int depth) const {
    const Json node = followed(root_, schema);
    if (node.contains("anyOf")) return each_option(node, depth, &XmlArguments::arguments);
    if (node.value("type", "") != "object") fail("{}: `type` cannot be enforced: expected an object", owner_);
    for (const char* keyword : {"propertyNames", "minProperties", "maxProperties"}) {
      if (node.contains(keyword)) fail("{}: `{}` at # cannot be enforced on a call's parameters", owner_, keyword);
    }
    const Json required = node.value("required", Json::array());
    std::vector<Json> parts = {literal("")};
    for (const auto& [name, property] : node["properties"].items()) {
      const Json part = parameter(literal(name), property);
      parts.push_back(std::find(required.begin(), required.end(), name) != required.end() ? part : maybe(part));
    }
    if (node["properties"].empty() && node["additionalProperties"] != false) {
      parts.push_back(any_number_of(parameter(by_rules(R"(root ::= [^<>\n] [^<>\n]*)"), node["additionalProperties"])));
    }
    return in_order(parts);
  }

  const Json& root_;
  const std::string& owner_;
};

// Calls are spelled as the chat templates spell them, so that the next turn's prompt resumes from the reply.
Json call_tag(const CallRule& rule, CallForm form, SchemaAllowances& allowances) {
  const std::string owner = fmt::format("the parameters of tool {}", rule.tool.name);
  allowances.spelled_bytes.spend(rule.tool.name.size(), "the tools");
  std::string source = rule.strict ? rule.tool.parameters : "{}";
  Json schema = plain_schema(source.empty() ? R"({"properties": {}})" : source, owner, allowances);
  if (schema.empty()) schema = plain_schema(R"({"type": "object"})", owner, allowances);
  const bool xml = form == CallForm::kXml;
  const std::string head = xml ? fmt::format("<function={}>\n", rule.tool.name)
                               : fmt::format(R"({{"name": {}, "arguments": )", Json(rule.tool.name).dump());
  return {{"type", "tag"},
          {"begin", fmt::format("{}\n{}", kOpenCall, head)},
          {"content", xml ? in_order({XmlArguments(schema, owner).all(), literal("</function>")})
                          : in_order({by_rules(json_rules(schema)), literal("}")})},
          {"end", "\n</tool_call>"}};
}

Json answer_of(const GrammarSpec& spec, SchemaAllowances& allowances) {
  switch (spec.answer) {
    case GrammarSpec::Answer::kJsonObject:
      return by_rules(json_rules({{"type", "object"}}));
    case GrammarSpec::Answer::kJsonSchema:
      return by_rules(json_rules(plain_schema(spec.source, "the schema", allowances)));
    case GrammarSpec::Answer::kRegex:
      try {
        return by_rules(regex_rules(spec.source));
      } catch (const Error& error) {
        fail("`regex` cannot be enforced: {}", error.what());
      }
    case GrammarSpec::Answer::kChoices: {
      if (spec.choices.empty()) fail("`choices`: expected at least one");
      std::vector<Json> options;
      for (const std::string& choice : spec.choices) {
        allowances.values.spend(1, "`choices`");
        allowances.spelled_bytes.spend(choice.size(), "`choices`");
        options.push_back(literal(choice));
      }
      return one_of(options);
    }
    case GrammarSpec::Answer::kFree:
      break;
  }
  return text_without({});
}

Json reply_of(const GrammarSpec& spec) {
  SchemaAllowances allowances;
  if (spec.calls.empty() && spec.call_required) fail("a tool call is required, but there are no tools");
  if (spec.calls.empty()) return answer_of(spec, allowances);
  std::vector<Json> tags;
  tags.reserve(spec.calls.size());
  for (const CallRule& rule : spec.calls) tags.push_back(call_tag(rule, spec.call_form, allowances));
  if (!spec.call_required && spec.answer == GrammarSpec::Answer::kFree) {
    return {{"type", "triggered_tags"},
            {"triggers", Json::array({kOpenCall})},
            {"tags", tags},
            {"stop_after_first", spec.single_call}};
  }
  const Json calls = {{"type", "tags_with_separator"},
                      {"tags", tags},
                      {"separator", "\n"},
                      {"at_least_one", true},
                      {"stop_after_first", spec.single_call}};
  return spec.call_required ? calls : one_of({answer_of(spec, allowances), calls});
}

}  // namespace

std::string reply_structure(const GrammarSpec& spec) {
  try {
    return Json{{"type", "structural_tag"}, {"format", reply_of(spec)}}.dump();
  } catch (const Json::exception& error) {
    fail("the grammar cannot be enforced: {}", error.what());
  }
}

}  // namespace lockstep::grammar
