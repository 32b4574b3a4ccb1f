// Compiled once for each target, which FUZZ_TARGET names.
#include <cstdint>

#include "fuzz/fuzz.h"

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  lockstep::FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  return 0;
}
