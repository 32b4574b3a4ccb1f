#include "server/job.h"

#include <algorithm>

namespace lockstep {

std::vector<Token> Choice::token_ids(size_t first) const {
  std::vector<Token> ids;
  for (size_t i = first; i < tokens.size(); ++i) ids.push_back(tokens[i].token);
  return ids;
}

std::string Choice::text_of(Part::Kind kind) const {
  std::string text;
  for (const Part& part : parts) {
    if (part.kind == kind) text += part.text;
  }
  return text;
}

Usage usage_of(const Job& job, const std::vector<Choice>& choices) {
  Usage usage;
  // A choice that waits for its sibling's reading of the prompt finds it cached, which saved the client nothing.
  std::vector<int> least_cached;
  for (const ChatPrompt& prompt : job.prompts) {
    usage.prompt_tokens += std::ssize(prompt.tokens);
    least_cached.push_back(choices.empty() ? 0 : static_cast<int>(prompt.tokens.size()));
  }
  for (const Choice& choice : choices) {
    usage.reply_tokens += std::ssize(choice.tokens);
    usage.reasoning_tokens += choice.reasoning_tokens;
    least_cached[choice.prompt] = std::min(least_cached[choice.prompt], choice.cached_tokens);
  }
  for (const int cached : least_cached) usage.cached_tokens += cached;
  return usage;
}

}  // namespace lockstep
