#pragma once

#include <optional>
#include <string>

#include "checkpoint/formats/safetensors.h"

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
  bool is_template_given = false;  // by the operator, in place of the files'
  // Of an update: the files of earlier checkpoints, for the parts that it lacks.
  std::vector<Mapping> head_memory;
  std::vector<Mapping> tower_memory;
};

TensorStore read_folder_tensors(const std::filesystem::path& folder, const ShardMapper& stand_ins = {});

}  // namespace lockstep
