#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace lockstep {

// Why the CUDA backend cannot run here (not built, no driver, no GPU, no code for it); empty if it can.
std::string cuda_unavailable_reason();

// Throws an Error with that reason. Above 0, `most_bytes` caps what the whole process takes on the GPU: the device then
// reports no more as free.
std::unique_ptr<Backend> make_cuda_backend(size_t most_bytes = 0);

// Those that this process can see. A backend takes the first.
int cuda_device_count();

// These open NCCL, or throw an Error that says how to get it.
std::string nccl_version();
// Made by rank 0, for all ranks to join with.
std::string make_nccl_ticket();
// Waits for the others. The backend is one of `make_cuda_backend`, with its place set.
std::unique_ptr<Exchange> make_nccl_exchange(const Backend& backend, const std::string& ticket);

}  // namespace lockstep
