// What a subcommand is, and how it declares its options. Only command_line.cpp sees the parsing library.
#pragma once

#include <functional>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "base/error.h"

namespace lockstep {

inline constexpr int kUsageStatus = 2;
// Every subcommand has it, and the parser serves it.
inline constexpr const char* kConfigFlag = "--config";

// A fault of the flags or the environment that shows only once they have all been read.
class UsageError : public Error {
 public:
  using Error::Error;
};

// A whole number may end in k or m, for 1,024 or its square. Each throws an Error that names `option`, what it takes
// and what was given.
int parse_integer(std::string_view option, const std::string& text, int least, int most);
double parse_real(std::string_view option, const std::string& text, double least, double most);

// The entries between commas, less the white space around them and any that are empty.
std::vector<std::string> split_list(std::string_view list);

// A name that starts with "--" is an option; any other is a positional argument, taken in the order declared.
// Targets must live as long as their command, and are left alone when the option is not given.
class Options {
 public:
  struct Entry {
    std::string name;
    // Shown in the help; empty for a flag, which takes no value. Shells complete PATH with files, and a|b with words.
    // A LIST may be given more than once, and `take` gets all of it, with commas.
    std::string placeholder;
    std::string help;
    std::function<void(const std::string&)> take;  // may throw an Error
    bool required = false;
    bool repeats = false;  // `take` is called each time that it is given
  };

  void add(Entry entry) { entries_.push_back(std::move(entry)); }
  void required(const std::string& name, std::string& target, const std::string& help);
  // MODEL, for which a pasted address of the hub will do.
  void model(std::string& target, const std::string& help, bool is_required = true);
  void flag(const std::string& name, bool& target, const std::string& help);
  void text(const std::string& name, std::string& target, const std::string& help);
  void choice(const std::string& name, std::string& target, const std::vector<std::string>& choices,
              const std::string& help);

  // `Target` is a number or an optional one.
  template <typename Target>
  void integer(const std::string& name, Target& target, const std::string& help, int least = 0,
               int most = std::numeric_limits<int>::max()) {
    add({name, "N", help, [=, &target](const std::string& text) { target = parse_integer(name, text, least, most); }});
  }

  template <typename Target>
  void real(const std::string& name, Target& target, const std::string& help, double least, double most) {
    add({name, "X", help, [=, &target](const std::string& text) { target = parse_real(name, text, least, most); }});
  }

  // Takes the words that follow "--", which else are positional arguments.
  void rest(std::vector<std::string>& target) { rest_ = &target; }
  [[nodiscard]] std::vector<std::string>* rest() const { return rest_; }

  // A whole command line, shown at the end of --help. Every subcommand has one or more.
  void example(std::string line) { examples_.push_back(std::move(line)); }

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  [[nodiscard]] const std::vector<std::string>& examples() const { return examples_; }

 private:
  std::vector<Entry> entries_;
  std::vector<std::string> examples_;
  std::vector<std::string>* rest_ = nullptr;
};

class Command {
 public:
  Command() = default;
  Command(const Command&) = delete;
  Command& operator=(const Command&) = delete;
  virtual ~Command() = default;

  virtual void declare(Options& options) = 0;
  // Returns the exit status. An exception becomes one line on standard error and status 1, or 2 for a UsageError.
  virtual int run() = 0;
};

// A subcommand adds itself from its own file:
//   const CommandEntry kPullEntry("pull", "Download a model", make_command<PullCommand>);
struct CommandEntry {
  using Factory = std::unique_ptr<Command> (*)();
  CommandEntry(const char* command_name, const char* command_summary, Factory factory) noexcept;

  const char* name;
  const char* summary;
  Factory make;
  const CommandEntry* next;
};

struct DeclaredCommand {
  std::string summary;
  std::unique_ptr<Command> command;
  Options options;
};

// Every subcommand, by name. The parser, the help and the shells' completions are all made from this.
std::map<std::string, DeclaredCommand> declare_commands();

template <typename T>
std::unique_ptr<Command> make_command() {
  return std::make_unique<T>();
}

}  // namespace lockstep
