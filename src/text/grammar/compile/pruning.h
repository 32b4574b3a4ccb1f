// Finds which rules have values, though they refer to each other in cycles, and takes out the rest.
#pragma once

#include <string>
#include <vector>

#include "text/grammar/program.h"

namespace lockstep::grammar {

// One of the cases of a node.
struct DraftCase {
  std::vector<Option> options;
  std::string refusal;  // if it cannot be enforced
  bool is_null = false;
  std::string unique_refusal;  // what to say if its array turns out to have items that cannot be kept apart
};

// Gives the nodes from `first_node` on their options. A case that cannot be enforced is left out if its node has
// another, besides null. If not, the refusal passes to the cases that hold the node; the first node's is thrown.
void prune(Program& program, int first_node, std::vector<std::vector<DraftCase>> drafts, Effort& effort);

}  // namespace lockstep::grammar
