// When to ask the hub again, and after how long. Both are as huggingface_hub has them.
#pragma once

#include "checkpoint/hub/http.h"

namespace lockstep {

// After the last of `failures` in a row: says why, and waits for as long as the reply asks, or longer each time. False,
// at once, if the request would fare no better or has failed too often.
bool wait_to_retry(const HttpReply& reply, int failures);

}  // namespace lockstep
