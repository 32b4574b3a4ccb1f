#pragma once

#include <memory>

#include "models/weight_loader.h"

namespace lockstep {

std::unique_ptr<Model> make_flash_next(WeightLoader& loader);
std::unique_ptr<Model> make_qwen3_5(WeightLoader& loader);  // dense or with experts
std::unique_ptr<Model> make_qwen3(WeightLoader& loader);
std::unique_ptr<Model> make_llama(WeightLoader& loader);

}  // namespace lockstep
