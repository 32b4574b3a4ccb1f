#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// The messages that a user has typed, in a file that only they can read: one a line, with \n for a line break and
// \\ for a backslash. It is only ever appended to, so several chats may share it.
class ChatHistory {
 public:
  // With an empty path, nothing is read or kept.
  explicit ChatHistory(std::filesystem::path path) : path_(std::move(path)) {}

  // Empty if the user has no home.
  static std::filesystem::path usual_path();

  // The oldest first.
  [[nodiscard]] std::vector<std::string> last(size_t count) const;
  // If it cannot, it warns once and keeps no more: the chat matters more than its record.
  void append(std::string_view message);

 private:
  std::filesystem::path path_;
};

}  // namespace lockstep
