// The files of page/, and the Markdown lexer, as cmake/embed.cmake builds them into the program.
#pragma once

#include <span>
#include <string_view>

namespace lockstep {

struct PageFile {
  std::string_view name;
  std::string_view text;
};

std::span<const PageFile> page_files();

}  // namespace lockstep
