#pragma once

#include <span>
#include <vector>

#include "engine/round/workspace.h"

namespace lockstep {

struct RehearsalShape {
  int lanes = 1;
  int rows = 1;         // of all lanes together, shared evenly
  int depth = 0;        // drafts for the MTP layer to make
  bool prompt = false;  // the rows are prompt chunks, each of which draws once; else windows
  SamplingSettings settings = {.temperature = 0};
};

// Rounds of random tokens, for timing. It takes the workspace's lanes and pages, so no request may hold any.
class Rehearsal {
 public:
  // Every round starts at position `context`. With `read_context` the lanes first read that many random tokens;
  // without, their pages hold zeros. Lanes share pages if the pool is too small.
  Rehearsal(Workspace& workspace, int lanes, int context, bool read_context);

  // The work of one round with fresh tokens, for Round::run or Round::profile. It must be run before the next call.
  std::span<const LaneWork> next(const RehearsalShape& shape);
  // Runs one round, and returns its seconds.
  double time(const RehearsalShape& shape);

 private:
  void map_pages(int lane, int tokens);
  void randomize(std::span<Token> tokens);

  Workspace& workspace_;
  int context_;
  uint64_t counter_ = 0;
  int next_page_ = 0;
  std::vector<std::vector<Token>> tokens_;
  std::vector<int> mapped_pages_;
  std::vector<LaneWork> work_;
};

}  // namespace lockstep
