#include "server/api/conversation/builtin_tools.h"

#include <algorithm>
#include <array>

namespace lockstep {
namespace {

constexpr auto kBuiltinTools = std::to_array<BuiltinTool>({
    {ToolStyle::kMessages, "bash", "", "Runs a command in a bash shell that keeps its state between calls.",
     R"({"type": "object", "properties": {"command": {"type": "string"},
         "restart": {"type": "boolean", "description": "Starts a new shell, in place of a command."}}})"},
    {ToolStyle::kMessages, "text_editor", "",
     "Shows a file or folder (view), writes file_text to a file (create), replaces the one occurrence of old_str by "
     "new_str (str_replace), or adds insert_text after the line insert_line (insert).",
     R"({"type": "object", "properties": {"command": {"enum": ["view", "create", "str_replace", "insert"]},
         "path": {"type": "string"}, "view_range": {"type": "array", "items": {"type": "integer"}},
         "file_text": {"type": "string"}, "old_str": {"type": "string"}, "new_str": {"type": "string"},
         "insert_line": {"type": "integer"}, "insert_text": {"type": "string"}}, "required": ["command", "path"]})"},
    {ToolStyle::kMessages, "memory", "",
     "Keeps files under /memories between conversations. Shows one or a folder (view), writes file_text (create), "
     "replaces old_str by new_str (str_replace), adds insert_text after the line insert_line (insert), removes one "
     "(delete), or moves old_path to new_path (rename).",
     R"({"type": "object", "properties": {
         "command": {"enum": ["view", "create", "str_replace", "insert", "delete", "rename"]},
         "path": {"type": "string"}, "view_range": {"type": "array", "items": {"type": "integer"}},
         "file_text": {"type": "string"}, "old_str": {"type": "string"}, "new_str": {"type": "string"},
         "insert_line": {"type": "integer"}, "insert_text": {"type": "string"}, "old_path": {"type": "string"},
         "new_path": {"type": "string"}}, "required": ["command"]})"},
    {ToolStyle::kMessages, "computer"},
    {ToolStyle::kMessages, "computer_toolset"},
    {ToolStyle::kMessages, "browser_toolset"},
    {ToolStyle::kMessages, "mcp_toolset"},
    {ToolStyle::kResponses, "tool_search", "tool_search_call", "Finds more tools, which can then be called.",
     R"({"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]})"},
    {ToolStyle::kResponses, "shell", "shell_call", "Runs shell commands, in order.",
     R"({"type": "object", "properties": {"commands": {"type": "array", "items": {"type": "string"}},
         "timeout_ms": {"type": "integer"}}, "required": ["commands"]})"},
    {ToolStyle::kResponses, "apply_patch", "apply_patch_call",
     "Creates, changes or deletes one file. In a new file's diff each line starts with +. In a change's diff each hunk "
     "starts with a line @@, and its lines with a space, - or +.",
     R"({"type": "object", "properties": {"type": {"enum": ["create_file", "update_file", "delete_file"]},
         "path": {"type": "string"}, "diff": {"type": "string"}}, "required": ["type", "path"]})"},
    {ToolStyle::kResponses, "local_shell"},
    {ToolStyle::kResponses, "computer"},
    {ToolStyle::kResponses, "computer_use"},
    {ToolStyle::kResponses, "computer_use_preview"},
    {ToolStyle::kResponses, "mcp"},
});

}  // namespace

const BuiltinTool* find_builtin_tool(std::string_view type, ToolStyle style) {
  if (style == ToolStyle::kMessages) type = type.substr(0, type.find("_20"));
  const auto* found = std::ranges::find_if(
      kBuiltinTools, [&](const BuiltinTool& tool) { return tool.style == style && tool.type == type; });
  return found == kBuiltinTools.end() ? nullptr : found;
}

}  // namespace lockstep
