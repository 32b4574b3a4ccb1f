// The files of this folder, and the Markdown lexer, as cmake/embed.cmake builds them into the program.
#pragma once

#include <span>
#include <string_view>

namespace lockstep {

struct WebUiFile {
  std::string_view name;
  std::string_view text;
};

std::span<const WebUiFile> web_ui_files();

}  // namespace lockstep
