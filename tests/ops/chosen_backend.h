#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <memory>
#include <string_view>

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"

namespace lockstep {

// Opens the backend that LOCKSTEP_BACKEND names, or skips.
class OnChosenBackend : public testing::Test {
 protected:
  void SetUp() override {
    const char* name = std::getenv("LOCKSTEP_BACKEND");
    const bool cuda = name != nullptr && std::string_view(name) == "cuda";
    if (cuda && !cuda_unavailable_reason().empty()) GTEST_SKIP() << cuda_unavailable_reason();
    backend_ = cuda ? make_cuda_backend() : make_cpu_backend(0);
  }

  Backend& backend() { return *backend_; }

 private:
  std::unique_ptr<Backend> backend_;
};

}  // namespace lockstep
