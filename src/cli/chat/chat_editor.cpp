#include "cli/chat/chat_editor.h"

#include <cerrno>
#include <clocale>
#include <cstdio>
#include <string_view>

#include "base/error.h"
#include "cli/flags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr int kRecentMessages = 1000;

// A terminal that is asked to brackets each paste, so that its line breaks are not taken for Enter.
constexpr const char* kBracketPastes = "\x1b[?2004h";
constexpr const char* kStopBracketingPastes = "\x1b[?2004l";
constexpr const char* kPasteStart = "\x1b[200~";
constexpr std::wstring_view kPasteEnd = L"\x1b[201~";

const char* editor_prompt(EditLine* /*editor*/) { return "> "; }

unsigned char insert_paste(EditLine* editor, int /*key*/) {
  std::wstring text;
  for (wchar_t last = 0, next = 0; !text.ends_with(kPasteEnd); last = next) {
    if (el_wgetc(editor, &next) != 1) return CC_ERROR;
    // libedit has the terminal swap CR and LF, so either may stand for a break, and so may the two together.
    const bool is_break = next == L'\r' || next == L'\n';
    if (last == L'\n' && next == L'\r') continue;
    if (next != 0) text += is_break ? L'\n' : next;
  }
  text.resize(text.size() - kPasteEnd.size());
  el_winsertstr(editor, text.c_str());
  return CC_REFRESH;
}

unsigned char insert_line_break(EditLine* editor, int /*key*/) {
  el_winsertstr(editor, L"\n");
  return CC_REFRESH;
}

unsigned char drop_line(EditLine* editor, int /*key*/) {
  void* dropped = nullptr;
  el_get(editor, EL_CLIENTDATA, &dropped);
  *static_cast<bool*>(dropped) = true;
  return CC_EOF;
}

}  // namespace

LineEditor::LineEditor(ChatHistory stored)
    : stored_(std::move(stored)), marks_pastes_(environment_text("TERM") != "dumb") {
  // Messages are UTF-8 whatever the user's locale, and in any other libedit would drop their letters.
  // NOLINTNEXTLINE(concurrency-mt-unsafe)
  if (std::setlocale(LC_CTYPE, "C.UTF-8") == nullptr) static_cast<void>(std::setlocale(LC_CTYPE, ""));
  // With standard output sent to a file, that holds only the replies.
  editor_.reset(el_init("lockstep", stdin, stderr, stderr));
  recent_.reset(history_init());
  if (!editor_ || !recent_) fail("cannot start the line editor");
  HistEvent event{};
  history(recent_.get(), &event, H_SETSIZE, kRecentMessages);
  history(recent_.get(), &event, H_SETUNIQUE, 1);
  for (const std::string& message : stored_.last(kRecentMessages)) remember(message);

  EditLine* editor = editor_.get();
  el_set(editor, EL_EDITOR, "emacs");
  el_set(editor, EL_SIGNAL, 1);
  el_set(editor, EL_CLIENTDATA, &dropped_);
  el_set(editor, EL_PROMPT, editor_prompt);
  el_set(editor, EL_HIST, history, recent_.get());
  el_wset(editor, EL_ADDFN, L"insert-paste", L"Insert a bracketed paste", insert_paste);
  el_wset(editor, EL_ADDFN, L"insert-line-break", L"Start another line of the message", insert_line_break);
  el_wset(editor, EL_ADDFN, L"drop-line", L"Forget what was typed", drop_line);
  // While editing, Ctrl-C is a key. As a signal it would be lost if it came between two reads.
  el_set(editor, EL_SETTY, "-d", "-intr", nullptr);
  const auto bind = [editor](const char* keys, const char* action) { el_set(editor, EL_BIND, keys, action, nullptr); };
  bind(kPasteStart, "insert-paste");
  bind("\x1b\r", "insert-line-break");
  bind("\x1b\n", "insert-line-break");
  bind("^C", "drop-line");
  bind("^R", "em-inc-search-prev");
  bind("^W", "ed-delete-prev-word");
  bind("\x1b[3~", "ed-delete-next-char");
  bind("\x1b[1;5C", "em-next-word");
  bind("\x1b[1;5D", "ed-prev-word");
  el_source(editor, nullptr);  // ~/.editrc
}

std::optional<std::string> LineEditor::read() {
  const auto tell_terminal = [this](const char* code) {
    if (marks_pastes_) static_cast<void>(std::fputs(code, stderr));
  };
  tell_terminal(kBracketPastes);
  int count = 0;
  dropped_ = false;
  const char* line = el_gets(editor_.get(), &count);
  const bool dropped = dropped_ || (line == nullptr && count < 0 && errno == EINTR);
  tell_terminal(kStopBracketingPastes);
  if (line == nullptr || dropped) {
    static_cast<void>(std::fputc('\n', stderr));
    return dropped ? std::optional<std::string>("") : std::nullopt;
  }
  std::string message = valid_utf8(line);
  if (message.ends_with('\n')) message.pop_back();
  if (!trim(message).empty() && remember(message)) stored_.append(message);
  return message;
}

bool LineEditor::remember(const std::string& message) {
  HistEvent event{};
  return history(recent_.get(), &event, H_ENTER, message.c_str()) > 0;
}

}  // namespace lockstep
