#pragma once

namespace lockstep {

// Part of `system_fingerprint`. Raise it with any release in which a backend gives other bits for the same request.
inline constexpr int kArithmeticVersion = 4;

}  // namespace lockstep
