// Sections: a shard's header, its data, and an index if there is one. An input that starts with no brace is the shard
// as it is, length and all.
#include "checkpoint/formats/safetensors.h"

#include <cstring>
#include <nlohmann/json.hpp>

#include "fuzz/fuzz.h"
#include "models/toy_copy.h"

namespace lockstep {
namespace {

std::string shard_of(std::string_view header, std::string_view data) {
  const uint64_t length = header.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length).append(header).append(data);
}

void check_tensors(TensorStore& store, std::string_view shard, std::string_view index) {
  uint64_t length = 0;
  std::memcpy(&length, shard.data(), sizeof length);
  const nlohmann::json header = nlohmann::json::parse(shard.substr(sizeof length, length));
  const std::string_view data = shard.substr(sizeof length + length);
  if (index.empty())
    require(store.names().size() == header.size() - header.count("__metadata__"), "every tensor is listed");

  for (const std::string& name : store.names()) {
    const Tensor& tensor = store.take(name);
    auto size_bytes = static_cast<long double>(element_bytes(tensor.type));
    for (const int64_t size : tensor.shape) size_bytes = size == 0 ? 0 : size_bytes * static_cast<long double>(size);
    require(size_bytes == static_cast<long double>(tensor.bytes.size_bytes), "the shape gives the size", name);

    std::string bytes(tensor.bytes.size_bytes, 0);
    read_bytes(tensor.bytes, 0, std::as_writable_bytes(std::span(bytes)));
    const size_t start = header.at(name).at("data_offsets").at(0);
    require(bytes == data.substr(start, bytes.size()), "a tensor holds the file's bytes at its offsets", name);
    unless_refused([&] { return store.take_floats(name, tensor.shape); });
    unless_refused([&] { return store.take_integers(name, tensor.shape); });
  }
  static_cast<void>(store.hash());
}

}  // namespace

void fuzz_safetensors(std::string_view input) {
  static const ToyCopy plain("tiny-llama");
  static const ToyCopy indexed("tiny-llama");
  const auto [header, data, index] = sections_of<3>(input);
  const std::string shard = input.starts_with('{') ? shard_of(header, data) : std::string(input);
  const ToyCopy& folder = index.empty() ? plain : indexed;
  folder.write(kSingleShardFile, shard);
  if (!index.empty()) folder.write(kShardIndexFile, std::string(index));

  std::optional<TensorStore> store = unless_refused([&] { return open_safetensors(folder.path()); });
  // An index may name no shard at all.
  if (store && (index.empty() || !store->names().empty())) check_tensors(*store, shard, index);
}

}  // namespace lockstep
