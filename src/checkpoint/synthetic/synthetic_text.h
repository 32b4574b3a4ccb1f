#pragma once

#include "base/numbers.h"
#include "checkpoint/contents.h"

namespace lockstep {

inline constexpr Token kSyntheticEndOfText = 248044;  // the first added token, as published

// Fills in the tokenizer, its config, the chat template and the generation config.
void add_synthetic_text(CheckpointContents& contents);

}  // namespace lockstep
