#include "text/chat/chat_format.h"

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"
#include "base/text_file.h"
#include "text/chat/history.h"
#include "text/chat/sight_marks.h"
#include "text/chat/tool_habits.h"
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

// A string, or a list of parts if it holds marks.
jinja::Value content_value(const std::string& content) {
  if (content.find(kSightMark) == std::string::npos) return content;
  jinja::List parts;
  split_at_marks(
      content,
      [&](std::string_view text) {
        if (!text.empty()) parts.emplace_back(jinja::Dict{{"type", "text"}, {"text", text}});
      },
      [&](SightMark mark) {
        parts.emplace_back(jinja::Dict{{"type", mark.is_video ? "video" : "image"}});
      });
  return parts;
}

}  // namespace

struct ChatFormat::Parts {
  struct Rendering {
    std::string guarded_text;
    bool in_reasoning = false;
    std::vector<SightMark> marks;
  };

  static std::unique_ptr<Parts> make(const Tokenizer& tokenizer, std::string_view source, bool needs_tools) {
    auto parts = std::make_unique<Parts>(Parts{.tokenizer = tokenizer, .needs_tools = needs_tools});
    try {
      if (trim(source).empty()) {
        parts->problem = "this model has no chat template: use /v1/completions";
      } else {
        parts->study(valid_utf8(without_byte_order_mark(source)));
      }
    } catch (const Error& error) {
      parts->problem = fmt::format("this model's {} template does not parse: {}", needs_tools ? "tool_use" : "chat",
                                   valid_utf8(error.what()));
    }
    return parts;
  }

  // Finds out what the template takes by trying it.
  void study(std::string_view source) {
    compiled.emplace(source);
    thinks = mentions(source, kThinkOpen) && tokenizer.find(kThinkOpen) && tokenizer.find(kThinkClose);
    tool_habits = study_tools(tokenizer, [&](const std::vector<Message>& messages, const std::vector<Tool>& tools) {
      return attempt(messages, tools.empty() ? jinja::Dict() : jinja::Dict{{"tools", tool_values(tools)}});
    });

    const Message user{.role = Role::kUser, .content = "Hello"};
    const Message system{.role = Role::kSystem, .content = "Be brief"};
    const Message answer{.role = Role::kAssistant, .content = "Good day", .reasoning = "A greeting"};
    const std::string later = attempt({user, answer, system, user}).value_or("");
    const size_t later_system = later.find(system.content);
    habits = {.takes_system = mentions(attempt({system, user}).value_or(""), system.content),
              .takes_later_system = later_system != std::string::npos && later_system > later.find(answer.content),
              .takes_reasoning = thinks || mentions(attempt({user, answer}).value_or(""), answer.reasoning),
              .takes_parallel_calls = tool_habits.shows_parallel_calls,
              .own_format = tool_habits.own_format,
              .needs_result_names = tool_habits.needs_result_names,
              .needs_short_ids = tool_habits.needs_short_ids,
              .needs_user = !attempt({{.role = Role::kAssistant, .content = "Hello"}}),
              .needs_alternation = !attempt({user, user})};
    habits.takes_later_system = habits.takes_later_system && habits.takes_system && !habits.needs_alternation;

    if (mentions(source, "reasoning_effort")) {
      const bool checks_effort = !attempt({user}, {{"reasoning_effort", "?"}});
      for (const std::string_view level : kEffortLevels) {
        const bool usual = level == "low" || level == "medium" || level == "high";
        if (checks_effort ? attempt({user}, {{"reasoning_effort", level}}).has_value() : usual) {
          efforts.push_back(level);
        }
      }
    }

    // The token that opens the assistant's turn opens every turn.
    const std::vector<Token> turn = tokenizer.encode(attempt({user}).value_or(""));
    const std::vector<Token> opened = tokenizer.encode(attempt({user}, {{"add_generation_prompt", true}}).value_or(""));
    const auto opener = std::find_if(std::ranges::mismatch(opened, turn).in1, opened.end(),
                                     [&](Token token) { return tokenizer.is_special(token); });
    if (opener != opened.end()) turn_opener = *opener;
  }

  // A template that is asked for <tool_call> in our words must show earlier calls in those words too.
  [[nodiscard]] TemplateHabits habits_for(const Conversation& conversation) const {
    const bool has_our_words = !conversation.tools.empty() && !tool_habits.shows_tools;
    TemplateHabits fitting = habits;
    fitting.takes_calls = tool_habits.shows_calls && (tool_habits.uses_tags || !has_our_words);
    fitting.takes_results = tool_habits.shows_results && (fitting.takes_calls || tool_habits.shows_tools);
    return fitting;
  }

  [[nodiscard]] std::optional<std::string> attempt(const std::vector<Message>& messages,
                                                   jinja::Dict variables = {}) const {
    if (needs_tools && variables.find_text("tools") == nullptr) variables.set("tools", tool_values({trial_tool()}));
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

  [[nodiscard]] jinja::Value schema_value(const Tool& tool) const {
    const std::string_view json = tool.parameters.empty() ? R"({"type": "object"})" : std::string_view(tool.parameters);
    jinja::Value schema = read_guarded(json, Trust::kText, "the schema of the tool " + tool.name);
    if (!tool_habits.needs_properties || !schema.is(jinja::Value::Kind::kDict)) return schema;
    jinja::Dict members = schema.dict();
    if (members.find_text("properties") == nullptr) members.set("properties", jinja::Dict());
    return members;
  }

  [[nodiscard]] jinja::List tool_values(const std::vector<Tool>& tools) const {
    jinja::List values;
    for (const Tool& tool : tools) {
      jinja::Dict function{{"name", tokenizer.guard(tool.name, Trust::kText)}};
      if (!tool.description.empty() || tool_habits.needs_description) {
        function.set("description", tokenizer.guard(tool.description, Trust::kText));
      }
      if (!tool.parameters.empty() || tool_habits.needs_properties) function.set("parameters", schema_value(tool));
      values.emplace_back(jinja::Dict{{"type", "function"}, {"function", std::move(function)}});
    }
    return values;
  }

  [[nodiscard]] jinja::Value arguments_value(const ToolCall& call) const {
    return read_guarded(arguments_object(call.arguments), Trust::kMarkup, "the arguments of a call to " + call.name);
  }

  void guard_message(Message& message, bool trusted, bool takes_calls, bool has_marks) const {
    message.name = tokenizer.guard(message.name, Trust::kText);
    const std::string content = std::exchange(message.content, {});
    const auto add = [&](std::string_view text) {
      message.content += tokenizer.guard(text, trusted ? Trust::kMarkup : Trust::kText);
    };
    has_marks ? split_at_marks(content, add, [&](SightMark mark) { message.content += mark.text(); }) : add(content);
    message.reasoning = tokenizer.guard(message.reasoning, Trust::kMarkup);
    message.tool_call_id = tokenizer.guard(message.tool_call_id, Trust::kText);
    for (ToolCall& call : message.tool_calls) {
      // Where they become part of a turn's text, they must be guarded as text. Otherwise message_value does it.
      if (!takes_calls) call.arguments = jinja::write_json(arguments_value(call));
      call.id = tokenizer.guard(call.id, Trust::kText);
      call.name = tokenizer.guard(call.name, Trust::kText);
    }
  }

  [[nodiscard]] jinja::Value message_value(const Message& message) const {
    jinja::Dict value{{"role", role_name(message.role)}, {"content", content_value(message.content)}};
    if (!message.name.empty()) value.set("name", message.name);
    for (const char* key : {"reasoning_content", "thinking"}) {
      if (!message.reasoning.empty()) value.set(key, message.reasoning);
    }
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
    const TemplateHabits fitting = habits_for(conversation);
    std::vector<Message> messages = ordered_history(conversation.messages, fitting);
    bool is_leading_system = true;
    for (Message& message : messages) {
      is_leading_system = is_leading_system && message.role == Role::kSystem;
      guard_message(message, is_leading_system || message.role == Role::kAssistant, fitting.takes_calls,
                    !conversation.sights.empty());
    }

    if (const jinja::List tools = tool_values(conversation.tools); !tools.empty() && tool_habits.shows_tools) {
      settings.set("tools", tools);
    } else if (!tools.empty()) {
      if (messages.front().role != Role::kSystem) messages.insert(messages.begin(), Message{.role = Role::kSystem});
      append_paragraph(messages.front().content, tools_as_instructions(tools));
    }

    Message& last = messages.back();
    const bool continues = conversation.continue_final_message;
    const bool continues_reasoning = continues && thinks && last.content.empty() && !last.reasoning.empty() &&
                                     !mentions(conversation.messages.back().content, kThinkClose);
    if (continues) (continues_reasoning ? last.reasoning : last.content) += {kContinueMark, ' '};
    fit_history(messages, fitting);

    std::string text = run_template(messages, settings);
    std::vector<SightMark> marks;
    for (const Message& message : messages)
      split_at_marks(
          message.content, [](std::string_view) {}, [&](SightMark mark) { marks.push_back(mark); });
    if (!continues) {
      const bool in_reasoning = thinks && trim_end(text).ends_with(kThinkOpen);
      return {std::move(text), in_reasoning, marks};
    }
    const size_t end = text.find(kContinueMark);
    if (end == std::string::npos) fail("the last message cannot be continued: the chat template leaves it out");
    // A template that trims the message would have trimmed the spaces before the mark too.
    text.resize(text[end + 1] == ' ' ? end : trim_end(std::string_view(text).substr(0, end)).size());
    return {std::move(text), continues_reasoning, marks};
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
  bool needs_tools = false;  // it is never run without
  std::optional<jinja::Template> compiled;
  std::string problem;
  TemplateHabits habits;
  bool thinks = false;
  ToolHabits tool_habits;
  std::vector<std::string_view> efforts;  // rising
  std::optional<Token> turn_opener;
};

ChatFormat::ChatFormat(const Tokenizer& tokenizer, std::string_view source, std::string_view tool_source)
    : parts_(Parts::make(tokenizer, source, false)),
      tool_parts_(trim(tool_source).empty() ? nullptr : Parts::make(tokenizer, tool_source, true)) {}

ChatFormat::ChatFormat(ChatFormat&&) noexcept = default;
ChatFormat& ChatFormat::operator=(ChatFormat&&) noexcept = default;
ChatFormat::~ChatFormat() = default;

ChatPrompt ChatFormat::prompt(const Conversation& conversation) const {
  const Parts& parts = parts_for(!conversation.tools.empty());
  const Parts::Rendering rendering = parts.render(conversation);
  ChatPrompt prompt{.in_reasoning = rendering.in_reasoning};
  prompt.tokens = rendering.marks.empty() ? parts.tokenizer.encode_guarded(rendering.guarded_text)
                                          : encode_with_sights(parts.tokenizer, rendering.guarded_text, rendering.marks,
                                                               conversation.sights, prompt.pictures);
  prompt.boundaries = parts.boundaries(prompt.tokens);
  return prompt;
}

std::string ChatFormat::text(const Conversation& conversation) const {
  return without_guards(parts_for(!conversation.tools.empty()).render(conversation).guarded_text);
}

const std::string& ChatFormat::problem() const { return parts_->problem; }
bool ChatFormat::can_think() const { return parts_->thinks || parts_for(true).thinks; }
CallForm ChatFormat::call_form() const { return parts_for(true).tool_habits.form; }

const std::optional<OwnCallFormat>& ChatFormat::own_call_format() const {
  return parts_for(true).tool_habits.own_format;
}

const ChatFormat::Parts& ChatFormat::parts_for(bool has_tools) const {
  return has_tools && tool_parts_ ? *tool_parts_ : *parts_;
}

}  // namespace lockstep
