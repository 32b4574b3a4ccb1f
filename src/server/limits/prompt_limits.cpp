#include "server/limits/prompt_limits.h"

#include <algorithm>

namespace lockstep {
namespace {

constexpr size_t kMostRawPromptTokens = 1 << 24;
constexpr size_t kUsualBytesPerToken = 4;

size_t context_of(const Service& service) { return static_cast<size_t>(service.engine.context()); }

// Ordinary text that fits the context is shorter than this, and any text that is shorter is quickly tokenized.
size_t suspect_bytes(const Service& service) { return std::max<size_t>(8 * context_of(service), 256 << 10); }

// Agents match these words to start compacting.
ApiError prompt_too_long(const Service& service, size_t tokens, const std::string& field, std::string_view more = {}) {
  return {400,
          fmt::format("prompt is too long: {0} tokens > {1} maximum. "
                      "This model's maximum context length is {1} tokens.{2}",
                      std::max(tokens, context_of(service) + 1), context_of(service), more),
          field, kContextLengthExceeded};
}

ApiError prompt_too_large(const Service& service, size_t bytes, const std::string& field) {
  return prompt_too_long(
      service, bytes / kUsualBytesPerToken, field,
      fmt::format(" The count is an estimate: a prompt is read only up to {} bytes.", most_prompt_bytes(service)));
}

// Counts a piece at a time, since one word of megabytes would take seconds, and stops once the context is passed.
std::optional<ApiError> refusal_of_long_text(const Service& service, std::string_view text, const std::string& field) {
  constexpr size_t kPieceBytes = 64 << 10;
  constexpr size_t kTokensPerCut = 64;  // more than cutting a word, a character or an added token can add
  if (text.size() <= suspect_bytes(service)) return std::nullopt;
  if (text.size() > most_prompt_bytes(service)) return prompt_too_large(service, text.size(), field);
  size_t tokens = 0;
  for (size_t read = 0, pieces = 1; read < text.size(); ++pieces) {
    const std::string_view piece = text.substr(read, kPieceBytes);
    tokens += service.tokenizer.encode(piece).size();
    read += piece.size();
    if (tokens > context_of(service) + pieces * kTokensPerCut) {
      return prompt_too_long(service, tokens * text.size() / read, field, " The count is an estimate.");
    }
  }
  return std::nullopt;
}

size_t conversation_bytes(const Conversation& conversation) {
  constexpr size_t kEntryBytes = 128;  // a template works on each turn, call and tool, however short
  size_t bytes = conversation.template_arguments.size();
  for (const Message& message : conversation.messages) {
    bytes += kEntryBytes + message.content.size() + message.reasoning.size() + message.tool_call_id.size();
    for (const ToolCall& call : message.tool_calls) {
      bytes += kEntryBytes + call.id.size() + call.name.size() + call.arguments.size();
    }
  }
  for (const Tool& tool : conversation.tools) {
    bytes += kEntryBytes + tool.name.size() + tool.description.size() + tool.parameters.size();
  }
  return bytes;
}

}  // namespace

size_t most_prompt_bytes(const Service& service) { return std::max<size_t>(32 * context_of(service), 8 << 20); }

void check_prompt_bytes(const Service& service, size_t bytes, const std::string& field) {
  if (bytes > most_prompt_bytes(service)) throw prompt_too_large(service, bytes, field);
}

void check_conversation_bytes(const Service& service, const Conversation& conversation, const std::string& field) {
  check_prompt_bytes(service, conversation_bytes(conversation), field);
}

void check_picture_rows(const Service& service, int64_t rows, const std::string& field) {
  if (rows > service.engine.context()) throw prompt_too_long(service, rows, field, " That counts only its pictures.");
}

void check_prompt(const Service& service, const std::vector<Token>& tokens, const std::string& field,
                  std::string_view advice) {
  if (tokens.empty()) throw ApiError(400, field + " holds no tokens", field);
  if (tokens.size() > context_of(service)) throw prompt_too_long(service, tokens.size(), field, advice);
  if (const Token highest = std::ranges::max(tokens); highest >= service.vocabulary) {
    throw ApiError(400, fmt::format("{} holds token {}, which the model lacks", field, highest), field);
  }
}

std::optional<ApiError> refusal_of_long_chat(const Service& service, const Conversation& conversation,
                                             const std::string& field) {
  const size_t bytes = conversation_bytes(conversation);
  if (bytes <= suspect_bytes(service)) return std::nullopt;
  if (bytes > most_prompt_bytes(service)) return prompt_too_large(service, bytes, field);
  // Only the template knows how much of it is left out, such as past reasoning.
  try {
    return refusal_of_long_text(service, service.chat.text(conversation), field);
  } catch (const Error& error) {
    return refusal_by("the chat template", field, error);
  }
}

std::vector<ChatPrompt> read_raw_prompts(const Call& call, const std::vector<Field>& prompts, bool add_special_tokens) {
  const Service& service = call.service;
  const std::string field = "prompt";
  const bool large = call.request.body.size() > suspect_bytes(service);
  std::vector<ChatPrompt> read;
  size_t total = 0;
  for (const Field& prompt : prompts) {
    std::vector<Token>& tokens = read.emplace_back().tokens;
    if (prompt.is_text()) {
      const std::string text = prompt.text();
      if (const auto refusal = refusal_of_long_text(service, text, field)) throw ApiError(*refusal);
      tokens = service.tokenizer.encode(text, add_special_tokens);
    } else {
      if (!prompt.is_list()) prompt.expected("a string or a list of token ids");
      tokens = prompt.integers(0, service.vocabulary - 1);
    }
    if (!large) continue;
    check_prompt(service, tokens, field);
    total += tokens.size();
    if (total > kMostRawPromptTokens) {
      throw ApiError(400, fmt::format("prompt holds more than {} tokens in all", kMostRawPromptTokens), field);
    }
    call.check_client();
  }
  return read;
}

}  // namespace lockstep
