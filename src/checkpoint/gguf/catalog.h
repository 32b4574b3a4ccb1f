// Which of a folder's or a repository's GGUF files belong together, judged by their names.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace lockstep {

using FileSizes = std::map<std::string, uint64_t>;  // by relative path

// One file, or the parts of a split one.
struct GgufEntry {
  std::string label;  // the shortest choice that means it, such as Q4_K_M
  std::vector<std::string> files;
  uint64_t size_bytes = 0;
};

// Several models, and no choice that means one of them. The message lists them.
class GgufChoiceNeeded : public Error {
 public:
  GgufChoiceNeeded(const std::string& lead, std::vector<GgufEntry> models);

  std::string lead;
  std::vector<GgufEntry> models;  // the smallest first
};

struct GgufCatalog {
  explicit GgufCatalog(const FileSizes& files);

  // A choice is a file's name, or a part of it such as its quantization, in either case. It may be empty if there is
  // one model. `place` and `how` word the error.
  [[nodiscard]] const GgufEntry& choose(std::string_view choice, std::string_view place, std::string_view how) const;
  // Those that a choice may mean.
  [[nodiscard]] std::vector<const GgufEntry*> matching(std::string_view choice) const;

  std::vector<GgufEntry> models;  // the smallest first
  // These two have the best first.
  std::vector<GgufEntry> heads;
  std::vector<GgufEntry> towers;
};

bool is_gguf_name(std::string_view name);
// Less its ending, and its number among a split file's parts.
std::string_view gguf_stem(std::string_view name);
// All parts of the split file that `name` is one of, or else `name`.
std::vector<std::string> gguf_parts(const std::string& name);
// Those in a folder, and in the folders right under it.
FileSizes list_gguf_files(const std::filesystem::path& folder);

}  // namespace lockstep
