#pragma once

#include <string_view>

namespace lockstep {

// Such as "0.1.0".
std::string_view program_version();

}  // namespace lockstep
