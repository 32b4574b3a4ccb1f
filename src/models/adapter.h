// LoRA adapters as PEFT saves them.
#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "models/shares.h"
#include "ops/adaptation.h"
#include "ops/device.h"

namespace lockstep {

// A matrix that adapters may change.
struct AdapterSite {
  std::vector<std::string> modules;       // of its parts, from "layers." on
  std::vector<int> outputs;               // of each
  std::vector<std::vector<RowRun>> runs;  // those of them that this rank makes
  int inputs = 0;
  RowOrder input_order;  // where its matrix has each of them
  std::shared_ptr<Adaptation> adaptation;
};

// In host memory. It suits any model with the same sites.
struct Adapter {
  struct Change {
    size_t site = 0;
    int part = 0;
    size_t offset = 0;  // in `values`: down, and then up
    int rank = 0;       // padded
    float scale = 0;
  };

  std::vector<Change> changes;
  std::vector<Bf16> values;
  std::string digest;  // of all that decides what it does
};
using AdapterPtr = std::shared_ptr<const Adapter>;

// Weights are rounded to bf16. Throws an Error that names the setting or the tensor that is not served.
AdapterPtr read_adapter(const std::filesystem::path& folder, const std::vector<AdapterSite>& sites);

// Where an adapter goes on a device.
struct AdapterRoom {
  Bf16* values = nullptr;
  LowRank* table = nullptr;  // [adapters][sites][kMostAdaptedParts]
  int index = 0;
};

// Waits for the upload. True if it changes a matrix that no adapter did before, so that recorded passes are outdated.
bool upload_adapter(Device& device, const std::vector<AdapterSite>& sites, const Adapter& adapter, AdapterRoom room);

}  // namespace lockstep
