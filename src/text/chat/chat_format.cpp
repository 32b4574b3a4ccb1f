#include "text/chat/chat_format.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/byte_order_mark.h"
#include "base/error.h"
#include "text/chat/history.h"
#include "text/jinja/json.h"
#include "text/jinja/template.h"
#include "text/tags.h"

namespace lockstep {
namespace {

constexpr std::array<std::string_view, 6> kEffortLevels = {"minimal", "low", "medium", "high", "xhigh", "max"};

// Put where a reply is to go on, and found again in what the template writes. No UTF-8 text holds it.
constexpr char kContinueMark = '\xFE';

bool mentions(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

std::string tools_as_instructions(const jinja::List& tools) {
  std::string text = "You can call these tools:\n";
  for (const jinja::Value& tool : tools) text += jinja::write_json(*tool.dict().find_text("function")) + '\n';
  return text +
         "\nTo call one, write its name and arguments as a JSON object between these tags:\n"
         "<tool_call>\n{\"name\": \"NAME\", \"arguments\": {\"KEY\": \"VALUE\"}}\n</tool_call>";
}

const char* role_name(Role role) {
  constexpr std::array kNames = {"system", "user", "assistant", "tool"};
  return kNames[static_cast<size_t>(role)];
}

}  // namespace

struct ChatFormat::Parts {
  struct Rendering {
    std::string guarded_text;
    bool in_reasoning = false;
  };

  // Finds out what the template takes by trying it.
  void study(std::string_view source) {
    compiled.emplace(source);
    thinks = mentions(source, kThinkOpen) && tokenizer.find(kThinkOpen) && tokenizer.find(kThinkClose);
    form = mentions(source, kToolCallOpen) && mentions(source, kFunctionOpen) ? CallForm::kXml : CallForm::kJson;

    const Message user{.role = Role::kUser, .content = "Hello"};
    const Message system{.role = Role::kSystem, .content = "Be brief"};
    habits = {.takes_system = mentions(attempt({system, user}).value_or(""), system.content),
              .takes_tools = mentions(source, kToolCallOpen),
              .needs_user = !attempt({{.role = Role::kAssistant, .content = "Hello"}}),
              .needs_alternation = !attempt({user, user})};

    if (mentions(source, "reasoning_effort")) {
      const bool checks_effort = !attempt({user}, {{"reasoning_effort", "?"}});
      for (const std::string_view level : kEffortLevels) {
        const bool usual = level == "low" || level == "medium" || level == "high";
        if (checks_effort ? attempt({user}, {{"reasoning_effort", level}}).has_value() : usual)
          efforts.push_back(level);
      }
    }

    // The token that opens the assistant's turn opens every turn.
    const std::vector<Token> turn = tokenizer.encode(attempt({user}).value_or(""));
    const std::vector<Token> opened = tokenizer.encode(attempt({user}, {{"add_generation_prompt", true}}).value_or(""));
    const auto opener = std::find_if(std::ranges::mismatch(opened, turn).in1, opened.end(),
                                     [&](Token token) { return tokenizer.is_special(token); });
    if (opener != opened.end()) turn_opener = *opener;
  }

  [[nodiscard]] std::optional<std::string> attempt(const std::vector<Message>& messages,
                                                   const jinja::Dict& variables = {}) const {
    try {
      return run_template(messages, variables);
    } catch (const Error&) {
      return std::nullopt;
    }
  }

  [[nodiscard]] jinja::Value read_guarded(std::string_view json, Trust trust, std::string_view what) const {
    const auto guard = [&](std::string_view text) { return tokenizer.guard(text, trust); };
    const auto value =
        jinja::read_json(json, {.keep_number_spelling = trust == Trust::kMarkup, .change_string = guard});
    if (!value) fail("{} is not JSON, or is nested too deeply", what);
    return *value;
  }

  [[nodiscard]] jinja::List tool_values(const std::vector<Tool>& tools) const {
    jinja::List values;
    for (const Tool& tool : tools) {
      jinja::Dict function{{"name", tokenizer.guard(tool.name, Trust::kText)}};
      if (!tool.description.empty()) function.set("description", tokenizer.guard(tool.description, Trust::kText));
      if (!tool.parameters.empty()) {
        function.set("parameters", read_guarded(tool.parameters, Trust::kText, "the schema of the tool " + tool.name));
      }
      values.emplace_back(jinja::Dict{{"type", "function"}, {"function", std::move(function)}});
    }
    return values;
  }

  [[nodiscard]] jinja::Value arguments_value(const ToolCall& call) const {
    return read_guarded(arguments_object(call.arguments), Trust::kMarkup, "the arguments of a call to " + call.name);
  }

  void guard_message(Message& message) const {
    const bool trusted = message.role == Role::kSystem || message.role == Role::kAssistant;
    message.content = tokenizer.guard(message.content, trusted ? Trust::kMarkup : Trust::kText);
    message.reasoning = tokenizer.guard(message.reasoning, Trust::kMarkup);
    message.tool_call_id = tokenizer.guard(message.tool_call_id, Trust::kText);
    for (ToolCall& call : message.tool_calls) {
      // Where they become part of a turn's text, they must be guarded as text. Otherwise message_value does it.
      if (!habits.takes_tools) call.arguments = jinja::write_json(arguments_value(call));
      call.id = tokenizer.guard(call.id, Trust::kText);
      call.name = tokenizer.guard(call.name, Trust::kText);
    }
  }

  [[nodiscard]] jinja::Value message_value(const Message& message) const {
    jinja::Dict value{{"role", role_name(message.role)}, {"content", message.content}};
    if (!message.reasoning.empty()) value.set("reasoning_content", message.reasoning);
    if (message.role == Role::kTool) value.set("tool_call_id", message.tool_call_id);
    jinja::List calls;
    for (const ToolCall& call : message.tool_calls) {
      const jinja::Dict function{{"name", call.name}, {"arguments", arguments_value(call)}};
      calls.emplace_back(jinja::Dict{{"id", call.id}, {"type", "function"}, {"function", function}});
    }
    if (!calls.empty()) value.set("tool_calls", std::move(calls));
    return value;
  }

  [[nodiscard]] std::string run_template(const std::vector<Message>& messages, const jinja::Dict& settings) const {
    jinja::Dict variables{
        {"tools", jinja::Value::none()}, {"documents", jinja::Value::none()}, {"add_generation_prompt", false}};
    for (const auto& [name, text] : tokenizer.named_tokens()) variables.set(name, text);
    for (const auto& [name, value] : settings.items()) variables.set(name, value);
    jinja::List values;
    for (const Message& message : messages) values.push_back(message_value(message));
    variables.set("messages", std::move(values));
    try {
      return compiled->render(variables);
    } catch (const Error& error) {
      fail("the chat template stopped at {}", valid_utf8(without_guards(error.what())));
    }
  }

  // Of two levels that are as near, the higher.
  [[nodiscard]] std::string_view nearest_effort(std::string_view effort) const {
    const auto rank = [](std::string_view level) { return std::ranges::find(kEffortLevels, level); };
    return *std::min_element(efforts.rbegin(), efforts.rend(), [&](std::string_view a, std::string_view b) {
      return std::abs(rank(a) - rank(effort)) < std::abs(rank(b) - rank(effort));
    });
  }

  [[nodiscard]] jinja::Dict settings_of(const Conversation& conversation) const {
    std::optional<bool> thinking = conversation.thinking;
    std::string effort = conversation.effort;
    jinja::Dict settings;
    if (!conversation.template_arguments.empty()) {
      const jinja::Value given = read_guarded(conversation.template_arguments, Trust::kText, "chat_template_kwargs");
      if (!given.is(jinja::Value::Kind::kDict)) fail("chat_template_kwargs must be an object");
      for (const auto& [name, value] : given.dict().items()) {
        if (name.string() == "enable_thinking") {
          if (!thinking && !value.is_nothing()) thinking = value.truth();
        } else if (name.string() == "reasoning_effort") {
          if (effort.empty()) effort = value.is_string() ? value.string() : "";
        } else {
          settings.set(name, value);
        }
      }
    }

    const bool is_level = std::ranges::count(kEffortLevels, effort) > 0;
    if (!thinking && (is_level || effort == "none" || effort == "off")) thinking = is_level;
    if (thinking) settings.set("enable_thinking", *thinking);
    if (is_level && thinking == true && !efforts.empty()) settings.set("reasoning_effort", nearest_effort(effort));
    settings.set("add_generation_prompt", conversation.add_generation_prompt && !conversation.continue_final_message);
    return settings;
  }

  [[nodiscard]] Rendering render(const Conversation& conversation) const {
    if (!problem.empty()) throw Error(problem);
    if (conversation.messages.empty()) fail("messages must hold at least one message");
    jinja::Dict settings = settings_of(conversation);
    std::vector<Message> messages = ordered_history(conversation.messages);
    for (Message& message : messages) guard_message(message);

    if (const jinja::List tools = tool_values(conversation.tools); !tools.empty() && habits.takes_tools) {
      settings.set("tools", tools);
    } else if (!tools.empty()) {
      if (messages.front().role != Role::kSystem) messages.insert(messages.begin(), Message{.role = Role::kSystem});
      append_paragraph(messages.front().content, tools_as_instructions(tools));
    }

    Message& last = messages.back();
    const bool continues = conversation.continue_final_message;
    const bool continues_reasoning = continues && thinks && last.content.empty() && !last.reasoning.empty() &&
                                     !mentions(conversation.messages.back().content, kThinkClose);
    if (continues) (continues_reasoning ? last.reasoning : last.content) += kContinueMark;
    fit_history(messages, habits);

    std::string text = run_template(messages, settings);
    if (!continues) {
      const bool in_reasoning = thinks && trim_end(text).ends_with(kThinkOpen);
      return {std::move(text), in_reasoning};
    }
    const size_t end = text.find(kContinueMark);
    if (end == std::string::npos) fail("the last message cannot be continued: the chat template leaves it out");
    text.resize(end);
    return {std::move(text), continues_reasoning};
  }

  [[nodiscard]] std::vector<int> boundaries(const std::vector<Token>& tokens) const {
    const std::optional<Token> end = tokenizer.eos_token();
    std::vector<int> lengths;
    for (int length = 1; length < std::ssize(tokens); ++length) {
      if (turn_opener ? tokens[length] == turn_opener : tokens[length - 1] == end) lengths.push_back(length);
    }
    return lengths;
  }

  const Tokenizer& tokenizer;
  std::optional<jinja::Template> compiled;
  std::string problem;
  TemplateHabits habits;
  bool thinks = false;
  CallForm form = CallForm::kJson;
  std::vector<std::string_view> efforts;  // rising
  std::optional<Token> turn_opener;
};

ChatFormat::ChatFormat(const Tokenizer& tokenizer, std::string_view source)
    : parts_(std::make_unique<Parts>(Parts{.tokenizer = tokenizer})) {
  if (trim(source).empty()) source = tokenizer.chat_template();
  if (source.empty()) {
    parts_->problem = "this model has no chat template: use /v1/completions";
    return;
  }
  try {
    parts_->study(valid_utf8(without_byte_order_mark(source)));
  } catch (const Error& error) {
    parts_->problem = fmt::format("this model's chat template does not parse: {}", valid_utf8(error.what()));
  }
}

ChatFormat::ChatFormat(ChatFormat&&) noexcept = default;
ChatFormat& ChatFormat::operator=(ChatFormat&&) noexcept = default;
ChatFormat::~ChatFormat() = default;

ChatPrompt ChatFormat::prompt(const Conversation& conversation) const {
  const Parts::Rendering rendering = parts_->render(conversation);
  ChatPrompt prompt{.tokens = parts_->tokenizer.encode_guarded(rendering.guarded_text),
                    .in_reasoning = rendering.in_reasoning};
  prompt.boundaries = parts_->boundaries(prompt.tokens);
  return prompt;
}

std::string ChatFormat::text(const Conversation& conversation) const {
  return without_guards(parts_->render(conversation).guarded_text);
}

const std::string& ChatFormat::problem() const { return parts_->problem; }
bool ChatFormat::can_think() const { return parts_->thinks; }
CallForm ChatFormat::call_form() const { return parts_->form; }

}  // namespace lockstep
