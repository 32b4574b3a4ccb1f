#include "cli/command_line.h"

#include <fmt/format.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <sstream>

#include "base/text_file.h"
#include "cli/command.h"
#include "cli/habits.h"
#include "cli/version.h"

namespace lockstep {
namespace {

[[noreturn]] void refuse_word(const std::string& problem, std::string_view word, const std::vector<std::string>& known,
                              std::string_view help) {
  const std::string advice = advice_on(word, known);
  throw UsageError(
      fmt::format("{} {}. {}", problem, word, advice.empty() ? fmt::format("`{} --help` lists them", help) : advice));
}

std::vector<std::string> flag_names(const Options& options) {
  std::vector<std::string> names = {"--help", "-h"};
  for (const Options::Entry& entry : options.entries()) {
    if (entry.name.starts_with('-')) names.push_back(entry.name);
  }
  return names;
}

// CLI11 would first miss a positional argument, or take the unknown flag's value for it.
void expect_known_flags(const std::string& command, const Options& options, const std::vector<std::string>& words) {
  const std::vector<std::string> known = flag_names(options);
  for (auto word = words.begin(); word != words.end() && *word != "--"; ++word) {
    const std::string name = word->substr(0, word->find('='));
    const size_t dashes = name.find_first_not_of('-');
    if (dashes == 0 || dashes > 2 || std::isalpha(static_cast<unsigned char>(name[dashes])) == 0) continue;
    if (std::ranges::count(known, name) == 0) refuse_word(command + " has no flag", name, known, command);
    const auto entry = std::ranges::find(options.entries(), name, &Options::Entry::name);
    const bool has_value = entry != options.entries().end() && !entry->placeholder.empty();
    if (has_value && name == *word && std::next(word) != words.end()) ++word;
  }
}

// A key is a flag without its dashes, or `model`.
class FlagFile final : public CLI::ConfigTOML {
 public:
  FlagFile(const CLI::App& app, const Options& options) : app_(app), options_(options) {}

  std::vector<CLI::ConfigItem> from_config(std::istream& file) const override {
    const std::string bytes(std::istreambuf_iterator<char>(file), {});
    std::istringstream text(std::string(checked_text(bytes, kConfigFlag)));
    std::vector<CLI::ConfigItem> entries = CLI::ConfigTOML::from_config(text);
    const std::vector<std::string> known = flag_names(options_);
    for (CLI::ConfigItem& item : entries) {
      if (!item.parents.empty())
        throw UsageError(fmt::format("{} takes no section, such as [{}]", kConfigFlag, item.parents[0]));
      std::ranges::replace(item.name, '_', '-');
      if (item.name == "model") {
        item.name = "MODEL";
      } else if (std::ranges::count(known, "--" + item.name) == 0) {
        refuse_word(fmt::format("{}: {} has no flag", kConfigFlag, app_.get_name()), "--" + item.name, known,
                    app_.get_name());
      }
    }
    return entries;
  }

 private:
  const CLI::App& app_;
  const Options& options_;
};

void declare_to(CLI::App& app, const Options::Entry& entry) {
  if (entry.name == kConfigFlag) {
    app.set_config(entry.name, "", entry.help)->type_name(entry.placeholder);
    return;
  }
  if (entry.placeholder.empty()) {
    const auto take = [&entry](int64_t count) {
      if (count > 1) fail("{} is given twice", entry.name);
      if (count == 1) entry.take("");
    };
    app.add_flag_function(entry.name, take, entry.help);
    return;
  }
  const auto take = [&entry](const CLI::results_t& values) {
    if (entry.repeats) return std::ranges::for_each(values, entry.take), true;
    const bool is_list = entry.placeholder == "LIST" || entry.placeholder.ends_with(",...");
    if (values.size() > 1 && !is_list) fail("{} is given twice", entry.name);
    entry.take(fmt::format("{}", fmt::join(values, ",")));
    return true;
  };
  app.add_option(entry.name, CLI::callback_t(take), entry.help)
      ->type_name(entry.placeholder)
      ->required(entry.required)
      ->multi_option_policy(entry.name.starts_with('-') ? CLI::MultiOptionPolicy::TakeAll
                                                        : CLI::MultiOptionPolicy::Throw);
}

// Each is parsed as a program of its own, since CLI11 reads a file of flags only for those.
int run_subcommand(const std::string& name, const DeclaredCommand& declared, std::vector<std::string> words) {
  const Options& options = declared.options;
  CLI::App app(declared.summary, "lockstep " + name);
  for (const Options::Entry& entry : options.entries()) declare_to(app, entry);
  app.config_formatter(std::make_shared<FlagFile>(app, options));
  std::string examples = "Examples:";
  for (const std::string& line : options.examples()) examples += "\n  " + line;
  app.footer(examples);

  if (const auto dashes = std::ranges::find(words, "--"); options.rest() != nullptr && dashes != words.end()) {
    options.rest()->assign(std::next(dashes), words.end());
    words.erase(dashes, words.end());
  }
  expect_known_flags(app.get_name(), options, words);
  std::ranges::reverse(words);
  try {
    app.parse(words);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const std::runtime_error& error) {
    throw UsageError(error.what());
  }
  return declared.command->run();
}

}  // namespace

int run_command_line(const std::vector<std::string>& words) {
  const std::map<std::string, DeclaredCommand> commands = declare_commands();
  const std::string first = words.empty() ? "" : words.front();
  if (const auto found = commands.find(first); found != commands.end())
    return run_subcommand(first, found->second, {words.begin() + 1, words.end()});

  CLI::App app("Lockstep: an inference server whose speed never changes a bit of a reply.", "lockstep");
  app.set_version_flag("--version", "", "Print the version and exit");
  app.add_flag("--switching")->description("Print what other servers' flags and commands are here");
  app.footer("`lockstep SUBCOMMAND --help` lists its options, with examples.");
  std::vector<std::string> known = {"--help", "--version", "--switching"};
  for (const auto& [name, declared] : commands) known.push_back(app.add_subcommand(name, declared.summary)->get_name());
  if (words.empty()) {
    fmt::print(stderr, "{}", app.help());
    return kUsageStatus;
  }
  if (first != "-h" && std::ranges::count(known, first) == 0)
    refuse_word("there is no command", first, known, "lockstep");
  fmt::print("{}", first == "--version"     ? fmt::format("lockstep {}\n", program_version())
                   : first == "--switching" ? habits_table()
                                            : app.help());
  return 0;
}

}  // namespace lockstep
