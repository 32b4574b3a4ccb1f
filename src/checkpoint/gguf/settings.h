// What a GGUF file's keys say, as the files of a checkpoint would say it.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "checkpoint/contents.h"
#include "checkpoint/gguf/container.h"

namespace lockstep {

// Throws an Error if it is not served.
std::string gguf_architecture(const GgufFile& file);
// An MTP layer's number, too.
int gguf_trunk_layers(const GgufFile& file);

// config.json, for a text model. `tensors` have their names in the file.
nlohmann::json read_gguf_config(const GgufFile& file, TensorStore& tensors);
// The tokenizer, the templates, and generation_config.json.
void read_gguf_text(const GgufFile& file, CheckpointContents& contents);

}  // namespace lockstep
