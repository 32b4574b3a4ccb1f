// A checkpoint with the published shapes and formats whose weights are recipes, for measuring speed without the files.
#pragma once

#include <string>
#include <string_view>

#include "checkpoint/contents.h"

namespace lockstep {

inline constexpr std::string_view kSyntheticPrefix = "synthetic:";

// `name` is synthetic:flash-next-fp4[,scale=X][,layers=N][,experts=N].
CheckpointContents make_synthetic(const std::string& name);

}  // namespace lockstep
