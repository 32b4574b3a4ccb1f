// Shell completion, written from the subcommands' own declarations.
#include <fmt/format.h>

#include <algorithm>
#include <cctype>

#include "base/error.h"
#include "cli/command.h"

namespace lockstep {
namespace {

using DeclaredCommands = std::map<std::string, DeclaredCommand>;

bool is_option(const Options::Entry& entry) { return entry.name.starts_with('-'); }

// The lower-case parts of a placeholder such as auto|N, joined by spaces.
std::string offered_words(const Options::Entry& entry) {
  std::string list = entry.placeholder;
  std::ranges::replace(list, '|', ',');
  std::vector<std::string> words = split_list(list);
  std::erase_if(words, [](const std::string& word) { return std::islower(static_cast<unsigned char>(word[0])) == 0; });
  return fmt::format("{}", fmt::join(words, " "));
}

// Positional arguments are mostly models and files.
bool offers_files(const Options::Entry& entry) {
  return entry.placeholder == "PATH" || (!is_option(entry) && offered_words(entry).empty());
}

std::string with_backslashes(std::string_view text, std::string_view special) {
  std::string escaped;
  for (const char c : text) {
    if (c == '\\' || special.find(c) != std::string_view::npos) escaped += '\\';
    escaped += c;
  }
  return escaped;
}

std::string bash_offer(const Options::Entry& entry) {
  return offers_files(entry) ? "files=1" : fmt::format("words='{}'", offered_words(entry));
}

std::string bash_completion(const DeclaredCommands& commands) {
  std::string names;
  std::string cases;
  for (const auto& [name, declared] : commands) {
    names += name + " ";
    std::string options = "--help";
    std::string argument = ":";
    cases += fmt::format("    {})\n      case $before in\n", name);
    for (const Options::Entry& entry : declared.options.entries()) {
      if (!is_option(entry)) {
        if (argument == ":") argument = bash_offer(entry);
        continue;
      }
      options += " " + entry.name;
      if (!entry.placeholder.empty()) cases += fmt::format("        {}) {} ;;\n", entry.name, bash_offer(entry));
    }
    cases += fmt::format("        *) if [[ $word == -* ]]; then words='{}'; else {}; fi ;;\n      esac ;;\n", options,
                         argument);
  }
  return fmt::format(R"bash(_lockstep() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD - 1]}} words='' files=''
  # Bash splits --option=value in three.
  [[ $word != = ]] || word=''
  [[ $before != = ]] || before=${{COMP_WORDS[COMP_CWORD - 2]}}
  if ((COMP_CWORD == 1)); then
    words='{}--help --version'
  else case ${{COMP_WORDS[1]}} in
{}  esac fi
  mapfile -t COMPREPLY < <(compgen -W "$words" -- "$word")
  [[ -z $files ]] || compopt -o default
}}
complete -F _lockstep lockstep
)bash",
                     names, cases);
}

std::string zsh_quoted(std::string_view text) {
  std::string quoted = "'";
  for (const char c : text) quoted += c == '\'' ? std::string(R"('\'')") : std::string(1, c);
  return quoted + "'";
}

std::string zsh_argument(const Options::Entry& entry) {
  const std::string words = offered_words(entry);
  const std::string listed = words.empty() ? " " : "(" + words + ")";
  const std::string action = offers_files(entry) ? "_files" : listed;
  if (!is_option(entry)) return fmt::format(":{}:{}", entry.name, action);
  const std::string help = with_backslashes(entry.help, "[]:");
  if (entry.placeholder.empty()) return fmt::format("{}[{}]", entry.name, help);
  return fmt::format("{}=[{}]:{}:{}", entry.name, help, with_backslashes(entry.placeholder, ":"), action);
}

std::string zsh_completion(const DeclaredCommands& commands) {
  std::string names;
  std::string cases;
  for (const auto& [name, declared] : commands) {
    names += fmt::format("    {}\n", zsh_quoted(name + ":" + declared.summary));
    cases += fmt::format("    {}) _arguments '--help[Print the help]'", name);
    for (const Options::Entry& entry : declared.options.entries()) {
      cases += " \\\n      " + zsh_quoted(zsh_argument(entry));
    }
    cases += " ;;\n";
  }
  return fmt::format(R"zsh(#compdef lockstep
_lockstep() {{
  local -a subcommands=(
{}  )
  if ((CURRENT == 2)); then
    if [[ $PREFIX == -* ]]; then compadd -- --help --version; else _describe subcommand subcommands; fi
    return
  fi
  shift words
  ((CURRENT--))
  case $words[1] in
{}  esac
}}
# Loaded from $fpath, or sourced.
if [[ $funcstack[1] == _lockstep ]]; then _lockstep "$@"; else compdef _lockstep lockstep; fi
)zsh",
                     names, cases);
}

std::string fish_completion(const DeclaredCommands& commands) {
  std::string script =
      "complete -c lockstep -f\n"
      "complete -c lockstep -l help -d 'Print the help'\n"
      "complete -c lockstep -n __fish_use_subcommand -l version -d 'Print the version'\n";
  for (const auto& [name, declared] : commands) {
    script += fmt::format("complete -c lockstep -n __fish_use_subcommand -a {} -d '{}'\n", name,
                          with_backslashes(declared.summary, "'"));
    for (const Options::Entry& entry : declared.options.entries()) {
      script += fmt::format(R"(complete -c lockstep -n 'contains -- {} (commandline -opc)[2]')", name);
      if (is_option(entry)) script += " -l " + entry.name.substr(2);
      if (is_option(entry) && !entry.placeholder.empty()) script += offers_files(entry) ? " -r" : " -x";
      if (offers_files(entry)) script += " -F";
      if (const std::string words = offered_words(entry); !words.empty()) script += fmt::format(" -a '{}'", words);
      script += fmt::format(" -d '{}'\n", with_backslashes(entry.help, "'"));
    }
  }
  return script;
}

class CompletionCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.choice("SHELL", shell_, {"bash", "zsh", "fish"}, "The shell to write for");
    options.example("lockstep completion bash > ~/.local/share/bash-completion/completions/lockstep");
    options.example("lockstep completion fish > ~/.config/fish/completions/lockstep.fish");
  }

  int run() override {
    if (shell_.empty()) fail("name the shell: bash, zsh or fish");
    const DeclaredCommands commands = declare_commands();
    if (shell_ == "bash") fmt::print("{}", bash_completion(commands));
    if (shell_ == "zsh") fmt::print("{}", zsh_completion(commands));
    if (shell_ == "fish") fmt::print("{}", fish_completion(commands));
    return 0;
  }

 private:
  std::string shell_;
};

const CommandEntry kCompletionEntry("completion", "Print a shell's completion script", make_command<CompletionCommand>);

}  // namespace
}  // namespace lockstep
