// The toy's tokenizer and template, and two checks that these tests share.
#pragma once

#include <gtest/gtest.h>

#include <fstream>
#include <functional>
#include <sstream>
#include <string>
#include <string_view>

#include "base/error.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

inline std::string text_of_file(const std::string& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

inline std::string toy_file(const std::string& name) { return text_of_file("tests/models/flash-next/" + name); }

inline const Tokenizer& toy_tokenizer() {
  static const Tokenizer tokenizer(toy_file("tokenizer.json"), toy_file("tokenizer_config.json"));
  return tokenizer;
}

inline testing::AssertionResult holds(std::string_view text, std::string_view part) {
  if (text.find(part) != std::string_view::npos) return testing::AssertionSuccess();
  return testing::AssertionFailure() << '"' << part << "\" is not in \"" << text << '"';
}

inline testing::AssertionResult is_refused(const std::function<void()>& action, std::string_view reason) {
  try {
    action();
  } catch (const Error& error) {
    return holds(error.what(), reason);
  }
  return testing::AssertionFailure() << "no Error was thrown";
}

}  // namespace lockstep
