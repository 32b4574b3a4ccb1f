// Tools that a client runs and names only by their type, since their makers' models know them by heart.
#pragma once

#include <string_view>

#include "server/api/conversation/tool_set.h"

namespace lockstep {

struct BuiltinTool {
  ToolStyle style;
  std::string_view type;       // in Messages, without its date
  std::string_view call_type;  // in Responses
  std::string_view description;
  std::string_view parameters;  // empty if it is not served
};

// Null if there is none of that type.
const BuiltinTool* find_builtin_tool(std::string_view type, ToolStyle style);

}  // namespace lockstep
