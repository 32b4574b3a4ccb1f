#pragma once

#include <vector>

#include "engine/round/round_tables.h"
#include "engine/sequence.h"

namespace lockstep {

// The next round: the work of each lane in it, and whose it is.
struct Plan {
  std::vector<LaneWork> work;
  std::vector<Sequence*> sequences;
  Instant start;
  int rows = 0;
  int prompt_rows = 0;
  int lanes_with_rows = 0;
  int mtp_depth = 0;
};

}  // namespace lockstep
