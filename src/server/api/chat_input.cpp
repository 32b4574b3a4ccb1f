#include "server/api/chat_input.h"

#include <algorithm>

#include "server/api/conversation/thinking.h"
#include "server/api/conversation/turns.h"
#include "server/api/unserved_fields.h"
#include "server/limits/prompt_limits.h"
#include "text/tags.h"

namespace lockstep {
namespace {

void default_thinking(const Service& service, Conversation& conversation) {
  if (!conversation.effort.empty()) return;
  if (!conversation.thinking) conversation.thinking = service.options.thinking;
  conversation.effort = service.options.reasoning_effort;
}

// With thinking off, templates write an empty reasoning block for the model, which then cannot open another.
bool closes_reasoning(const Tokenizer& tokenizer, std::span<const Token> prompt) {
  const std::string tail = tokenizer.decode(prompt.last(std::min<size_t>(prompt.size(), 4)));
  return trim_end(tail).ends_with(kThinkClose);
}

// A model that is made to call when it would rather talk writes talk into the arguments, unless their types stop it.
// Null if a schema cannot be enforced, which is no fault in a tool that is not strict.
std::shared_ptr<const Grammar> grammar_if_all_were_strict(const Call& call, GrammarSpec spec) {
  for (CallRule& rule : spec.calls) rule.strict = true;
  try {
    return compile_grammar(call, spec, "tools");
  } catch (const ApiError& error) {
    if (error.status() != 400) throw;
    return nullptr;
  }
}

void set_chat_grammar(const Call& call, const ChatInput& chat, AnswerFormat format, Job& job) {
  GrammarSpec& spec = format.spec;
  const ToolSet& tools = chat.tools;
  std::vector<CallRule> rules = tools.callable();
  const bool strict = std::ranges::any_of(rules, &CallRule::strict);
  const bool required = tools.use() == ToolUse::kRequired;
  const bool free_calls = spec.answer == GrammarSpec::Answer::kFree && !strict && !required && !tools.is_narrowed();
  if (tools.use() != ToolUse::kNever && !free_calls) {
    spec.calls = std::move(rules);
    spec.call_form = call.service.chat.call_form();
    spec.call_required = required;
    spec.single_call = tools.max_calls() == 1;
  }
  std::shared_ptr<const Grammar> grammar = required ? grammar_if_all_were_strict(call, spec) : nullptr;
  if (!grammar) grammar = compile_grammar(call, spec, format.field.empty() ? "tools" : format.field);
  set_grammar(job, spec, std::move(grammar));
}

// No template knows this setting, so it is said in words, after the system turns that open the chat.
void add_verbosity(const Field& verbosity, std::vector<Message>& messages) {
  const std::string level = verbosity.text_or("medium");
  if (level == "medium") return;
  if (level != "low" && level != "high") verbosity.expected("low, medium or high");
  const auto is_system = [](const Message& message) { return message.role == Role::kSystem; };
  messages.insert(std::ranges::find_if_not(messages, is_system),
                  {.role = Role::kSystem,
                   .content = level == "low" ? "Keep your answers short." : "Give full and detailed answers."});
}

[[noreturn]] void refuse_attachment(const ChatInput::Attachment& attachment, bool sees) {
  const auto& [part, kind] = attachment;
  if (kind != "image" && kind != "video") part.refuse(fmt::format("is not text: {} input is not served", kind));
  if (!sees) part.refuse(fmt::format("is not text: {} input is not served without a vision tower", kind));
  part.refuse(fmt::format(
      "must hold its {} as a data URL, in a user's turn or a tool's result: file ids and references are not served",
      kind));
}

}  // namespace

Message& ChatInput::add_message(Role role) {
  // Another model has answered it, and refusing it now would block the chat for ever.
  if (role == Role::kAssistant) attachment.reset();
  return conversation.messages.emplace_back(Message{.role = role});
}

ChatInput begin_chat(const Call& call, const std::string& field, ToolStyle style) {
  const Field& body = call.body;
  refuse_unserved_chat_fields(body, field);
  if (const Field special = body["add_special_tokens"];
      special.boolean_or(false) && !call.service.tokenizer.encode("", true).empty()) {
    special.refuse("is not served in a chat: the template writes them");
  }
  ChatInput chat{.field = field, .tools = ToolSet(body["tools"], style), .sees = call.service.sights != nullptr};
  for (const char* key : {"system", "system_prompt", "instructions"}) read_system_prompt(body[key], chat);
  return chat;
}

void end_chat(const Field& body, ChatInput& chat) {
  Conversation& conversation = chat.conversation;
  chat.tools.read_choice(body);
  conversation.tools = chat.tools.at_top();
  read_thinking(body, chat);
  add_verbosity(body["verbosity"].otherwise(body["text"]["verbosity"]), conversation.messages);
  conversation.continue_final_message = body["continue_final_message"].boolean_or(conversation.continue_final_message);
  conversation.add_generation_prompt =
      body["add_generation_prompt"].boolean_or(true) && !conversation.continue_final_message;
}

ChatPrompt render_chat(const Call& call, ChatInput& chat, SightUse use) {
  const Service& service = call.service;
  if (chat.attachment) refuse_attachment(*chat.attachment, chat.sees);
  check_conversation_bytes(service, chat.conversation, chat.field);
  default_thinking(service, chat.conversation);
  chat.conversation.sights = read_sights(call, chat.sights, use, chat.field);
  try {
    return service.chat.prompt(chat.conversation);
  } catch (const Error& error) {
    throw refusal_by("the chat template", chat.field, error);
  }
}

void prepare_chat(const Call& call, ChatInput& chat, Job& job) {
  const Service& service = call.service;
  const ToolSet& tools = chat.tools;
  AnswerFormat format = read_answer_format(call.body);
  job.prompt_field = chat.field;
  default_thinking(service, chat.conversation);
  job.refusal = refusal_of_long_chat(service, chat.conversation, chat.field);
  if (job.refusal) return;
  const ChatPrompt& prompt = job.prompts.emplace_back(render_chat(call, chat, SightUse::kReading));
  job.reply.in_reasoning = prompt.in_reasoning;
  job.reply.may_open_reasoning = service.chat.can_think() && !prompt.in_reasoning &&
                                 !chat.conversation.continue_final_message &&
                                 !closes_reasoning(service.tokenizer, prompt.tokens);
  job.reply.single_call = tools.max_calls() == 1;
  if (tools.max_calls() > 1) job.max_calls = tools.max_calls();
  job.hides_reasoning = chat.hides_reasoning;
  job.thinking_budget = chat.thinking_budget;
  if (tools.use() != ToolUse::kNever) {
    job.reply.tools = tools.known();
    job.reply.own_calls = service.chat.own_call_format();
  } else if (const std::optional<Token> tag = service.tokenizer.find(kToolCallOpen); tag && !tools.at_top().empty()) {
    // The tools stay in the prompt, so that it still matches the cached one.
    forbid_token(job.settings, *tag);
  }
  set_chat_grammar(call, chat, std::move(format), job);
  add_end_tokens(service, job);
}

}  // namespace lockstep
