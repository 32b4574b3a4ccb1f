// Lets the Python tests put src/text beside `tokenizers` and `jinja2`. It answers each line of JSON with one.
#include <exception>
#include <iostream>
#include <optional>
#include <string>

#include "checkpoint/checkpoint.h"
#include "text/chat/chat_format.h"
#include "text/jinja/json.h"
#include "text/jinja/operators.h"
#include "text/jinja/template.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

using jinja::Value;

Value field(const Value& object, const char* name) { return jinja::get_item(object, name); }

Value token_list(const std::vector<Token>& tokens) {
  jinja::List ids;
  for (const Token token : tokens) ids.emplace_back(int64_t{token});
  return ids;
}

Message read_message(const Value& message) {
  const std::map<std::string, Role> roles = {
      {"system", Role::kSystem}, {"user", Role::kUser}, {"assistant", Role::kAssistant}, {"tool", Role::kTool}};
  Message result{.role = roles.at(field(message, "role").string()),
                 .content = field(message, "content").text(),
                 .reasoning = field(message, "reasoning_content").text(),
                 .tool_call_id = field(message, "tool_call_id").text(),
                 .name = field(message, "name").text()};
  for (const Value& call : field(message, "tool_calls").elements()) {
    const Value function = field(call, "function");
    result.tool_calls.push_back(
        {field(call, "id").text(), field(function, "name").text(), jinja::write_json(field(function, "arguments"))});
  }
  return result;
}

Conversation read_conversation(const Value& request) {
  Conversation conversation{.template_arguments = jinja::write_json(field(request, "settings")),
                            .add_generation_prompt = field(request, "add_generation_prompt").truth(),
                            .continue_final_message = field(request, "continue_final_message").truth()};
  const Value messages = field(request, "messages");
  for (const Value& message : messages.list()) conversation.messages.push_back(read_message(message));
  for (const Value& tool : field(request, "tools").elements()) {
    const Value function = field(tool, "function");
    conversation.tools.push_back({field(function, "name").text(), field(function, "description").text(),
                                  jinja::write_json(field(function, "parameters"))});
  }
  return conversation;
}

struct Loaded {
  std::optional<Tokenizer> tokenizer;
  std::optional<Checkpoint> checkpoint;  // whose templates serve where a request brings none
};

Value answer(const Value& request, Loaded& loaded) {
  auto& [tokenizer, checkpoint] = loaded;
  const std::string action = field(request, "action").string();
  const std::string text = field(request, "text").text();
  if (action == "render") return jinja::Template(text).render(field(request, "variables").dict());
  if (action == "load") return int64_t{tokenizer.emplace(text, field(request, "config").text()).size()};
  if (action == "open") {
    checkpoint.emplace(text);
    return int64_t{tokenizer.emplace(checkpoint->tokenizer_json(), checkpoint->tokenizer_config_json()).size()};
  }
  if (action == "encode") {
    const std::vector<Token> tokens = tokenizer.value().encode(text, true);
    return jinja::List{token_list(tokens), tokenizer->decode(tokens)};
  }
  const ChatFormat format =
      text.empty() ? ChatFormat(tokenizer.value(), checkpoint.value().chat_template(), checkpoint->tool_template())
                   : ChatFormat(tokenizer.value(), text);
  const Conversation conversation = read_conversation(request);
  return jinja::List{token_list(format.prompt(conversation).tokens), format.text(conversation)};
}

void answer_lines() {
  Loaded loaded;
  for (std::string line; std::getline(std::cin, line);) {
    jinja::Dict reply;
    try {
      reply.set("result", answer(jinja::read_json(line).value(), loaded));
    } catch (const std::exception& error) {
      reply.set("error", error.what());
    }
    std::cout << jinja::write_json(reply) << '\n' << std::flush;
  }
}

}  // namespace
}  // namespace lockstep

int main() {
  try {
    lockstep::answer_lines();
    return 0;
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
