#pragma once

#include <memory>

#include "ops/backend.h"
#include "ranks/sockets.h"

namespace lockstep {

class Checkpoint;

// Does this rank's part of all that rank 0 does, until that stops. Throws an Error if a rank is lost.
void follow_leader(const Backend& own, std::unique_ptr<Checkpoint> checkpoint, RankSockets sockets);

}  // namespace lockstep
