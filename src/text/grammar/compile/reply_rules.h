#pragma once

#include <map>
#include <memory>
#include <string>

#include "text/grammar/grammar.h"
#include "text/grammar/program.h"
#include "text/grammar/schema/schema.h"

namespace lockstep::grammar {

// The rules of a whole reply, and the schemas that it is checked against once it is finished.
struct ReplyRules {
  Program program;
  std::unique_ptr<Schema> answer_schema;
  std::multimap<std::string, std::unique_ptr<Schema>> tool_schemas;  // null for a tool that is not strict

  [[nodiscard]] size_t size_bytes() const;
};

// Throws an Error for what cannot be enforced.
ReplyRules reply_rules(const GrammarSpec& spec, Effort& effort);

}  // namespace lockstep::grammar
