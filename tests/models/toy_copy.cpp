#include "models/toy_copy.h"

#include <array>
#include <cstdlib>
#include <fstream>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/formats/safetensors.h"

namespace lockstep {

std::string toy_folder(const std::string& toy) { return "tests/models/" + toy; }

nlohmann::json read_json(const std::string& path) { return nlohmann::json::parse(read_text(path)); }

ToyCopy::ToyCopy(const std::string& toy) {
  std::string pattern = std::filesystem::temp_directory_path() / "lockstep-toy-XXXXXX";
  if (mkdtemp(pattern.data()) == nullptr) fail("cannot make {}", pattern);
  folder_ = pattern;
  for (const auto& file : std::filesystem::directory_iterator(std::filesystem::absolute(toy_folder(toy)))) {
    std::filesystem::create_symlink(file.path(), folder_ / file.path().filename());
  }
}

ToyCopy::~ToyCopy() {
  std::error_code ignored;
  std::filesystem::remove_all(folder_, ignored);
}

void ToyCopy::write(const std::string& file, const std::string& contents) const {
  std::filesystem::remove(folder_ / file);
  std::filesystem::create_directories((folder_ / file).parent_path());
  std::ofstream(folder_ / file, std::ios::binary) << contents;
}

void ToyCopy::override_text_config(const nlohmann::json& values) const {
  nlohmann::json config = read_json(folder_ / "config.json");
  (config.contains("text_config") ? config["text_config"] : config).update(values);
  write("config.json", config.dump());
}

void ToyCopy::replace_tensors(const StoredTensors& tensors, const StoredTensors& stale) const {
  constexpr size_t kShards = 3;
  const auto shard_name = [](size_t shard) { return fmt::format("tensors/part {}.safetensors", shard); };
  std::array<nlohmann::json, kShards> headers;
  std::array<std::string, kShards> data;
  nlohmann::json index;
  const auto put = [&](size_t shard, const std::string& name, const StoredTensor& tensor) {
    headers.at(shard)[name] = {{"dtype", element_name(tensor.type)},
                               {"shape", tensor.shape},
                               {"data_offsets", {data.at(shard).size(), data.at(shard).size() + tensor.bytes.size()}}};
    data.at(shard) += tensor.bytes;
  };
  for (const auto& [name, tensor] : tensors) {
    const size_t shard = hash_bytes(name) % kShards;
    put(shard, name, tensor);
    index["weight_map"][name] = shard_name(shard);
  }
  for (size_t shard = 0; shard < kShards; ++shard) {
    for (const auto& [name, tensor] : stale) {
      if (!headers.at(shard).contains(name)) put(shard, name, tensor);
    }
    // An odd length leaves the tensors unaligned, which the format allows.
    std::string header = headers.at(shard).dump();
    header.resize(header.size() | 1U, ' ');
    const uint64_t length = header.size();
    write(shard_name(shard),
          std::string(reinterpret_cast<const char*>(&length), sizeof length) + header + data.at(shard));
  }
  std::filesystem::remove(folder_ / kSingleShardFile);
  write(kShardIndexFile, index.dump());
}

}  // namespace lockstep
