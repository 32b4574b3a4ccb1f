// Tokens in and tokens out: vLLM's POST /inference/v1/generate, and SGLang's POST /generate. Neither streams.
#pragma once

#include "server/api/dialect.h"

namespace lockstep {

std::unique_ptr<Dialect> read_vllm_generation(const Call& call);
std::unique_ptr<Dialect> read_sglang_generation(const Call& call);

}  // namespace lockstep
