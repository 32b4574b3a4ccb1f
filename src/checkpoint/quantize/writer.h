// Writes a checkpoint's folder. Every failure is an Error that names the file.
#pragma once

#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "checkpoint/contents.h"

namespace lockstep {

inline constexpr size_t kShardBytes = size_t{4} << 30;

struct TensorHeader {
  std::string name;
  ElementType type = ElementType::kU8;
  Shape shape;

  [[nodiscard]] size_t size_bytes() const;
};

// Every tensor has its place from the start, so its bytes may come in pieces, in any order and from any thread, and
// none is held. The files grow in FOLDER.partial-XXXXXX, which becomes FOLDER in one step or is removed.
class CheckpointWriter {
 public:
  // Refuses a folder that holds anything, and a disk without room. A tensor larger than a shard gets its own.
  CheckpointWriter(const std::filesystem::path& folder, std::span<const TensorHeader> tensors,
                   size_t shard_bytes = kShardBytes);

  void write(const std::string& tensor, size_t offset, std::span<const std::byte> bytes);
  void write_file(const std::string& name, std::string_view text) const;
  // Refuses unless every tensor is whole. config.json comes last: without it, no reader takes the folder for a model.
  void finish(std::string_view config);

 private:
  struct Staging {
    explicit Staging(const std::filesystem::path& folder);
    Staging(const Staging&) = delete;
    Staging& operator=(const Staging&) = delete;
    ~Staging();
    std::filesystem::path path;  // empty once it has been renamed
  };
  struct File {
    explicit File(std::filesystem::path file);
    void write(size_t offset, std::span<const std::byte> bytes) const;
    void flush() const;
    std::filesystem::path path;
    std::unique_ptr<std::FILE, int (*)(std::FILE*)> handle;
  };
  struct Place {
    size_t shard = 0;
    size_t start = 0;
    size_t size_bytes = 0;
    size_t written_bytes = 0;
  };

  void add_shard(const std::string& name, std::vector<const TensorHeader*> tensors);

  std::filesystem::path folder_;
  Staging staging_;
  std::vector<File> shards_;
  std::unordered_map<std::string, Place> places_;
};

// Writes `contents` as they are, with recipes worked out.
void write_checkpoint(const CheckpointContents& contents, const std::filesystem::path& folder,
                      size_t shard_bytes = kShardBytes);

}  // namespace lockstep
