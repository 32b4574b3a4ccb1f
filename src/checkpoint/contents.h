#pragma once

#include <optional>
#include <string>

#include "checkpoint/tensors.h"

namespace lockstep {

// What a checkpoint's files hold, whether they were read or generated.
struct CheckpointContents {
  std::string name;
  std::string config;
  std::optional<std::string> generation_config;
  std::string tokenizer;
  std::string tokenizer_config = "{}";
  std::string chat_template;
  std::string tool_template;
  std::string processors = "{}";  // see read_processor_files
  TensorStore tensors;
};

}  // namespace lockstep
