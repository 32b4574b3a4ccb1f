#pragma once

#include <functional>

// The flat map came with Boost 1.81, and Ubuntu 22.04 has 1.74.
#if __has_include(<boost/unordered/unordered_flat_map.hpp>)
#include <boost/unordered/unordered_flat_map.hpp>
#define LOCKSTEP_HASH_MAP boost::unordered_flat_map
#else
#include <unordered_map>
#define LOCKSTEP_HASH_MAP std::unordered_map
#endif

namespace lockstep {

// For many small entries. Any insertion may move them.
template <typename Key, typename Value>
using HashMap = LOCKSTEP_HASH_MAP<Key, Value, std::hash<Key>>;

}  // namespace lockstep
