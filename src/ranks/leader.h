#pragma once

#include <memory>

#include "ops/backend.h"
#include "ranks/meeting.h"

namespace lockstep {

// Rank 0's backend, on which a model is loaded and run as on any other. The followers then do their part of all that it
// does. `own` has its place set, and stays fit to be used alone.
std::unique_ptr<Backend> lead_ranks(const Backend& own, Followers followers);

}  // namespace lockstep
