#include <unistd.h>

#include <array>
#include <cerrno>
#include <system_error>

#include "base/byte_order_mark.h"
#include "base/error.h"
#include "base/log.h"
#include "cli/chat/chat_client.h"
#include "cli/chat/chat_output.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

std::string read_standard_input() {
  if (isatty(STDIN_FILENO) != 0) log_line("Type the prompt, and end it with Ctrl-D.");
  std::string text;
  std::array<char, 1 << 16> block{};
  while (std::feof(stdin) == 0) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), stdin));
    if (std::ferror(stdin) != 0) fail("cannot read standard input: {}", std::generic_category().message(errno));
  }
  return std::string(without_byte_order_mark(text));
}

class GenerateCommand final : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare(options);
    options.text("PROMPT", prompt_, "The user's message; standard input if it is - or left out");
    options.flag("--raw", raw_, "Continue the prompt as it is, with no chat template");
    options.flag("--json", json_, "Print the API's whole reply, with its reasoning, seed and fingerprint");
    options.example("lockstep generate HuggingFaceTB/SmolLM2-135M-Instruct 'Name three rivers.' --seed 1");
    options.example("lockstep generate http://127.0.0.1:8080 --system 'Summarize this.' < notes.txt");
  }

  int run() override {
    if (raw_ && (!flags_.system.empty() || flags_.thinking)) {
      fail("--raw uses no chat template, so it takes neither --system, --thinking nor --no-thinking");
    }
    const std::string prompt = read_prompt();
    TextOutput output(stdout);
    const Bell never;  // a signal simply ends the program
    ChatClient client(flags_, never);
    const ChatRequest request =
        raw_ ? client.completion_request(prompt) : client.chat_request({{.role = "user", .content = prompt}});
    bool cut = false;
    if (json_) {
      output.write(client.whole(request));
    } else {
      cut = client.stream(request, [&](std::string_view, std::string_view content) { output.write(content); }).cut;
    }
    output.end_line();
    if (cut) log_line("warning: the reply was cut by --max-tokens or the context");
    return 0;
  }

 private:
  // Before the model is loaded, which may take minutes.
  [[nodiscard]] std::string read_prompt() const {
    const bool piped = prompt_ == "-";
    std::string prompt = piped ? read_standard_input() : prompt_;
    if (valid_utf8(prompt) != prompt) fail("the prompt is not UTF-8");
    if (raw_ ? prompt.empty() : trim(prompt).empty()) fail("the prompt is empty");
    // So that `echo PROMPT |` gives the same reply as PROMPT.
    for (const char ending : {'\n', '\r'}) {
      if (piped && !raw_ && prompt.ends_with(ending)) prompt.pop_back();
    }
    return prompt;
  }

  ChatFlags flags_;
  std::string prompt_ = "-";
  bool raw_ = false;
  bool json_ = false;
};

const CommandEntry kGenerateEntry("generate", "Print the reply to one prompt", make_command<GenerateCommand>);

}  // namespace
}  // namespace lockstep
