#pragma once

#include "server/http/exchange.h"
#include "server/service.h"

namespace lockstep {

// Answers any request, a bad one with an error in its dialect's shape. Only ClientGone leaves it.
void answer(Service& service, const HttpRequest& request, Responder& responder);

}  // namespace lockstep
