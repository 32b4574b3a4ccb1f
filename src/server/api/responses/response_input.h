#pragma once

#include "server/api/chat_input.h"

namespace lockstep {

// The conversation of a Responses request.
ChatInput read_response_input(const Call& call);

}  // namespace lockstep
