// Refuses a prompt that cannot fit at a cost that follows the context, not the prompt.
#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "server/api/dialect.h"

namespace lockstep {

// The most text that is templated, tokenized or decoded as one prompt, on any route.
size_t most_prompt_bytes(const Service& service);

// Each throws an ApiError past that limit.
void check_prompt_bytes(const Service& service, size_t bytes, const std::string& field);
void check_conversation_bytes(const Service& service, const Conversation& conversation, const std::string& field);

// Throws an ApiError if so many rows of pictures pass the context.
void check_picture_rows(const Service& service, int64_t rows, const std::string& field);
// Throws an ApiError for a prompt that the engine cannot take.
void check_prompt(const Service& service, const std::vector<Token>& tokens, const std::string& field,
                  std::string_view advice = {});

// The refusal of a conversation that is far too long. One that is near the context is left to be counted exactly.
std::optional<ApiError> refusal_of_long_chat(const Service& service, const Conversation& conversation,
                                             const std::string& field);

// The tokens of each of `prompts`, which are strings or lists of ids. It stops at the first that is far too long, and
// when the client leaves.
std::vector<ChatPrompt> read_raw_prompts(const Call& call, const std::vector<Field>& prompts, bool add_special_tokens);

}  // namespace lockstep
