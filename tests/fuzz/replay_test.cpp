// Runs each target on its seeds and on every input that once broke it.
#include <gtest/gtest.h>

#include <filesystem>

#include "fuzz/fuzz.h"
#include "text/toy_text.h"

namespace lockstep {
namespace {

void replay(const std::string& name, void (*target)(std::string_view)) {
  int inputs = 0;
  for (const auto& file : std::filesystem::directory_iterator("tests/fuzz/inputs/" + name)) {
    EXPECT_NO_THROW(target(text_of_file(file.path()))) << file.path();
    ++inputs;
  }
  EXPECT_GT(inputs, 0);
}

TEST(FuzzInputs, Safetensors) { replay("safetensors", fuzz_safetensors); }
TEST(FuzzInputs, Gguf) { replay("gguf", fuzz_gguf); }
TEST(FuzzInputs, Jinja) { replay("jinja", fuzz_jinja); }
TEST(FuzzInputs, Tokenizer) { replay("tokenizer", fuzz_tokenizer); }
TEST(FuzzInputs, Replies) { replay("replies", fuzz_replies); }
TEST(FuzzInputs, Grammars) { replay("grammars", fuzz_grammars); }
TEST(FuzzInputs, Requests) { replay("requests", fuzz_requests); }

}  // namespace
}  // namespace lockstep
