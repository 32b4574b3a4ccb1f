#include "base/text_file.h"

#include <simdjson.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <system_error>

#include "base/error.h"

namespace lockstep {
namespace {

bool is_utf8_text(std::string_view bytes) {
  return bytes.find('\0') == std::string_view::npos && simdjson::validate_utf8(bytes);
}

}  // namespace

std::string_view checked_text(std::string_view bytes, std::string_view name) {
  if (is_utf8_text(bytes)) return without_byte_order_mark(bytes);
  if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF") || bytes.find('\0') < 2) {
    fail("{} is not UTF-8 text: it looks like UTF-16. Save it as UTF-8", name);
  }
  int line = 1;
  for (; is_utf8_text(bytes.substr(0, bytes.find('\n'))); ++line) bytes.remove_prefix(bytes.find('\n') + 1);
  fail("{} is not UTF-8 text: see line {}. Save it as UTF-8", name, line);
}

std::string read_text_file(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  // A NUL ends the reading, so that a device or a huge binary file is refused at once.
  for (std::array<char, 65536> block{}; file.read(block.data(), block.size()).gcount() > 0;) {
    const std::string_view part(block.data(), file.gcount());
    bytes += part;
    if (part.find('\0') != std::string_view::npos) break;
  }
  if (!file.is_open() || file.bad()) fail("cannot read {}: {}", path.string(), std::generic_category().message(errno));
  return std::string(checked_text(bytes, path.string()));
}

}  // namespace lockstep
