#include "cli/chat/chat_history.h"

#include <fcntl.h>
#include <sys/stat.h>

#include <cerrno>
#include <deque>
#include <fstream>
#include <system_error>

#include "base/descriptor.h"
#include "base/log.h"
#include "base/text_file.h"
#include "cli/flags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

std::string history_line(std::string_view message) {
  std::string line;
  for (const char c : message) {
    if (c == '\\' || c == '\n') line += '\\';
    line += c == '\n' ? 'n' : c;
  }
  return line + '\n';
}

std::string history_message(std::string_view line) {
  if (line.ends_with('\r')) line.remove_suffix(1);
  std::string message;
  for (size_t i = 0; i < line.size(); ++i) {
    const bool escape = line.substr(i).starts_with("\\n") || line.substr(i).starts_with("\\\\");
    if (escape) ++i;
    message += escape && line[i] == 'n' ? '\n' : line[i];
  }
  return valid_utf8(without_byte_order_mark(message));
}

// Leaves the cause in errno if it fails.
bool append_privately(const std::filesystem::path& path, std::string line) {
  std::filesystem::path folder;
  for (const std::filesystem::path& name : path.parent_path()) mkdir((folder /= name).c_str(), S_IRWXU);
  const Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, S_IRUSR | S_IWUSR));
  struct stat status {};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) return false;
  const bool shared = S_ISREG(status.st_mode) && (status.st_mode & (S_IRWXG | S_IRWXO)) != 0;
  if (shared && fchmod(file.get(), S_IRUSR | S_IWUSR) != 0) return false;
  // An editor may have left the last line open.
  if (char last = 0; pread(file.get(), &last, 1, status.st_size - 1) == 1 && last != '\n') line.insert(0, "\n");
  errno = ENOSPC;  // what a short write means
  return write(file.get(), line.data(), line.size()) == std::ssize(line);
}

}  // namespace

std::filesystem::path ChatHistory::usual_path() {
  const std::filesystem::path state = environment_text("XDG_STATE_HOME");
  if (state.is_absolute()) return state / "lockstep/chat_history";
  const std::filesystem::path home = environment_text("HOME");
  return home.empty() ? home : home / ".local/state/lockstep/chat_history";
}

std::vector<std::string> ChatHistory::last(size_t count) const {
  std::deque<std::string> messages;
  std::ifstream file(path_, std::ios::binary);
  for (std::string line; std::getline(file, line);) {
    if (!trim(line).empty()) messages.push_back(history_message(line));
    if (messages.size() > count) messages.pop_front();
  }
  return {messages.begin(), messages.end()};
}

void ChatHistory::append(std::string_view message) {
  if (path_.empty() || append_privately(path_, history_line(message))) return;
  const std::string cause = std::generic_category().message(errno);
  log_info("warning: messages are not being kept in {}: {}", path_.string(), cause);
  path_.clear();
}

}  // namespace lockstep
