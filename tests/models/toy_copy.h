#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

#include "checkpoint/tensors.h"

namespace lockstep {

struct StoredTensor {
  ElementType type = ElementType::kU8;
  Shape shape;
  std::string bytes;
};
using StoredTensors = std::map<std::string, StoredTensor>;

template <typename T>
StoredTensor stored_tensor(ElementType type, Shape shape, const std::vector<T>& values) {
  return {type, std::move(shape), {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)}};
}

std::string toy_folder(const std::string& toy);
nlohmann::json read_json(const std::string& path);

// A temporary folder that starts as links to a toy's files.
class ToyCopy {
 public:
  explicit ToyCopy(const std::string& toy);
  ToyCopy(const ToyCopy&) = delete;
  ToyCopy& operator=(const ToyCopy&) = delete;
  ~ToyCopy();

  [[nodiscard]] std::string path() const { return folder_; }

  void write(const std::string& file, const std::string& contents) const;
  void override_text_config(const nlohmann::json& values) const;
  // As three shards in a subfolder, with an index. Each of `stale` goes into every shard that lacks its name, unlisted.
  void replace_tensors(const StoredTensors& tensors, const StoredTensors& stale = {}) const;

 private:
  std::filesystem::path folder_;
};

}  // namespace lockstep
