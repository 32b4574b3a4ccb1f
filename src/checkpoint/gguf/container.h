// A GGUF file's keys and tensors. Every failure is an Error that names the file, and the key or the tensor.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/tensors.h"

namespace lockstep {

inline constexpr size_t kMostGgufHeaderBytes = size_t{128} << 20;

class GgufFile {
 public:
  // A lone value is held as a list of one. It points into the file.
  struct Value {
    uint32_t type = 0;
    bool is_list = false;
    size_t count = 0;
    std::string_view bytes;
  };

  GgufFile(Mapping memory, std::string name);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const Mapping& memory() const { return memory_; }
  // Under their own names, with shapes that end in the columns.
  [[nodiscard]] const TensorStore::Group& tensors() const { return tensors_; }

  [[nodiscard]] bool has(std::string_view key) const { return values_.contains(key); }
  [[nodiscard]] bool has_prefix(std::string_view prefix) const;
  // A getter without a fallback requires its key. An integer may be of any type, and a flag is one too.
  [[nodiscard]] int64_t integer(std::string_view key, std::optional<int64_t> fallback = {}) const;
  // An F32 becomes the shortest decimal that it is the nearest to: what the config that it came from said.
  [[nodiscard]] double number(std::string_view key) const;
  [[nodiscard]] std::string_view text(std::string_view key, const char* fallback = nullptr) const;
  // Empty if absent.
  [[nodiscard]] std::vector<int64_t> integers(std::string_view key) const;
  [[nodiscard]] std::vector<double> numbers(std::string_view key) const;
  [[nodiscard]] std::vector<std::string_view> texts(std::string_view key) const;

  [[noreturn]] void refuse(std::string_view key, std::string_view expected) const;

 private:
  Mapping memory_;
  std::string name_;
  std::map<std::string_view, Value, std::less<>> values_;
  TensorStore::Group tensors_;
};

// Whether more of the file than its first bytes is needed to read its header, or to find fault with it.
bool is_part_of_gguf_header(std::string_view start);

// Text from a file, cut short and fit for a message.
std::string quoted_text(std::string_view text);

}  // namespace lockstep
