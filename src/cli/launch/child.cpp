#include "cli/launch/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <filesystem>
#include <sstream>
#include <utility>

#include "base/error.h"
#include "checkpoint/files.h"

namespace lockstep {
namespace {

std::vector<char*> pointers_to(std::vector<std::string>& texts) {
  std::vector<char*> pointers(texts.size() + 1);
  for (size_t index = 0; index < texts.size(); ++index) pointers[index] = texts[index].data();
  return pointers;
}

std::vector<std::string> changed_environment(const Child::Changes& changes) {
  std::vector<std::string> entries;
  for (char* const* entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!changes.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : changes) {
    if (value) entries.push_back(name + "=" + *value);
  }
  return entries;
}

std::atomic<pid_t>& awaited_child() {
  static std::atomic<pid_t> id = 0;
  return id;
}

}  // namespace

std::string find_program(const std::string& name) {
  std::istringstream folders(environment("PATH"));
  for (std::string folder; std::getline(folders, folder, ':');) {
    const std::filesystem::path path = std::filesystem::path(folder) / name;
    if (!folder.empty() && access(path.c_str(), X_OK) == 0 && !std::filesystem::is_directory(path)) return path;
  }
  return {};
}

Child::Child(std::vector<std::string> words, const Changes& changes, Role role) {
  std::vector<std::string> entries = changed_environment(changes);
  const std::vector<char*> arguments = pointers_to(words);
  const std::vector<char*> variables = pointers_to(entries);
  const std::string failure = fmt::format("error: cannot run {}\n", words.front());
  std::array<int, 2> ends{};
  id_ = pipe2(ends.data(), O_CLOEXEC) == 0 ? fork() : -1;
  if (id_ < 0) fail("cannot start {}", words.front());
  if (id_ == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    if (role == Role::kService) {
      setsid();
      dup2(ends[1], STDOUT_FILENO);
    }
    execve(arguments.front(), arguments.data(), variables.data());
    [[maybe_unused]] const ssize_t written = write(STDERR_FILENO, failure.data(), failure.size());
    _exit(127);
  }
  close(ends[1]);
  output_ = ends[0];
}

Child::~Child() {
  if (id_ > 0 && kill(id_, SIGTERM) == 0) waitpid(id_, nullptr, 0);
  close(output_);
}

void Child::signal(int number) const {
  if (id_ > 0) kill(id_, number);
}

std::optional<std::string> Child::read_line() {
  std::string line;
  for (char letter = 0; read(output_, &letter, 1) == 1; line += letter) {
    if (letter == '\n') return line;
  }
  return std::nullopt;
}

int Child::wait() {
  awaited_child() = id_;
  const std::array<std::pair<int, sighandler_t>, 3> before = {
      {{SIGINT, std::signal(SIGINT, SIG_IGN)},
       {SIGQUIT, std::signal(SIGQUIT, SIG_IGN)},
       {SIGTERM, std::signal(SIGTERM, [](int number) { kill(awaited_child(), number); })}}};
  int status = 0;
  TEMP_FAILURE_RETRY(waitpid(id_, &status, 0));
  id_ = 0;
  for (const auto& [number, handler] : before) static_cast<void>(std::signal(number, handler));
  return WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
}

}  // namespace lockstep
