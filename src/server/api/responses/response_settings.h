#pragma once

#include "server/api/dialect.h"

namespace lockstep {

// The members of a response that repeat its request. Open Responses requires each, in every event that holds one.
Json response_settings(const Field& body, const Job& job);

}  // namespace lockstep
