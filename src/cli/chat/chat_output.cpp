#include "cli/chat/chat_output.h"

#include <unistd.h>

#include <cerrno>
#include <string>
#include <system_error>

#include "base/error.h"
#include "cli/flags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

std::string with_controls_spelled(std::string_view text) {
  std::string shown;
  for_each_character(text, [&](std::string_view character) {
    const auto code = static_cast<unsigned>(first_character(character).code);
    const bool is_control = (code < 0x20 && code != '\n' && code != '\t') || (code >= 0x7F && code < 0xA0);
    if (code != '\r') shown += is_control ? fmt::format("\\x{:02x}", code) : std::string(character);
  });
  return shown;
}

}  // namespace

TextOutput::TextOutput(FILE* file, Shade shade)
    : file_(file),
      terminal_(isatty(fileno(file)) != 0),
      faint_(terminal_ && shade == Shade::kFaint && environment_text("NO_COLOR").empty() &&
             environment_text("TERM") != "dumb") {}

void TextOutput::write(std::string_view text) {
  if (text.empty()) return;
  line_open_ = !text.ends_with('\n');
  std::string bytes = terminal_ ? with_controls_spelled(text) : std::string(text);
  if (faint_) bytes = fmt::format("\x1b[2m{}\x1b[0m", bytes);
  if (std::fwrite(bytes.data(), 1, bytes.size(), file_) != bytes.size() || std::fflush(file_) != 0) {
    fail("cannot write the reply: {}", std::generic_category().message(errno));
  }
}

void TextOutput::end_line() {
  if (line_open_) write("\n");
}

}  // namespace lockstep
