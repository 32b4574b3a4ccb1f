#include "checkpoint/formats/safetensors.h"

#include <simdjson.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <unordered_map>

#include "base/error.h"
#include "base/text_file.h"
#include "base/workers.h"

namespace lockstep {
namespace {

constexpr size_t kLengthBytes = 8;
constexpr uint64_t kLargestHeaderBytes = 100'000'000;  // the format's own limit
// A parsed header takes many times its size, so larger ones are read one at a time.
constexpr uint64_t kOrdinaryHeaderBytes = 8'000'000;
constexpr size_t kShortestEntryBytes = 48;
constexpr int kMostHeaderThreads = 16;

// Flash Next has 300,000 tensors. nlohmann's parser takes longer over their names than the GPU over their bytes.
class QuickJson {
 public:
  // `text` may be mapped.
  QuickJson(std::string_view text, std::string_view file) {
    simdjson::padded_string padded(text.size());
    if (padded.data() == nullptr) fail("{}: out of memory", file);
    copy_mapped(std::as_bytes(std::span(text)), reinterpret_cast<std::byte*>(padded.data()));
    simdjson::dom::element root;
    if (const simdjson::error_code error = parser_.parse(padded).get(root); error != simdjson::SUCCESS) {
      fail("{}: not valid JSON: {}", file, simdjson::error_message(error));
    }
    if (root.get(object_) != simdjson::SUCCESS) fail("{}: expected a JSON object", file);
  }

  [[nodiscard]] simdjson::dom::object object() const { return object_; }

 private:
  simdjson::dom::parser parser_;
  simdjson::dom::object object_;
};

std::optional<Shape> read_sizes(simdjson::dom::element value) {
  simdjson::dom::array list;
  if (value.get(list) != simdjson::SUCCESS) return std::nullopt;
  Shape sizes;
  sizes.reserve(list.size());
  for (const simdjson::dom::element size : list) {
    if (size.get(sizes.emplace_back()) != simdjson::SUCCESS || sizes.back() < 0) return std::nullopt;
  }
  return sizes;
}

Tensor read_header_entry(const std::string& file, std::string_view name, simdjson::dom::element entry,
                         std::span<const std::byte> data) {
  std::string_view type_name;
  std::optional<Shape> shape;
  std::optional<Shape> range;
  bool has_type = false;
  if (simdjson::dom::object fields; entry.get(fields) == simdjson::SUCCESS) {
    for (const simdjson::dom::key_value_pair field : fields) {
      if (field.key == "dtype") has_type = field.value.get(type_name) == simdjson::SUCCESS;
      if (field.key == "shape") shape = read_sizes(field.value);
      if (field.key == "data_offsets") range = read_sizes(field.value);
    }
  }
  if (!has_type || !shape || !range || range->size() != 2 || range->front() > range->back()) {
    fail("{}: tensor {}: expected a dtype, a shape and two rising data_offsets", file, name);
  }
  const auto type = find_element_type(type_name);
  if (!type) fail("{}: tensor {}: unknown dtype {}", file, name, type_name);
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

// The tensors that an index puts in one shard.
using ListedTensors = std::vector<std::string_view>;

// A reused shard may hold stale tensors besides those that are `listed`. Without a list all are taken.
TensorStore::Group read_header(const Mapping& shard, const std::string& file, const ListedTensors* listed) {
  if (shard.text().starts_with("GGUF")) fail("{} is a GGUF file under another name: give it the ending .gguf", file);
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
  const QuickJson header(shard.text().substr(kLengthBytes, header_bytes), file + ": header");
  const auto data = std::span<const std::byte>(shard.data.get(), shard.size_bytes).subspan(kLengthBytes + header_bytes);
  TensorStore::Group tensors;
  tensors.reserve(std::min<size_t>(header.object().size(), header_bytes / kShortestEntryBytes));
  std::unordered_map<std::string_view, bool> is_found;
  if (listed != nullptr) {
    is_found.reserve(listed->size());
    for (const std::string_view name : *listed) is_found.emplace(name, false);
  }
  for (const auto [name, entry] : header.object()) {
    const auto wanted = is_found.find(name);
    if (name == "__metadata__" || (listed != nullptr && wanted == is_found.end())) continue;
    if (listed != nullptr) wanted->second = true;
    tensors.push_back({std::string(name), read_header_entry(file, name, entry, data)});
  }
  for (const auto& [name, found] : is_found) {
    if (!found) fail("tensor {}: missing from {}, where the index puts it", name, file);
  }
  return tensors;
}

class ShardIndex {
 public:
  explicit ShardIndex(const std::filesystem::path& path)
      : json_(without_byte_order_mark(map_file(path).text()), path.string()) {
    simdjson::dom::object weight_map;
    if (json_.object()["weight_map"].get(weight_map) != simdjson::SUCCESS) {
      fail("{}: weight_map: expected an object", path.string());
    }
    for (const auto [tensor, value] : weight_map) {
      std::string_view shard;
      const bool is_text = value.get(shard) == simdjson::SUCCESS;
      if (!is_text || (!shards_.contains(shard) && !stays_inside(shard))) {
        fail("{}: weight_map.{}: expected a file inside the checkpoint's folder, found {:.60}", path.string(), tensor,
             simdjson::minify(value));
      }
      shards_[shard].push_back(tensor);
    }
  }

  [[nodiscard]] const ListedTensors& tensors_in(std::string_view shard) const { return shards_.at(shard); }
  [[nodiscard]] std::vector<std::string> shards() const {
    std::vector<std::string> names;
    names.reserve(shards_.size());
    for (const auto& shard : shards_) names.emplace_back(shard.first);
    return names;
  }

 private:
  QuickJson json_;
  std::map<std::string_view, ListedTensors> shards_;
};

TensorStore open_shards(const std::filesystem::path& folder, const std::vector<std::string>& names,
                        const ShardIndex* listing, const ShardMapper& stand_ins) {
  Workers workers(kMostHeaderThreads);
  std::vector<Mapping> files(names.size());
  std::vector<TensorStore::Group> groups(names.size());
  workers.for_each(names.size(), 1, [&](size_t index) {
    files[index] = stand_ins ? stand_ins(names[index]) : map_file(folder / names[index]);
    groups[index] = read_header(files[index], (folder / names[index]).string(),
                                listing == nullptr ? nullptr : &listing->tensors_in(names[index]));
  });
  TensorStore store(std::move(groups));
  if (stand_ins) store.set_headers_only();
  for (Mapping& file : files) store.keep(std::move(file));
  return store;
}

}  // namespace

std::vector<std::string> indexed_shards(const std::filesystem::path& index) { return ShardIndex(index).shards(); }

TensorStore open_safetensors(const std::filesystem::path& folder, const std::vector<std::string>& names,
                             const ShardMapper& stand_ins) {
  if (names.empty()) fail("{} has no weights: expected files named *.safetensors", folder.string());
  return open_shards(folder, names, nullptr, stand_ins);
}

std::vector<std::string> safetensors_files(const std::filesystem::path& folder) {
  std::vector<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(folder)) {
    const std::string name = entry.path().filename();
    if (name.ends_with(".safetensors") && !name.starts_with('.')) names.push_back(name);
  }
  std::ranges::sort(names);
  return names;
}

TensorStore open_safetensors_file(const std::filesystem::path& file) {
  return open_shards(file.parent_path(), {file.filename()}, nullptr, {});
}

TensorStore open_safetensors(const std::filesystem::path& folder, const ShardMapper& stand_ins) {
  if (!std::filesystem::exists(folder / kShardIndexFile)) {
    if (!stand_ins && !std::filesystem::exists(folder / kSingleShardFile)) {
      fail("{} has no weights: expected {} or {}", folder.string(), kSingleShardFile, kShardIndexFile);
    }
    return open_shards(folder, {kSingleShardFile}, nullptr, stand_ins);
  }
  const ShardIndex index(folder / kShardIndexFile);
  return open_shards(folder, index.shards(), &index, stand_ins);
}

}  // namespace lockstep
