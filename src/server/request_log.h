#pragma once

#include <string_view>

#include "server/api/api_error.h"
#include "server/http/exchange.h"
#include "server/job.h"

namespace lockstep {

enum class RequestLog { kNothing, kText, kJson };

inline constexpr int kClientGoneStatus = 499;  // as nginx logs it

// A refusal's message may quote the request, so only its field is logged.
std::string_view loggable(const ApiError& error);

// One line on standard error. `note` must not quote the request: prompts and keys stay out of logs.
void log_request(RequestLog form, const HttpRequest& request, int status, const Usage& usage,
                 std::string_view note = {});

}  // namespace lockstep
