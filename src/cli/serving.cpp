#include "cli/serving.h"

#include <csignal>

namespace lockstep {
namespace {

ServiceOptions service_options(const ServeFlags& flags, bool log_requests) {
  return {.name = flags.name,
          .api_key = flags.api_key,
          .max_tokens = flags.max_tokens,
          .temperature = flags.temperature,
          .top_p = flags.top_p,
          .top_k = flags.top_k,
          .min_p = flags.min_p,
          .thinking = flags.thinking,
          .log_requests = log_requests};
}

}  // namespace

ServedModel::ServedModel(const ServeFlags& flags, bool log_requests)
    : loaded(flags),
      service(*loaded.checkpoint, *loaded.backend, *loaded.model, flags.engine, service_options(flags, log_requests)) {}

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
