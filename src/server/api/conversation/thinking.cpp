#include "server/api/conversation/thinking.h"

#include <openssl/evp.h>

#include <algorithm>
#include <ranges>
#include <utility>

namespace lockstep {
namespace {

constexpr std::string_view kSealPrefix = "lockstep1:";

bool is_among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool means_no_thinking(std::string_view word) {
  return is_among(word, {"disabled", "disable", "off", "none", "false"});
}

// What one field says. What it leaves empty, the next may say.
struct ThinkingWish {
  std::optional<bool> on;
  std::string effort;
  std::optional<int> budget;

  void read_effort(const Field& field) {
    if (effort.empty()) effort = field.text_or("");
    if (means_no_thinking(effort)) effort = "none";
  }

  void read_budget(const Field& field) {
    if (const int tokens = field ? field.integer(-1) : -1; tokens >= 0)
      budget = std::min(tokens, budget.value_or(tokens));
  }

  // A boolean, or a word that may also be an effort.
  void read_switch(const Field& field) {
    if (!field) return;
    if (!field.is_text()) {
      on = on.value_or(field.boolean());
      return;
    }
    const std::string word = field.text();
    const bool is_level = is_among(word, {"minimal", "low", "medium", "high", "xhigh", "max"});
    if (!is_level && !means_no_thinking(word) &&
        !is_among(word, {"enabled", "adaptive", "auto", "on", "true", "between_tools"})) {
      field.expected("enabled, adaptive or disabled");
    }
    on = on.value_or(!means_no_thinking(word));
    if (is_level) read_effort(field);
  }

  // A switch, or an object that holds one beside an effort and a budget.
  void read_group(const Field& field) {
    if (!field.is_object()) return read_switch(field);
    read_switch(field["enabled"]);
    read_switch(field["type"]);
    read_effort(field["effort"]);
    for (const char* key : {"budget_tokens", "max_tokens", "budget"}) read_budget(field[key]);
  }
};

// Keeps the reasoning of the turn under way, and of that many before it. A turn starts where a user speaks.
void forget_reasoning(std::vector<Message>& messages, int kept_turns) {
  int turns = 0;
  bool answered = true;
  for (Message& message : std::views::reverse(messages)) {
    if (turns > kept_turns) message.reasoning.clear();
    if (message.role == Role::kUser && std::exchange(answered, false)) ++turns;
    answered = answered || message.role == Role::kAssistant;
  }
}

void read_context_edits(const Field& management, std::vector<Message>& messages) {
  for (const Field& edit : management.is_list() ? management.items() : management["edits"].items()) {
    if (!edit["type"].any_text().starts_with("clear_thinking")) {
      edit.refuse("is not served: shorten the history before sending it");
    }
    const Field keep = edit["keep"];
    if (keep.any_text() == "all" || keep["type"].any_text() == "all") continue;
    forget_reasoning(messages, keep["value"] ? keep["value"].integer(0) : 1);
  }
}

void read_reasoning_options(const Field& reasoning, ChatInput& chat) {
  if (reasoning["mode"].text_or("standard") != "standard") reasoning["mode"].expected("standard");
  if (reasoning["context"].any_text() == "current_turn") forget_reasoning(chat.conversation.messages, 0);
  if (reasoning["exclude"].boolean_or(false)) chat.hides_reasoning = true;
}

}  // namespace

void read_thinking(const Field& body, ChatInput& chat) {
  Conversation& conversation = chat.conversation;
  const Field arguments = body["chat_template_kwargs"];
  const Field reasoning = body["reasoning"];
  const Field thinking = body["thinking"];
  if (arguments) conversation.template_arguments = arguments.require_object().json();

  // A turn of the history may have set the effort.
  ThinkingWish wish{.effort = conversation.effort};
  wish.read_effort(arguments["reasoning_effort"]);
  wish.read_effort(body["reasoning_effort"]);
  wish.read_switch(arguments["enable_thinking"]);
  wish.read_switch(arguments["thinking"]);
  wish.read_switch(body["enable_thinking"]);
  for (const Field& group : {reasoning, thinking, setting_of(body, {"think"})}) wish.read_group(group);
  wish.read_effort(body["output_config"]["effort"]);
  for (const char* key : {"thinking_budget", "thinking_token_budget", "thinking_budget_tokens", "reasoning_budget",
                          "reasoning_budget_tokens", "max_thinking_tokens"}) {
    wish.read_budget(body[key]);
    wish.read_budget(arguments[key]);
  }
  if (wish.budget && wish.effort.empty()) wish.on = wish.on.value_or(*wish.budget > 0);
  if (thinking.is_object()) wish.on = wish.on.value_or(wish.effort != "none");
  conversation.thinking = wish.on;
  conversation.effort = wish.effort;
  chat.thinking_budget = wish.budget;

  const Field format = body["reasoning_format"];
  if (!is_among(format.text_or("auto"), {"auto", "parsed", "deepseek", "hidden"})) {
    format.expected("auto, parsed, deepseek or hidden, since reasoning is never left in the answer");
  }
  chat.hides_reasoning = !body["include_reasoning"].boolean_or(true) || format.any_text() == "hidden";
  if (reasoning.is_object()) read_reasoning_options(reasoning, chat);
  read_context_edits(body["context_management"], conversation.messages);
}

std::string sealed_reasoning(std::string_view reasoning) {
  std::string digits(4 * (reasoning.size() / 3 + 1) + 1, '\0');
  digits.resize(static_cast<size_t>(EVP_EncodeBlock(reinterpret_cast<unsigned char*>(digits.data()),
                                                    reinterpret_cast<const unsigned char*>(reasoning.data()),
                                                    static_cast<int>(reasoning.size()))));
  return std::string(kSealPrefix) + digits;
}

std::string unsealed_reasoning(std::string_view sealed) {
  if (!sealed.starts_with(kSealPrefix)) return {};
  const std::string_view digits = sealed.substr(kSealPrefix.size());
  std::string bytes(digits.size(), '\0');
  const int size =
      EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                      reinterpret_cast<const unsigned char*>(digits.data()), static_cast<int>(digits.size()));
  // The library decodes padding as zeros.
  const auto padding = static_cast<int>(std::ranges::count(digits, '='));
  bytes.resize(static_cast<size_t>(std::max(size - padding, 0)));
  return valid_utf8(bytes);
}

}  // namespace lockstep
