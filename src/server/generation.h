#pragma once

#include "server/api/dialect.h"

namespace lockstep {

// Runs the dialect's job to its end and answers, whole or streamed. It throws an ApiError only while nothing has been
// sent. However it leaves, the engine stops working on the job within a round.
void generate(const Call& call, Dialect& dialect, Responder& responder);

}  // namespace lockstep
