// Gives a GGUF file's tensors the names and the meanings that they have in a checkpoint. Matrices stay where they are
// mapped; small tensors are copied.
#pragma once

#include <nlohmann/json_fwd.hpp>

#include "checkpoint/config.h"
#include "checkpoint/gguf/container.h"

namespace lockstep {

// `from` has the file's names. Those of layers past the trunk are passed over.
void translate_gguf_trunk(const GgufFile& file, const Config& config, TensorStore& from, TensorStore& to);
// Takes only layer `number`, as the MTP layer.
void translate_gguf_head(int number, const Config& config, TensorStore& from, TensorStore& to);
// Returns `vision_config`.
nlohmann::json translate_gguf_tower(const GgufFile& file, TensorStore& from, TensorStore& to);

// A tensor that owns its values.
void add_floats(TensorStore& to, const std::string& name, Shape shape, std::span<const float> values);

}  // namespace lockstep
