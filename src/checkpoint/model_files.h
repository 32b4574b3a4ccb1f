#pragma once

#include <filesystem>
#include <vector>

namespace lockstep {

// What the operator says of the files that go with a GGUF model.
struct GivenFiles {
  std::filesystem::path head;
  std::filesystem::path tower;
  bool sees = true;  // else no tower is opened
};

// A GGUF model, and the files beside it that may be its MTP layer and its tower, the best first.
struct GgufFiles {
  std::filesystem::path model;
  std::vector<std::filesystem::path> heads;
  std::vector<std::filesystem::path> towers;
  bool is_repository = false;  // of one model, unlike some folders
};

}  // namespace lockstep
