#include "checkpoint/quantize/writer.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <nlohmann/json.hpp>
#include <random>
#include <system_error>

#include "base/error.h"
#include "base/progress.h"
#include "base/workers.h"
#include "checkpoint/formats/safetensors.h"

namespace lockstep {
namespace {

[[noreturn]] void fail_to_write(const std::filesystem::path& path) {
  fail("cannot write {}: {}", path.string(), std::generic_category().message(errno));
}

// Through any links, and without a closing slash.
std::filesystem::path vacant_folder(const std::filesystem::path& given) {
  if (given.empty()) fail("the folder to write has no name");
  std::filesystem::path folder = std::filesystem::weakly_canonical(std::filesystem::absolute(given));
  if (!folder.has_filename()) folder = folder.parent_path();
  const std::filesystem::file_status status = std::filesystem::symlink_status(folder);
  if (exists(status) && !(is_directory(status) && std::filesystem::is_empty(folder))) {
    fail("{} exists already; name a new or empty folder", given.string());
  }
  return folder;
}

std::span<const std::byte> bytes_of_text(std::string_view text) { return std::as_bytes(std::span(text)); }

}  // namespace

size_t TensorHeader::size_bytes() const {
  size_t total = element_bytes(type);
  for (const int64_t size : shape) total *= static_cast<size_t>(size);
  return total;
}

CheckpointWriter::Staging::Staging(const std::filesystem::path& folder)
    : path(fmt::format("{}.partial-{:06x}", folder.string(), std::random_device()() & 0xFFFFFFU)) {
  std::error_code error;
  if (!std::filesystem::create_directories(path, error)) fail("cannot create {}: {}", path.string(), error.message());
}

CheckpointWriter::Staging::~Staging() {
  std::error_code ignored;
  if (!path.empty()) std::filesystem::remove_all(path, ignored);
}

CheckpointWriter::File::File(std::filesystem::path file)
    : path(std::move(file)), handle(std::fopen(path.c_str(), "we"), std::fclose) {
  if (!handle) fail_to_write(path);
}

void CheckpointWriter::File::write(size_t offset, std::span<const std::byte> bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = pwrite(fileno(handle.get()), bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count <= 0) fail_to_write(path);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

void CheckpointWriter::File::flush() const {
  if (fsync(fileno(handle.get())) != 0) fail_to_write(path);
}

CheckpointWriter::CheckpointWriter(const std::filesystem::path& folder, std::span<const TensorHeader> tensors,
                                   size_t shard_bytes)
    : folder_(vacant_folder(folder)), staging_(folder_) {
  std::vector<std::vector<const TensorHeader*>> shards;
  size_t total_bytes = 0;
  size_t filled_bytes = 0;
  for (const TensorHeader& tensor : tensors) {
    if (shards.empty() || filled_bytes + tensor.size_bytes() > shard_bytes) {
      shards.emplace_back();
      filled_bytes = 0;
    }
    shards.back().push_back(&tensor);
    filled_bytes += tensor.size_bytes();
    total_bytes += tensor.size_bytes();
  }
  if (const uintmax_t room = std::filesystem::space(staging_.path).available; room < total_bytes) {
    fail("{} needs {}, and its disk has {} free", folder.string(), format_bytes(total_bytes), format_bytes(room));
  }

  nlohmann::json weight_map = nlohmann::json::object();
  for (size_t index = 0; index < shards.size(); ++index) {
    const std::string name = shards.size() == 1
                                 ? kSingleShardFile
                                 : fmt::format("model-{:05}-of-{:05}.safetensors", index + 1, shards.size());
    for (const TensorHeader* tensor : shards[index]) weight_map[tensor->name] = name;
    add_shard(name, std::move(shards[index]));
  }
  const nlohmann::json index = {{"metadata", {{"total_size", total_bytes}}}, {"weight_map", std::move(weight_map)}};
  write_file(kShardIndexFile, index.dump(2) + "\n");
}

// The format allows no gaps. With a header of whole words and the widest types first, every tensor is aligned.
void CheckpointWriter::add_shard(const std::string& name, std::vector<const TensorHeader*> tensors) {
  std::ranges::stable_sort(tensors, std::greater(), [](const auto* tensor) { return element_bytes(tensor->type); });
  nlohmann::json entries = {{"__metadata__", {{"format", "pt"}}}};
  size_t end = 0;
  for (const TensorHeader* tensor : tensors) {
    const Place place{shards_.size(), end, tensor->size_bytes()};
    if (!places_.emplace(tensor->name, place).second) fail("tensor {}: it would be written twice", tensor->name);
    end += place.size_bytes;
    entries[tensor->name] = {
        {"dtype", element_name(tensor->type)}, {"shape", tensor->shape}, {"data_offsets", {place.start, end}}};
  }
  std::string header = entries.dump();
  header.resize(round_up(header.size(), sizeof(uint64_t)), ' ');
  const uint64_t header_bytes = header.size();
  for (const TensorHeader* tensor : tensors) places_.at(tensor->name).start += sizeof header_bytes + header_bytes;
  const File& shard = shards_.emplace_back(staging_.path / name);
  shard.write(0, std::as_bytes(std::span(&header_bytes, 1)));
  shard.write(sizeof header_bytes, bytes_of_text(header));
}

void CheckpointWriter::write(const std::string& tensor, size_t offset, std::span<const std::byte> bytes) {
  const auto found = places_.find(tensor);
  if (found == places_.end() || offset + bytes.size() > found->second.size_bytes) {
    fail("tensor {}: it has no place for bytes {} to {}", tensor, offset, offset + bytes.size());
  }
  Place& place = found->second;
  shards_[place.shard].write(place.start + offset, bytes);
  std::atomic_ref(place.written_bytes) += bytes.size();
}

void CheckpointWriter::write_file(const std::string& name, std::string_view text) const {
  std::filesystem::create_directories((staging_.path / name).parent_path());
  const File file(staging_.path / name);
  file.write(0, bytes_of_text(text));
  file.flush();
}

void CheckpointWriter::finish(std::string_view config) {
  for (const auto& [name, place] : places_) {
    if (place.written_bytes != place.size_bytes) {
      fail("tensor {}: {} bytes were written of its {}", name, place.written_bytes, place.size_bytes);
    }
  }
  for (const File& shard : shards_) shard.flush();
  write_file("config.json", config);
  // This replaces an empty folder and nothing else. If it fails, the work is kept.
  const std::filesystem::path whole = std::exchange(staging_.path, {});
  std::error_code error;
  std::filesystem::rename(whole, folder_, error);
  if (error)
    fail("the checkpoint is in {}: cannot move it to {}: {}", whole.string(), folder_.string(), error.message());
}

void write_checkpoint(const CheckpointContents& contents, const std::filesystem::path& folder, size_t shard_bytes) {
  constexpr size_t kCopiedPieceBytes = size_t{4} << 20;
  std::vector<TensorHeader> headers;
  std::vector<std::pair<size_t, size_t>> pieces;  // a header, and an offset in its tensor
  for (const std::string& name : contents.tensors.names()) {
    const Tensor& tensor = *contents.tensors.find(name);
    for (size_t at = 0; at < tensor.bytes.size_bytes; at += kCopiedPieceBytes) pieces.emplace_back(headers.size(), at);
    headers.push_back({name, tensor.type, tensor.shape});
  }
  CheckpointWriter writer(folder, headers, shard_bytes);
  for_each_on_all_cores(pieces.size(), [&](size_t index) {
    const auto [header, offset] = pieces[index];
    const ByteSource& source = contents.tensors.find(headers[header].name)->bytes;
    std::vector<std::byte> bytes(std::min(kCopiedPieceBytes, source.size_bytes - offset));
    read_bytes(source, offset, bytes);
    writer.write(headers[header].name, offset, bytes);
  });
  writer.write_file("tokenizer.json", contents.tokenizer);
  writer.write_file("tokenizer_config.json", contents.tokenizer_config);
  if (contents.generation_config) writer.write_file("generation_config.json", *contents.generation_config);
  if (!contents.chat_template.empty()) writer.write_file("chat_template.jinja", contents.chat_template);
  writer.finish(contents.config);
}

}  // namespace lockstep
