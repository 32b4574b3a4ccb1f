#pragma once

#include <map>
#include <optional>
#include <string>

#include "checkpoint/formats/safetensors.h"

namespace lockstep {

// What a checkpoint's files hold, whether they were read or generated.
struct CheckpointContents {
  std::string name;
  std::string config;
  std::string config_name = "config.json";  // for errors
  bool is_gguf = false;
  std::optional<std::string> generation_config;
  std::string tokenizer;
  std::string tokenizer_config = "{}";
  std::string chat_template;
  std::string tool_template;
  std::string processors = "{}";  // see read_processor_files
  TensorStore tensors;
  bool is_template_given = false;  // by the operator, in place of the files'
  // The files of these parts, if they are not the trunk's: GGUF files of their own, or those of an earlier checkpoint.
  std::vector<Mapping> head_memory;
  std::vector<Mapping> tower_memory;
};

// With `stand_ins`, by path, those shards need not be there.
using StandIns = std::map<std::filesystem::path, Mapping>;
TensorStore read_folder_tensors(const std::filesystem::path& folder, const std::string& config,
                                const StandIns& stand_ins = {});

}  // namespace lockstep
