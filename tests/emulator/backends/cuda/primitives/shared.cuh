// What src/backends/cuda/primitives/shared.cuh does, in plain C++: an address is an offset.
#pragma once

#include "backends/cuda/primitives/ptx.cuh"

namespace lockstep::cuda {

using SharedAddress = uint32_t;

inline SharedAddress shared_base() { return 0; }

template <typename T>
void compute_now(T&) {}

template <typename T>
T& shared_at(SharedAddress at) {
  return *reinterpret_cast<T*>(dynamic_shared() + at);
}

template <typename T>
T load_in_order(const T* global) {
  return *global;
}

inline uint32_t load_shared_half(SharedAddress at) { return shared_at<uint16_t>(at); }
inline uint32_t load_shared_word(SharedAddress at) { return shared_at<uint32_t>(at); }
inline uint2 load_shared_pair(SharedAddress at) { return shared_at<uint2>(at); }
inline uint4 load_shared_quad(SharedAddress at) { return shared_at<uint4>(at); }
inline void store_shared(SharedAddress at, uint32_t value) { shared_at<uint32_t>(at) = value; }
inline void store_shared(SharedAddress at, uint2 value) { shared_at<uint2>(at) = value; }
inline void store_shared(SharedAddress at, uint4 value) { shared_at<uint4>(at) = value; }

inline void copy_async(SharedAddress to, const void* global, bool present = true) {
  copy_async(dynamic_shared() + to, global, present);
}
inline void load_matrices(uint32_t (&out)[4], SharedAddress row) { load_matrices(out, dynamic_shared() + row); }

}  // namespace lockstep::cuda
