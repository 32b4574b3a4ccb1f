#include "checkpoint/formats/safetensors.h"

#include <simdjson.h>

#include <algorithm>
#include <cstring>
#include <mutex>
#include <set>

#include "base/byte_order_mark.h"
#include "base/error.h"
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

TensorStore::Group read_header(const Mapping& shard, const std::string& file) {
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
  const QuickJson header(shard.text().substr(kLengthBytes, header_bytes), file + ": header");
  const auto data = std::span<const std::byte>(shard.data.get(), shard.size_bytes).subspan(kLengthBytes + header_bytes);
  TensorStore::Group tensors;
  tensors.reserve(std::min<size_t>(header.object().size(), header_bytes / kShortestEntryBytes));
  for (const auto [name, entry] : header.object()) {
    if (name.ends_with(".trellis")) fail("{} holds EXL3 weights, which are not served", file);
    if (name == "__metadata__") continue;
    tensors.push_back({std::string(name), read_header_entry(file, name, entry, data)});
  }
  return tensors;
}

TensorStore open_shards(const std::filesystem::path& folder, const std::vector<std::string>& names,
                        const ShardMapper& stand_ins, Workers& workers) {
  std::vector<Mapping> files(names.size());
  std::vector<TensorStore::Group> groups(names.size());
  workers.for_each(names.size(), 1, [&](size_t index) {
    files[index] = stand_ins ? stand_ins(names[index]) : map_file(folder / names[index]);
    groups[index] = read_header(files[index], (folder / names[index]).string());
  });
  TensorStore store(std::move(groups));
  if (stand_ins) store.set_headers_only();
  for (Mapping& file : files) store.keep(std::move(file));
  return store;
}

class ShardIndex {
 public:
  struct Entry {
    std::string_view tensor;
    std::string_view shard;
  };

  explicit ShardIndex(const std::filesystem::path& path)
      : json_(without_byte_order_mark(map_file(path).text()), path.string()) {
    simdjson::dom::object weight_map;
    if (json_.object()["weight_map"].get(weight_map) != simdjson::SUCCESS) {
      fail("{}: weight_map: expected an object", path.string());
    }
    for (const auto [tensor, value] : weight_map) {
      std::string_view shard;
      const bool is_text = value.get(shard) == simdjson::SUCCESS;
      if (!is_text || (shards_.insert(shard).second && !stays_inside(shard))) {
        fail("{}: weight_map.{}: expected a file inside the checkpoint's folder, found {:.60}", path.string(), tensor,
             simdjson::minify(value));
      }
      entries_.push_back({tensor, shard});
    }
  }

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] std::vector<std::string> shards() const { return {shards_.begin(), shards_.end()}; }

 private:
  QuickJson json_;
  std::vector<Entry> entries_;
  std::set<std::string_view> shards_;
};

}  // namespace

std::vector<std::string> indexed_shards(const std::filesystem::path& index) { return ShardIndex(index).shards(); }

TensorStore open_safetensors(const std::filesystem::path& folder, const ShardMapper& stand_ins) {
  constexpr size_t kCheckedTogether = 2048;
  Workers workers(kMostHeaderThreads);
  if (!std::filesystem::exists(folder / kShardIndexFile)) {
    if (!stand_ins && !std::filesystem::exists(folder / kSingleShardFile)) {
      fail("{} has no weights: expected {} or {}", folder.string(), kSingleShardFile, kShardIndexFile);
    }
    return open_shards(folder, {kSingleShardFile}, stand_ins, workers);
  }
  const ShardIndex index(folder / kShardIndexFile);
  TensorStore store = open_shards(folder, index.shards(), stand_ins, workers);
  workers.for_each(index.entries().size(), kCheckedTogether, [&](size_t place) {
    const ShardIndex::Entry& entry = index.entries()[place];
    if (!store.has(entry.tensor))
      fail("tensor {}: missing from {}, where the index puts it", entry.tensor, entry.shard);
  });
  return store;
}

}  // namespace lockstep
