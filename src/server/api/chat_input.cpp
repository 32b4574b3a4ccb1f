#include "server/api/chat_input.h"

#include <algorithm>

#include "text/tags.h"

namespace lockstep {
namespace {

// What a part holds in place of text; empty for one that is not an attachment.
std::string attachment_kind(std::string_view type) {
  for (const char* kind : {"image", "audio", "video", "file", "document", "screenshot"}) {
    if (type.find(kind) != std::string_view::npos) return kind;
  }
  return {};
}

bool names_thinking(const Conversation& conversation) {
  return conversation.thinking.has_value() || !conversation.effort.empty();
}

// With thinking off, templates write an empty reasoning block for the model, which then cannot open another.
bool closes_reasoning(const Tokenizer& tokenizer, std::span<const Token> prompt) {
  const std::string tail = tokenizer.decode(prompt.last(std::min<size_t>(prompt.size(), 4)));
  return trim_end(tail).ends_with(kThinkClose);
}

bool is_allowed(const ChatInput& chat, const Tool& tool) {
  return chat.allowed_tools.empty() || std::ranges::find(chat.allowed_tools, tool.name) != chat.allowed_tools.end();
}

// A model that is made to call when it would rather talk writes talk into the arguments, unless their types stop it.
// Null if a schema cannot be enforced, which is no fault in a tool that is not strict.
std::shared_ptr<const Grammar> grammar_if_all_were_strict(const Service& service, GrammarSpec spec) {
  for (CallRule& rule : spec.calls) rule.strict = true;
  try {
    return service.grammars.compile(spec);
  } catch (const Error&) {
    return nullptr;
  }
}

std::shared_ptr<const Grammar> chat_grammar(const Service& service, const ChatInput& chat, AnswerFormat format) {
  GrammarSpec& spec = format.spec;
  const bool strict = std::ranges::find(chat.strict, true) != chat.strict.end();
  const bool required = chat.tool_use == ToolUse::kRequired;
  const bool free_calls =
      spec.answer == GrammarSpec::Answer::kFree && !strict && !required && chat.allowed_tools.empty();
  if (chat.tool_use != ToolUse::kNever && !free_calls) {
    for (size_t i = 0; i < chat.conversation.tools.size(); ++i) {
      const Tool& tool = chat.conversation.tools[i];
      if (is_allowed(chat, tool)) spec.calls.push_back({tool, chat.strict[i]});
    }
    spec.call_form = service.chat.call_form();
    spec.call_required = required;
    spec.single_call = chat.single_call;
  }
  if (auto grammar = required ? grammar_if_all_were_strict(service, spec) : nullptr) return grammar;
  return compile_grammar(service, spec, format.field.empty() ? "tools" : format.field);
}

}  // namespace

Message& ChatInput::add_message(Role role) {
  // Another model has answered it, and refusing it now would block the chat for ever.
  if (role == Role::kAssistant) attachment.reset();
  return conversation.messages.emplace_back(Message{.role = role});
}

std::string ChatInput::read_content(const Field& content, Role role) {
  if (content.is_object() && content["type"].is_text() && content["text"].is_text()) return read_part(content, role);
  if (!content.is_list()) {
    const bool written_by_client = role == Role::kUser || role == Role::kSystem;
    if (written_by_client && content && !content.is_text()) content.expected("a string or a list of parts");
    return content.any_text();
  }
  const std::vector<Field> parts = content.items();
  const auto is_part = [](const Field& part) { return part.is_object() && (part["type"] || part["text"]); };
  // A tool's result may itself be a list.
  if (role == Role::kTool && !std::ranges::all_of(parts, is_part)) return content.json();
  std::string text;
  for (const Field& part : parts) text += read_part(part, role);
  return text;
}

std::string ChatInput::read_part(const Field& part, Role role) {
  if (!part.is_object()) return part.any_text();
  if (role == Role::kAssistant && is_reasoning_part(part)) return {};
  const std::string type = part["type"].any_text();
  if (const Field text = part["text"].otherwise(part["refusal"])) return text.any_text();
  if (type.ends_with("text")) return {};
  if (const Field source = part["source"]; source.is_object() && source["type"].any_text() == "text") {
    return source["data"].any_text();
  }
  const std::string kind = attachment_kind(type);
  if (kind.empty()) return role == Role::kAssistant ? std::string() : part.json();
  if (role == Role::kUser && !attachment) attachment = {part, kind};
  return fmt::format("[{} left out]", kind);
}

void ChatInput::add_tool(const Field& where, Tool tool, bool is_strict) {
  // A call spells the name between a tag's brackets, on one line.
  if (tool.name.empty() || tool.name.find_first_of("<>\n") != std::string::npos) {
    where["name"].expected("a name without angle brackets or line breaks");
  }
  conversation.tools.push_back(std::move(tool));
  strict.push_back(is_strict);
}

void ChatInput::allow_tool(const Field& where, const std::string& name) {
  if (std::ranges::find(conversation.tools, name, &Tool::name) == conversation.tools.end()) {
    where.expected("the name of one of the tools");
  }
  allowed_tools.push_back(name);
}

void ChatInput::require_tool(const Field& where, const std::string& name) {
  allow_tool(where, name);
  tool_use = ToolUse::kRequired;
  single_call = true;
}

void ChatInput::read_thinking(const Field& body) {
  const Field arguments = body["chat_template_kwargs"];
  const Field reasoning = body["reasoning"];
  const Field thinking = body["thinking"];
  if (arguments) conversation.template_arguments = arguments.require_object().json();
  conversation.effort = arguments["reasoning_effort"]
                            .otherwise(body["reasoning_effort"])
                            .otherwise(reasoning["effort"])
                            .otherwise(body["output_config"]["effort"])
                            .text_or("");

  Field budget = body["thinking_budget"].otherwise(arguments["thinking_budget"]).otherwise(reasoning["max_tokens"]);
  std::optional<bool> wanted;
  if (const Field enabled =
          arguments["enable_thinking"].otherwise(body["enable_thinking"]).otherwise(reasoning["enabled"])) {
    wanted = enabled.boolean();
  }
  if (thinking.is_object()) {
    wanted = wanted.value_or(thinking["type"].text_or("enabled") != "disabled");
    budget = budget.otherwise(thinking["budget_tokens"]);
  } else if (thinking) {
    wanted = wanted.value_or(thinking.boolean());
  }
  if (const int tokens = budget ? budget.integer(-1) : -1; tokens >= 0) {
    thinking_budget = tokens;
    if (conversation.effort.empty()) wanted = wanted.value_or(tokens > 0);
  }
  conversation.thinking = wanted;
}

Role read_role(const Field& turn) {
  const Field role = turn.require_object()["role"];
  const std::string name = role.is_text() ? role.text() : "";
  if (name == "system" || name == "developer") return Role::kSystem;
  if (name == "user") return Role::kUser;
  if (name == "assistant") return Role::kAssistant;
  if (name == "tool" || name == "function") return Role::kTool;
  role.expected("system, developer, user, assistant or tool");
}

bool is_reasoning_part(const Field& part) {
  const std::string type = part["type"].any_text();
  return type.ends_with("thinking") || type.starts_with("reasoning");
}

std::vector<Field> read_turns(const Field& history) {
  if (!history.first_item()) history.expected("a list of one message or more");
  return history.items();
}

Tool read_tool(const Field& definition, std::string_view schema_key) {
  const Field schema = definition.require_object()[schema_key];
  return {.name = definition["name"].text(),
          .description = definition["description"].text_or(""),
          .parameters = schema ? schema.require_object().json() : ""};
}

ToolUse read_tool_use(const Field& mode) {
  const std::string name = mode.text_or("auto");
  if (name == "auto") return ToolUse::kAuto;
  if (name == "none") return ToolUse::kNever;
  if (name == "required" || name == "any") return ToolUse::kRequired;
  mode.expected("auto, none, required or a tool");
}

ChatPrompt render_chat(const Service& service, ChatInput& chat) {
  if (chat.attachment) {
    chat.attachment->part.refuse(fmt::format("is not text: {} input is not served yet", chat.attachment->kind));
  }
  if (!names_thinking(chat.conversation)) chat.conversation.thinking = service.options.thinking;
  try {
    return service.chat.prompt(chat.conversation);
  } catch (const Error& error) {
    throw ApiError(400, fmt::format("{}: {}", chat.field, error.what()), chat.field);
  }
}

void prepare_chat(const Service& service, ChatInput& chat, AnswerFormat format, Job& job) {
  const std::vector<Tool>& tools = chat.conversation.tools;
  if (chat.tool_use == ToolUse::kRequired && tools.empty()) {
    throw ApiError(400, "tool_choice asks for a call, but tools holds no function", "tool_choice");
  }
  job.prompt_field = chat.field;
  const ChatPrompt& prompt = job.prompts.emplace_back(render_chat(service, chat));
  job.reply.in_reasoning = prompt.in_reasoning;
  job.reply.may_open_reasoning = service.chat.can_think() && !prompt.in_reasoning &&
                                 !chat.conversation.continue_final_message &&
                                 !closes_reasoning(service.tokenizer, prompt.tokens);
  job.reply.single_call = chat.single_call;
  job.thinking_budget = chat.thinking_budget;
  if (chat.tool_use != ToolUse::kNever) {
    job.reply.tools = tools;
    job.reply.own_calls = service.chat.own_call_format();
  } else if (const std::optional<Token> tag = service.tokenizer.find(kToolCallOpen); tag && !tools.empty()) {
    // The tools stay in the prompt, so that it still matches the cached one.
    forbid_token(job.settings, *tag);
  }
  job.grammar = chat_grammar(service, chat, std::move(format));
  add_end_tokens(service, job);
}

}  // namespace lockstep
