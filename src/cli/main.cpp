#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <cstdio>
#include <exception>
#include <map>
#include <new>

#include "base/log.h"
#include "cli/command.h"
#include "cli/version.h"

namespace lockstep {
namespace {

constexpr int kUsageStatus = 2;

void declare_to(CLI::App& app, const Options::Entry& entry) {
  if (entry.placeholder.empty()) {
    app.add_flag_callback(
        entry.name, [take = entry.take] { take(""); }, entry.help);
    return;
  }
  // The last one wins, so that a wrapper script's flags can be overridden.
  app.add_option_function<std::string>(entry.name, entry.take, entry.help)
      ->type_name(entry.placeholder)
      ->required(entry.required)
      ->multi_option_policy(entry.name.starts_with('-') ? CLI::MultiOptionPolicy::TakeLast
                                                        : CLI::MultiOptionPolicy::Throw);
}

int run_command_line(int argc, char** argv) {
  CLI::App app("Lockstep: an inference server whose speed never changes a bit of a reply.", "lockstep");
  app.set_version_flag("--version", "lockstep " LOCKSTEP_VERSION, "Print the version and exit");
  app.footer("`lockstep SUBCOMMAND --help` lists its options, with examples.");
  app.require_subcommand(0, 1);

  const std::map<std::string, DeclaredCommand> commands = declare_commands();
  for (const auto& [name, declared] : commands) {
    CLI::App* subcommand = app.add_subcommand(name, declared.summary);
    for (const auto& option : declared.options.entries()) declare_to(*subcommand, option);
    std::string examples;
    for (const std::string& line : declared.options.examples()) examples += "\n  " + line;
    if (!examples.empty()) subcommand->footer("Examples:" + examples);
  }

  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& request) {
    return app.exit(request);
  } catch (const std::runtime_error& error) {
    log_info("error: {}", error.what());
    return kUsageStatus;
  }
  if (app.get_subcommands().empty()) {
    fmt::print(stderr, "{}", app.help());
    return kUsageStatus;
  }
  return commands.at(app.get_subcommands().front()->get_name()).command->run();
}

}  // namespace

std::string_view program_version() { return LOCKSTEP_VERSION; }

}  // namespace lockstep

int main(int argc, char** argv) {
  // Scripts wait for lines of ours on a pipe.
  static_cast<void>(std::setvbuf(stdout, nullptr, _IOLBF, BUFSIZ));
  try {
    return lockstep::run_command_line(argc, argv);
  } catch (const lockstep::UsageError& error) {
    lockstep::log_line(std::string("error: ") + error.what());
    return lockstep::kUsageStatus;
  } catch (const std::bad_alloc&) {
    lockstep::log_line("error: out of memory");
  } catch (const std::exception& error) {
    lockstep::log_line(std::string("error: ") + error.what());
  }
  return 1;
}
