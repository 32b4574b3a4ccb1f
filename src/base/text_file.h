// The one way in for text that users keep in files: templates, configs, keys and samples.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace lockstep {

inline std::string_view without_byte_order_mark(std::string_view text) {
  constexpr std::string_view kMark = "\xEF\xBB\xBF";
  return text.substr(text.starts_with(kMark) ? kMark.size() : 0);
}

// `bytes` less any byte-order mark. Throws an Error that starts with `name` unless they are UTF-8 text. A NUL is no
// text: UTF-16 without its mark would otherwise pass.
std::string_view checked_text(std::string_view bytes, std::string_view name);

// The checked text of a file or a pipe. Throws an Error that names it if it cannot be read.
std::string read_text_file(const std::filesystem::path& path);

}  // namespace lockstep
