// The little that config.json must say about the weights, because their tensors do not.
#pragma once

#include "checkpoint/config.h"
#include "checkpoint/tensors.h"

namespace lockstep {

// Throws an Error for a config.json that announces weights which would only be refused by shape, or worse, misread.
void refuse_unserved_formats(const Config& config);

// Does that, and tells the store how its `qweight` tensors are packed.
void apply_quantization_config(TensorStore& tensors, const Config& config);

// Such a pack's index is not whole: it is all the safetensors files in its folder.
bool is_exl3(const Config& config);

}  // namespace lockstep
