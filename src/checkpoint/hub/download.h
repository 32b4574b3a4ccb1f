#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "checkpoint/hub/http.h"

namespace lockstep {

struct RemoteFile {
  std::string name;
  std::string url;
  std::string hash;  // SHA-256 of the contents, or Git's SHA-1 of them
  std::optional<uint64_t> size_bytes;
};

// Where the part that has arrived is kept.
std::filesystem::path partial_path(const std::filesystem::path& blob);

// Brings the file to `blob`, going on from any earlier part, and checks its hash. `lock_file` keeps other processes
// from doing the same meanwhile.
void download_file(HttpClient& client, const RemoteFile& file, const std::filesystem::path& blob,
                   const std::filesystem::path& lock_file);

}  // namespace lockstep
