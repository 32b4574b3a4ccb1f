// The fuzz targets. Each takes any bytes, and throws if the code under test breaks a property or lets out an exception
// that is not an Error. Inputs are text wherever that can be, in sections between lines of three dashes.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>

#include "base/error.h"

namespace lockstep {

void fuzz_safetensors(std::string_view input);
void fuzz_gguf(std::string_view input);
void fuzz_jinja(std::string_view input);
void fuzz_tokenizer(std::string_view input);
void fuzz_replies(std::string_view input);
void fuzz_grammars(std::string_view input);
void fuzz_requests(std::string_view input);

// Those that the input lacks are empty, and the last takes all that is left.
template <size_t kCount>
std::array<std::string_view, kCount> sections_of(std::string_view input) {
  constexpr std::string_view kRule = "\n---\n";
  std::array<std::string_view, kCount> sections;
  for (size_t i = 0; i + 1 < kCount; ++i) {
    sections.at(i) = input.substr(0, input.find(kRule));
    input.remove_prefix(std::min(sections.at(i).size() + kRule.size(), input.size()));
  }
  sections.back() = input;
  return sections;
}

// It throws no Error, so that it is not taken for a refusal.
inline void require(bool holds, std::string_view property, std::string_view found = {}) {
  if (!holds) throw std::logic_error(fmt::format("not true: {}\n{}", property, found));
}

// The result of `action`, or nothing if it throws an Error.
template <typename Action>
auto unless_refused(Action action) -> std::optional<decltype(action())> {
  try {
    return action();
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace lockstep
