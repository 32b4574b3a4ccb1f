#include "text/grammar/compile/reply_rules.h"

#include <set>

#include "text/grammar/automata/gbnf.h"
#include "text/grammar/automata/pattern.h"
#include "text/grammar/compile/tag_rules.h"
#include "text/grammar/compile/value_rules.h"
#include "text/json_text.h"
#include "text/tags.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMostSchemaBytes = 4 << 20;
constexpr std::string_view kAnyObject = R"({"type": "object"})";
constexpr std::string_view kNoArguments = R"({"additionalProperties": false})";

int plain_answer(Program& program, const GrammarSpec& spec, Effort& effort) {
  const bool is_regex = spec.answer == GrammarSpec::Answer::kRegex;
  try {
    LanguagePtr language = is_regex ? std::make_shared<Language>(whole_matches(spec.source, effort), effort)
                                    : gbnf_language(spec.source, effort);
    auto rule = std::make_shared<TextRule>(std::move(language), Count(), effort);
    if (rule->empty()) fail("no answer fits it");
    return program.add(Node{{program.add(TextUse{std::move(rule), Spelling::kAnswer})}});
  } catch (const Error& error) {
    fail("`{}` cannot be enforced: {}", is_regex ? "regex" : "grammar", error.what());
  }
}

int listed_answer(Program& program, const std::vector<std::string>& choices, Effort& effort) {
  if (choices.empty()) fail("`choices`: expected at least one");
  std::vector<Choice::Entry> entries;
  for (const std::string& choice : std::set(choices.begin(), choices.end())) {
    effort.spend(1000 + 40 * choice.size());
    entries.push_back({as_bytes(choice)});
  }
  return program.add(Node{{program.add(Choice(std::move(entries), false))}});
}

void add_answer(ReplyRules& rules, const GrammarSpec& spec, Effort& effort) {
  using Answer = GrammarSpec::Answer;
  ReplyRule& reply = rules.program.reply;
  if (spec.answer == Answer::kFree) {
    reply.has_prose = true;
  } else if (spec.answer == Answer::kChoices) {
    reply.plain_answer = listed_answer(rules.program, spec.choices, effort);
  } else if (spec.answer == Answer::kRegex || spec.answer == Answer::kGbnf) {
    reply.plain_answer = plain_answer(rules.program, spec, effort);
  } else {
    const std::string_view source = spec.answer == Answer::kJsonObject ? kAnyObject : spec.source;
    rules.answer_schema = std::make_unique<Schema>(source, "the schema", effort);
    reply.json_answer = add_value_rules(rules.program, *rules.answer_schema, effort);
  }
}

int add_arguments(ReplyRules& rules, const CallRule& call, CallForm form, Effort& effort) {
  Program& program = rules.program;
  const Tool& tool = call.tool;
  const std::string_view source = !call.strict ? kAnyObject : tool.parameters.empty() ? kNoArguments : tool.parameters;
  auto owned = std::make_unique<Schema>(source, fmt::format("the parameters of tool {}", tool.name), effort);
  Schema& schema = *owned;
  rules.tool_schemas.emplace(tool.name, call.strict ? std::move(owned) : nullptr);
  Node objects = program.nodes[add_value_rules(program, schema, effort)];
  std::erase_if(objects.options, [](Option option) { return option.kind != Option::Kind::kObject; });
  if (objects.options.empty()) throw Error(schema.refusal("type", schema.root(), "expected an object"));
  const int node = program.add(std::move(objects));
  return form == CallForm::kXml ? add_tag_rules(program, node, call.strict ? tool : Tool{tool.name}, schema, effort)
                                : node;
}

// Calls are spelled as the chat templates spell them, so that the next turn's prompt resumes from the reply.
void add_calls(ReplyRules& rules, const GrammarSpec& spec, Effort& effort) {
  ReplyRule& reply = rules.program.reply;
  std::vector<Choice::Entry> heads;
  for (const CallRule& call : spec.calls) {
    effort.spend(40 * call.tool.name.size());
    const int node = add_arguments(rules, call, spec.call_form, effort);
    if (spec.call_form == CallForm::kXml) {
      const std::string tag = fmt::format("{}{}>", kFunctionOpen, call.tool.name);
      reply.function_tags.emplace(tag, node);
      heads.push_back({as_bytes(fmt::format("\n{}\n", tag)), "", node});
    } else {
      const std::string name = json_quoted(call.tool.name);
      for (const std::string_view space : {" ", ""}) {
        heads.push_back({as_bytes(fmt::format("\n{{\"name\":{0}{1},{0}\"arguments\":{0}", space, name)), "", node});
      }
    }
  }
  reply.call_heads = rules.program.add(Choice(std::move(heads), false)).rule;
  reply.call_form = spec.call_form;
  reply.single_call = spec.single_call;
}

}  // namespace

size_t ReplyRules::size_bytes() const {
  size_t size = program.size_bytes() + (answer_schema ? answer_schema->size_bytes() : 0);
  for (const auto& [name, schema] : tool_schemas) size += schema ? schema->size_bytes() : 0;
  return size;
}

ReplyRules reply_rules(const GrammarSpec& spec, Effort& effort) {
  if (spec.calls.empty() && spec.call_required) fail("a tool call is required, but there are no tools");
  size_t schema_bytes = spec.source.size();
  for (const CallRule& call : spec.calls) schema_bytes += call.strict ? call.tool.parameters.size() : 0;
  if (schema_bytes > kMostSchemaBytes) fail("expected at most {} bytes of schemas in a request", kMostSchemaBytes);
  ReplyRules rules;
  if (!spec.call_required) add_answer(rules, spec, effort);
  if (!spec.calls.empty()) add_calls(rules, spec, effort);
  return rules;
}

}  // namespace lockstep::grammar
