#pragma once

#include <chrono>

namespace lockstep {

using Instant = std::chrono::steady_clock::time_point;

inline Instant now() { return std::chrono::steady_clock::now(); }
inline double seconds_between(Instant start, Instant end) { return std::chrono::duration<double>(end - start).count(); }
inline double seconds_since(Instant start) { return seconds_between(start, now()); }

}  // namespace lockstep
