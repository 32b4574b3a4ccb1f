#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <system_error>

#include "base/error.h"
#include "base/log.h"
#include "base/text_file.h"
#include "cli/chat/chat_client.h"
#include "cli/chat/chat_output.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr std::chrono::seconds kInputPatience(3);

// A file, a pipe or a socket; not a terminal or another device, and not closed.
bool is_input_redirected() {
  struct stat status {};
  if (fstat(STDIN_FILENO, &status) != 0) return false;
  return S_ISREG(status.st_mode) || S_ISFIFO(status.st_mode) || S_ISSOCK(status.st_mode);
}

// Whether standard input has something to read, or has ended, by `deadline`.
bool input_begins_by(std::chrono::steady_clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
  pollfd watched{.fd = STDIN_FILENO, .events = POLLIN};
  return poll(&watched, 1, static_cast<int>(std::max<int64_t>(left.count(), 0))) > 0;
}

std::string read_standard_input() {
  if (isatty(STDIN_FILENO) != 0) log_line("Type the prompt, and end it with Ctrl-D.");
  std::string text;
  std::array<char, 1 << 16> block{};
  while (std::feof(stdin) == 0) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), stdin));
    if (std::ferror(stdin) != 0) fail("cannot read standard input: {}", std::generic_category().message(errno));
  }
  return std::string(checked_text(text, "standard input"));
}

class GenerateCommand final : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare(options);
    options.text("PROMPT", prompt_, "The user's message, after any text that is piped in; - for that text alone");
    options.flag("--wait-for-input", waits_, "With a PROMPT, wait for piped text however late it begins");
    options.flag("--raw", raw_, "Continue the prompt as it is, with no chat template");
    options.flag("--json", json_, "Print the API's whole reply, with its reasoning, seed and fingerprint");
    options.example("lockstep generate HuggingFaceTB/SmolLM2-135M-Instruct 'Name three rivers.' --seed 1");
    options.example("lockstep generate http://127.0.0.1:8080 --system 'Summarize this.' < notes.txt");
    options.example("git diff | lockstep generate http://127.0.0.1:8080 'Write a commit message.'");
  }

  int run() override {
    if (raw_ && (!flags_.system.empty() || flags_.thinking)) {
      fail("--raw uses no chat template, so it takes neither --system, --thinking nor --no-thinking");
    }
    if (raw_ && !flags_.files.empty()) fail("--raw uses no chat template, so it takes neither --image nor --video");
    // What has come is read before the model is loaded, which may take minutes.
    const auto start = std::chrono::steady_clock::now();
    const bool redirected = is_input_redirected();
    const bool reads_now = prompt_ == "-" || waits_ || (redirected && input_begins_by(start));
    std::string prompt = joined_prompt(reads_now ? read_standard_input() : "");
    TextOutput output(stdout);
    const Bell never;  // a signal simply ends the program
    ChatClient client(flags_, never);
    if (redirected && !reads_now) prompt = joined_prompt(read_late_input(start));
    const ChatRequest request = raw_
                                    ? client.completion_request(prompt)
                                    : client.chat_request({{.role = "user", .content = prompt, .files = flags_.files}});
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
  // A script may leave its children a pipe that it never writes to or closes, and nothing tells that from a slow one.
  static std::string read_late_input(std::chrono::steady_clock::time_point start) {
    if (input_begins_by(start + kInputPatience)) return read_standard_input();
    log_info(
        "warning: nothing came on standard input in {} s, so it is left unread: add --wait-for-input to wait for it, "
        "or </dev/null not to look",
        kInputPatience.count());
    return {};
  }

  [[nodiscard]] std::string joined_prompt(std::string piped) const {
    const bool given = prompt_ != "-";
    const std::string& own = given ? prompt_ : piped;
    if (valid_utf8(own) != own) fail("the prompt is not UTF-8");
    if (raw_ ? own.empty() : trim(own).empty()) fail("the prompt is empty");
    if (raw_) return given ? piped + prompt_ : piped;
    // So that `echo PROMPT |` gives the same reply as PROMPT.
    for (const char ending : {'\n', '\r'}) {
      if (piped.ends_with(ending)) piped.pop_back();
    }
    if (!given) return piped;
    return trim(piped).empty() ? prompt_ : piped + "\n\n" + prompt_;
  }

  ChatFlags flags_;
  std::string prompt_ = "-";
  bool waits_ = false;
  bool raw_ = false;
  bool json_ = false;
};

const CommandEntry kGenerateEntry("generate", "Print the reply to one prompt", make_command<GenerateCommand>);

}  // namespace
}  // namespace lockstep
