#include "cli/serving.h"

#include <csignal>

namespace lockstep {
namespace {

ServiceOptions with_defaults(ServiceOptions options, const ServeFlags& flags) {
  options.name = flags.name;
  options.max_tokens = flags.max_tokens;
  options.temperature = flags.temperature;
  options.top_p = flags.top_p;
  options.top_k = flags.top_k;
  options.min_p = flags.min_p;
  options.thinking = flags.thinking;
  return options;
}

}  // namespace

ServedModel::ServedModel(const ServeFlags& flags, ServiceOptions options)
    : loaded(flags),
      service(*loaded.checkpoint, *loaded.backend, *loaded.model, flags.engine,
              with_defaults(std::move(options), flags)) {}

const Bell& stop_signal() {
  static const Bell bell;
  struct sigaction action {};
  action.sa_handler = [](int) { bell.ring(); };
  action.sa_flags = static_cast<int>(SA_RESETHAND | SA_RESTART);
  sigaction(SIGINT, &action, nullptr);
  sigaction(SIGTERM, &action, nullptr);
  // A closed log must not end the server.
  static_cast<void>(std::signal(SIGPIPE, SIG_IGN));
  return bell;
}

}  // namespace lockstep
