// The backend that LOCKSTEP_BACKEND names: the CPU, unless it is `cuda`.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>
#include <memory>
#include <string_view>

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"

namespace lockstep {

inline bool cuda_is_chosen() {
  const char* name = std::getenv("LOCKSTEP_BACKEND");
  return name != nullptr && std::string_view(name) == "cuda";
}

inline std::unique_ptr<Backend> open_chosen_backend(int cpu_threads) {
  return cuda_is_chosen() ? make_cuda_backend() : make_cpu_backend(cpu_threads);
}

// Fails where that backend cannot run.
class NeedsChosenBackend : public testing::Test {
 protected:
  void SetUp() override {
    if (cuda_is_chosen() && !cuda_unavailable_reason().empty()) FAIL() << cuda_unavailable_reason();
  }
};

// Also opens it afresh for each test.
class BackendTest : public NeedsChosenBackend {
 protected:
  void SetUp() override {
    NeedsChosenBackend::SetUp();
    if (!HasFatalFailure()) backend_ = open_chosen_backend(0);
  }

  std::unique_ptr<Backend> backend_;
};

}  // namespace lockstep
