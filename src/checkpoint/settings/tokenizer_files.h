// Finds a folder's tokenizer settings and chat templates where transformers' AutoTokenizer finds them.
#pragma once

#include <filesystem>

#include "checkpoint/contents.h"

namespace lockstep {

inline constexpr const char* kToolTemplateFile = "additional_chat_templates/tool_use.jinja";
inline constexpr const char* kDefaultTemplateFile = "additional_chat_templates/default.jinja";

// Fills in the tokenizer, its config and the templates. `contents` already holds config.json.
void read_tokenizer_files(const std::filesystem::path& folder, CheckpointContents& contents);

}  // namespace lockstep
