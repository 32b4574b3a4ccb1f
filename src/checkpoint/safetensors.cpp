#include "checkpoint/safetensors.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <exception>
#include <mutex>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "base/workers.h"
#include "checkpoint/config.h"

namespace lockstep {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr uint64_t kLargestHeaderBytes = 100'000'000;  // the format's own limit
// A parsed header takes many times its size, so larger ones are read one at a time.
constexpr uint64_t kOrdinaryHeaderBytes = 8'000'000;
constexpr int kMostHeaderThreads = 16;

std::optional<Shape> read_sizes(const nlohmann::json& entry, const char* key) {
  const auto list = entry.find(key);
  if (list == entry.end() || !list->is_array()) return std::nullopt;
  Shape sizes;
  for (const nlohmann::json& size : *list) {
    if (!size.is_number_unsigned() || size.get<int64_t>() < 0) return std::nullopt;
    sizes.push_back(size.get<int64_t>());
  }
  return sizes;
}

Tensor read_header_entry(const std::string& file, const std::string& name, const nlohmann::json& entry,
                         std::span<const std::byte> data) {
  const auto type_name = entry.find("dtype");
  std::optional<Shape> shape = read_sizes(entry, "shape");
  const std::optional<Shape> range = read_sizes(entry, "data_offsets");
  if (type_name == entry.end() || !type_name->is_string() || !shape || !range || range->size() != 2 ||
      range->front() > range->back()) {
    fail("{}: tensor {}: expected a dtype, a shape and two rising data_offsets", file, name);
  }
  const auto type = find_element_type(type_name->get_ref<const std::string&>());
  if (!type) fail("{}: tensor {}: unknown dtype {}", file, name, type_name->get_ref<const std::string&>());
  const auto start = static_cast<size_t>(range->front());
  const auto end = static_cast<size_t>(range->back());
  size_t size_bytes = element_bytes(*type);
  bool overflows = false;
  for (const int64_t size : *shape) overflows |= __builtin_mul_overflow(size_bytes, size, &size_bytes);
  if (overflows || size_bytes != end - start) {
    fail("{}: tensor {}: {} {} does not match the {} bytes that it is given", file, name, element_name(*type),
         format_shape(*shape), end - start);
  }
  if (end > data.size()) {
    fail("{} is cut off: tensor {} ends at byte {} of its data, and there are {}", file, name, end, data.size());
  }
  return {*type, std::move(*shape), {data.data() + start, std::nullopt, size_bytes}};
}

struct OpenShard {
  Mapping file;
  std::vector<std::pair<std::string, Tensor>> tensors;
};

OpenShard open_shard(const std::filesystem::path& path) {
  const std::string file = path.string();
  const Mapping shard = map_file(path);
  if (shard.text().starts_with("GGUF")) fail("{} is a GGUF file; only safetensors checkpoints are served", file);
  if (shard.size_bytes < kLengthBytes) fail("{} is cut off: it has {} bytes", file, shard.size_bytes);
  uint64_t header_bytes = 0;
  std::memcpy(&header_bytes, shard.data.get(), kLengthBytes);
  if (header_bytes > kLargestHeaderBytes) {
    fail("{} is not a safetensors file: it declares a header of {} bytes", file, header_bytes);
  }
  if (kLengthBytes + header_bytes > shard.size_bytes) {
    fail("{} is cut off: its header takes {} bytes, and the file has {}", file, header_bytes, shard.size_bytes);
  }
  static std::mutex large_header;
  std::unique_lock alone(large_header, std::defer_lock);
  if (header_bytes > kOrdinaryHeaderBytes) alone.lock();
  const nlohmann::json header = parse_json_object(shard.text().substr(kLengthBytes, header_bytes), file + ": header");
  const auto data = std::span<const std::byte>(shard.data.get(), shard.size_bytes).subspan(kLengthBytes + header_bytes);
  OpenShard opened{shard};
  opened.tensors.reserve(header.size());
  for (const auto& [name, entry] : header.get_ref<const nlohmann::json::object_t&>()) {
    if (name.ends_with(".trellis")) fail("{} holds EXL3 weights, which are not served", file);
    if (name != "__metadata__") opened.tensors.emplace_back(name, read_header_entry(file, name, entry, data));
  }
  return opened;
}

// Side by side. Of several bad shards, the first in the list is named.
TensorStore open_shards(const std::filesystem::path& folder, const std::vector<std::string>& names) {
  std::vector<OpenShard> shards(names.size());
  std::vector<std::exception_ptr> failures(names.size());
  std::atomic<size_t> failed = names.size();  // those after it need not be opened
  Workers(kMostHeaderThreads).run(names.size(), 1, [&](size_t first, size_t end) {
    for (size_t index = first; index < end && index < failed; ++index) {
      try {
        shards[index] = open_shard(folder / names[index]);
      } catch (...) {
        failures[index] = std::current_exception();
        failed = index;
      }
    }
  });
  TensorStore store;
  for (size_t index = 0; index < names.size(); ++index) {
    if (failures[index]) std::rethrow_exception(failures[index]);
    for (auto& [name, tensor] : shards[index].tensors) store.add(std::move(name), std::move(tensor));
    store.keep(shards[index].file);
  }
  return store;
}

std::vector<std::string> shards_in(const Config& weight_map) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : weight_map.json().get_ref<const nlohmann::json::object_t&>()) {
    if (shard.is_string() && shards.contains(shard.get_ref<const std::string&>())) continue;
    if (!stays_inside(weight_map.text(name))) weight_map.refuse(name, "a file inside the checkpoint's folder");
    shards.insert(weight_map.text(name));
  }
  return {shards.begin(), shards.end()};
}

Config read_weight_map(const std::filesystem::path& index) {
  return Config(read_text(index), index.string()).section("weight_map");
}

}  // namespace

std::vector<std::string> indexed_shards(const std::filesystem::path& index) {
  return shards_in(read_weight_map(index));
}

TensorStore open_safetensors(const std::filesystem::path& folder) {
  if (!std::filesystem::exists(folder / kShardIndexFile)) {
    if (!std::filesystem::exists(folder / kSingleShardFile)) {
      fail("{} has no weights: expected {} or {}", folder.string(), kSingleShardFile, kShardIndexFile);
    }
    return open_shards(folder, {kSingleShardFile});
  }
  const Config weight_map = read_weight_map(folder / kShardIndexFile);
  TensorStore store = open_shards(folder, shards_in(weight_map));
  for (const auto& entry : weight_map.json().get_ref<const nlohmann::json::object_t&>()) {
    if (!store.has(entry.first)) {
      fail("tensor {}: missing from {}, where the index puts it", entry.first, weight_map.text(entry.first));
    }
  }
  return store;
}

}  // namespace lockstep
