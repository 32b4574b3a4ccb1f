#pragma once

#include <sys/types.h>

#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

// The program of that name on the path. Empty if there is none.
std::string find_program(const std::string& name);

// Another program, which gets SIGTERM when this object or this process ends.
class Child {
 public:
  // With kService, it has no terminal, so Ctrl-C does not reach it, and its standard output is read here.
  enum class Role { kForeground, kService };
  using Changes = std::map<std::string, std::optional<std::string>>;  // to the environment; nothing unsets

  Child(std::vector<std::string> words, const Changes& changes, Role role);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  void signal(int number) const;
  // Nothing at the end of its output.
  std::optional<std::string> read_line();
  // Its status as a shell gives it. Meanwhile the terminal's signals are left to it, and SIGTERM is passed on.
  int wait();

 private:
  pid_t id_ = 0;
  int output_ = -1;
};

}  // namespace lockstep
