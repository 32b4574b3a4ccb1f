// Every spelling of thinking: whether, how hard, how long, and who sees it.
#pragma once

#include <string>
#include <string_view>

#include "server/api/chat_input.h"

namespace lockstep {

// After the history, since some fields take reasoning out of it.
void read_thinking(const Field& body, ChatInput& chat);

// Reasoning as the opaque string that clients give back unread. It is encoded, not encrypted.
std::string sealed_reasoning(std::string_view reasoning);
// Empty for a string that another server made.
std::string unsealed_reasoning(std::string_view sealed);

}  // namespace lockstep
