#include <unistd.h>

#include <algorithm>
#include <cctype>
#include <csignal>
#include <iostream>

#include "base/error.h"
#include "base/log.h"
#include "base/text_file.h"
#include "cli/chat/chat_client.h"
#include "cli/chat/chat_editor.h"
#include "cli/chat/chat_files.h"
#include "cli/chat/chat_output.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kChatHelp =
    "Enter sends, and Alt-Enter breaks the line. Up and Ctrl-R find earlier messages.\n"
    "Ctrl-C stops a reply, or drops the line. /new or /clear starts a new chat. /quit, /bye or Ctrl-D leaves.\n"
    "/image PATH and /video PATH add a file to the next message.\n";

const Bell& chat_interrupt() {
  static const Bell bell;
  return bell;
}

void ring_at_ctrl_c() {
  struct sigaction action {};
  action.sa_handler = [](int) { chat_interrupt().ring(); };
  action.sa_flags = SA_RESTART;
  sigaction(SIGINT, &action, nullptr);
}

std::optional<std::string> read_piped_message() {
  std::string line;
  if (!std::getline(std::cin, line)) return std::nullopt;
  if (line.ends_with('\r')) line.pop_back();
  if (valid_utf8(line) != line) fail("standard input is not UTF-8");
  return std::string(without_byte_order_mark(line));
}

// A slash and a word on one line. A path such as /etc/hosts is none, and neither is a comment of code.
bool is_command(std::string_view line) {
  const std::string_view word = line.substr(0, line.find(' '));
  return word.size() > 1 && word.starts_with('/') && line.find('\n') == std::string_view::npos &&
         std::ranges::all_of(word.substr(1),
                             [](unsigned char c) { return std::isalpha(c) != 0 || c == '?' || c == '_'; });
}

// Answers go to standard output; reasoning and all else, to standard error.
class TerminalChat {
 public:
  explicit TerminalChat(const ChatFlags& flags) : client_(flags, chat_interrupt()), files_(flags.files) {}

  void greet() { notes_.write(fmt::format("Chatting with {}. /help lists the keys.\n\n", client_.model_name())); }

  // Returns whether to go on. A message that got no reply is left out of the chat.
  bool take(const std::string& message) {
    const std::string_view command = trim(message);
    if (command == "/quit" || command == "/exit" || command == "/bye") return false;
    if (command == "/help" || command == "/?") {
      notes_.write(kChatHelp);
    } else if (command == "/new" || command == "/clear") {
      turns_.clear();
      files_.clear();
      notes_.write("This is a new chat.\n");
    } else if (const std::string_view word = command.substr(0, command.find(' '));
               word == "/image" || word == "/video") {
      add_file(std::string(word.substr(1)), trim(command.substr(word.size())));
    } else if (is_command(command)) {
      fail("there is no command {}; /help lists them. To send it as a message, start it with //",
           command.substr(0, command.find(' ')));
    } else if (!command.empty()) {
      converse(command.starts_with("//") && is_command(command.substr(1)) ? std::string(command.substr(1)) : message);
    }
    return true;
  }

 private:
  // A terminal puts quotes round the name of a file that is dropped on it.
  void add_file(const std::string& kind, std::string_view path) {
    if (path.empty()) fail("/{} takes the path of a file", kind);
    if (path.size() > 2 && path.front() == path.back() && (path.front() == '\'' || path.front() == '"'))
      path = path.substr(1, path.size() - 2);
    files_.push_back(
        file_part(kind, path.starts_with("~/") ? environment_text("HOME").append(path.substr(1)) : std::string(path)));
    notes_.write(fmt::format("The {} goes with your next message.\n", kind));
  }

  void converse(const std::string& message) {
    std::vector<ChatTurn> turns = turns_;
    turns.push_back({.role = "user", .content = message, .files = std::exchange(files_, {})});
    const ChatRequest request = client_.chat_request(turns);
    ChatTurn& reply = turns.emplace_back(ChatTurn{.role = "assistant"});
    std::string facts = "stopped";
    chat_interrupt().silence();
    try {
      const ReplyFacts made = client_.stream(
          request, [&](std::string_view reasoning, std::string_view content) { show(reasoning, content, reply); });
      facts = fmt::format("{}{} tokens, {:.1f} tok/s, fingerprint {}", made.cut ? "cut at the limit: " : "",
                          made.tokens, made.tokens_per_second, made.token_sha);
    } catch (const ClientGone&) {
      if (reply.content.empty() && reply.reasoning.empty()) turns = turns_;
    } catch (const Error&) {
      end_lines();
      throw;
    }
    turns_ = std::move(turns);
    end_lines();
    notes_.write(fmt::format("[{}, seed {}]\n\n", facts, request.seed));
  }

  void show(std::string_view reasoning, std::string_view content, ChatTurn& reply) {
    notes_.write(reasoning);
    reply.reasoning += reasoning;
    if (!content.empty() && reply.content.empty() && !reply.reasoning.empty()) notes_.write("\n\n");
    answers_.write(content);
    reply.content += content;
  }

  void end_lines() {
    notes_.end_line();
    answers_.end_line();
  }

  TextOutput answers_{stdout};
  TextOutput notes_{stderr, TextOutput::Shade::kFaint};
  ChatClient client_;
  std::vector<ChatTurn> turns_;
  std::vector<Json> files_;  // for the next message
};

class ChatCommand final : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare(options);
    options.flag("--no-history", no_history_, "Neither read nor keep the file of earlier messages");
    options.example("lockstep chat HuggingFaceTB/SmolLM2-135M-Instruct");
    options.example("lockstep chat http://127.0.0.1:8080 --system 'Answer briefly.'");
  }

  int run() override { return isatty(STDIN_FILENO) != 0 ? run_in_terminal() : run_from_pipe(); }

 private:
  int run_in_terminal() {
    LineEditor editor(ChatHistory(no_history_ ? "" : ChatHistory::usual_path()));
    TerminalChat chat(flags_);
    chat.greet();
    ring_at_ctrl_c();  // only now, so that it still ends a download or a load
    while (const std::optional<std::string> message = editor.read()) {
      try {
        if (!chat.take(*message)) break;
      } catch (const Error& error) {
        log_info("error: {}", error.what());
      }
    }
    return 0;
  }

  // A message a line. Nobody is there to put an error right, so the first one ends the chat.
  int run_from_pipe() {
    TerminalChat chat(flags_);
    while (const std::optional<std::string> message = read_piped_message()) {
      if (!chat.take(*message)) break;
    }
    return 0;
  }

  ChatFlags flags_;
  bool no_history_ = false;
};

const CommandEntry kChatEntry("chat", "Chat in the terminal, with a model or a server", make_command<ChatCommand>);

}  // namespace
}  // namespace lockstep
