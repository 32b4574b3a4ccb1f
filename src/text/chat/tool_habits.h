// Finds out, by trying it, how a template shows tools, calls and results.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "text/chat/conversation.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

struct ToolHabits {
  bool shows_tools = false;
  bool shows_calls = false;
  bool shows_parallel_calls = false;  // several in one turn
  bool shows_results = false;
  bool uses_tags = false;  // <tool_call>
  // It raises without what requests may leave out, or cannot say.
  bool needs_description = false;
  bool needs_properties = false;
  bool needs_result_names = false;
  bool needs_short_ids = false;  // nine letters and digits
  CallForm form = CallForm::kJson;
  std::optional<OwnCallFormat> own_format;  // if it shows tools and uses no tags
};

// What the template writes for these messages and tools. Nothing if it raises.
using TemplateTrial = std::function<std::optional<std::string>(const std::vector<Message>&, const std::vector<Tool>&)>;

// One that a template which walks through a schema can take.
Tool trial_tool();

ToolHabits study_tools(const Tokenizer& tokenizer, const TemplateTrial& attempt);

}  // namespace lockstep
