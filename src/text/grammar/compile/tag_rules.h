#pragma once

#include "text/chat/conversation.h"
#include "text/grammar/program.h"
#include "text/grammar/schema/schema.h"

namespace lockstep::grammar {

// Adds the rules for the objects of `node` as a call's <parameter> tags, and returns their node. Throws an Error if a
// name or a value cannot be written there.
int add_tag_rules(Program& program, int node, const Tool& tool, const Schema& schema, Effort& effort);

}  // namespace lockstep::grammar
