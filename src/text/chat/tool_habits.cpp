#include "text/chat/tool_habits.h"

#include <algorithm>

#include "text/jinja/json.h"
#include "text/json_text.h"
#include "text/tags.h"

namespace lockstep {
namespace {

// Words that no template writes by itself. The ids have the nine characters that some templates insist on.
constexpr const char* kTrialValue = "Quillon";
constexpr const char* kOtherTrialValue = "Zarnby";
constexpr const char* kTrialResult = "Drizzling";
constexpr const char* kTrialId = "trial0001";

bool shows(const std::optional<std::string>& text, std::string_view part) {
  return text && text->find(part) != std::string::npos;
}

ToolCall trial_call(const char* id, const char* value) {
  return {id, trial_tool().name, "{\"place\": " + json_quoted(value) + "}"};
}

// What `called` has in the place where `said` has `words`.
std::string_view in_place_of(std::string_view words, std::string_view said, std::string_view called) {
  const size_t at = said.rfind(words);
  if (at == std::string_view::npos) return {};
  called.remove_prefix(std::ranges::mismatch(called, said.substr(0, at)).in1 - called.begin());
  const std::string_view after = said.substr(at + words.size());
  called.remove_suffix(std::mismatch(called.rbegin(), called.rend(), after.rbegin(), after.rend()).first -
                       called.rbegin());
  return called;
}

std::optional<OwnCallFormat> format_of_call(std::string_view call) {
  const size_t start = std::min(call.find('{'), call.size());
  size_t end = start;
  for (JsonNesting nesting; end < call.size() && (end == start || !nesting.at_top());) nesting.push(call[end++]);
  const auto object = jinja::read_json(as_json(call.substr(start, end - start)).value_or(""));
  if (!object || object->dict().find_text("name") == nullptr) return std::nullopt;
  return OwnCallFormat{.open = std::string(trim_start(call.substr(0, start))),
                       .close = std::string(trim_end(call.substr(end))),
                       .arguments_key = object->dict().find_text("arguments") != nullptr ? "arguments" : "parameters"};
}

void study_needs(const TemplateTrial& attempt, std::vector<Message> history, ToolHabits& habits) {
  const Tool tool = trial_tool();
  const std::vector<Message> question(history.begin(), history.begin() + 1);
  const auto takes = [&](const std::string& description, const std::string& parameters) {
    return attempt(question, {Tool{tool.name, description, parameters}}).has_value();
  };
  if (!takes(tool.description, tool.parameters)) return;
  habits.needs_description = !takes("", tool.parameters);
  habits.needs_properties = !takes(tool.description, "") || !takes(tool.description, R"({"type": "object"})");
  if (!attempt(history, {tool})) return;
  history[2].name.clear();
  habits.needs_result_names = !attempt(history, {tool});
  history[2].name = tool.name;
  history[2].tool_call_id = history[1].tool_calls[0].id = "call_0123456789abcdef";
  habits.needs_short_ids = !attempt(history, {tool});
}

}  // namespace

Tool trial_tool() {
  return {"sky_above", "Tells the weather.",
          R"({"type": "object", "properties": {"place": {"type": "string", "description": "Where"}},
              "required": ["place"]})"};
}

ToolHabits study_tools(const Tokenizer& tokenizer, const TemplateTrial& attempt) {
  const std::vector<Tool> tools = {trial_tool()};
  const Message user{.role = Role::kUser, .content = "Hello"};
  const Message call{.role = Role::kAssistant, .tool_calls = {trial_call(kTrialId, kTrialValue)}};
  const Message result{.role = Role::kTool, .content = kTrialResult, .tool_call_id = kTrialId, .name = tools[0].name};
  Message calls = call;
  calls.tool_calls.push_back(trial_call("trial0002", kOtherTrialValue));

  const auto offered = attempt({user}, tools);
  const auto instructed = attempt({{.role = Role::kSystem, .content = "Be brief"}, user}, tools);
  const auto called = attempt({user, call}, tools);
  const auto both_called = attempt({user, calls}, tools);
  // One that raises only when it is given tools does not ignore them, and the client should hear its reason.
  const bool refuses_tools = !offered && attempt({user}, {});
  ToolHabits habits{.shows_tools = shows(offered, tools[0].name) || shows(instructed, tools[0].name) || refuses_tools,
                    .shows_calls = shows(called, kTrialValue),
                    .shows_parallel_calls = shows(both_called, kTrialValue) && shows(both_called, kOtherTrialValue),
                    .shows_results = shows(attempt({user, call, result}, tools), kTrialResult)};
  study_needs(attempt, {user, call, result}, habits);

  const std::string written = offered.value_or("") + instructed.value_or("") + called.value_or("");
  habits.uses_tags = shows(written, kToolCallOpen);
  if (shows(written, kFunctionOpen) && shows(written, kParameterOpen) && (habits.uses_tags || habits.shows_tools)) {
    habits.form = CallForm::kXml;
  }
  if (!habits.shows_tools || habits.uses_tags || shows(written, kFunctionOpen)) return habits;

  // A reply is read without its special tokens.
  const auto as_read = [&](const std::optional<std::string>& text) {
    return tokenizer.decode(tokenizer.encode(text.value_or("")), true);
  };
  const std::string said = as_read(attempt({user, {.role = Role::kAssistant, .content = kTrialResult}}, tools));
  habits.own_format =
      format_of_call(in_place_of(kTrialResult, said, as_read(called)))
          .value_or(OwnCallFormat{.arguments_key = shows(written, "\"arguments\"") ? "arguments" : "parameters"});
  return habits;
}

}  // namespace lockstep
