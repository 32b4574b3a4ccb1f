#pragma once

#include <string_view>

#include "server/http/exchange.h"
#include "server/job.h"

namespace lockstep {

enum class RequestLog { kNothing, kText, kJson };

inline constexpr int kClientGoneStatus = 499;  // as nginx logs it

// One line on standard error. `note` must not quote the request: prompts and keys stay out of logs.
void log_request(RequestLog form, const HttpRequest& request, int status, const Usage& usage,
                 std::string_view note = {});

}  // namespace lockstep
