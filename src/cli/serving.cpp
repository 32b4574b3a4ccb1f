#include "cli/serving.h"

#include <csignal>

namespace lockstep {

ServedModel::ServedModel(const ServeFlags& flags)
    : loaded(flags), service(*loaded.checkpoint, *loaded.backend, *loaded.model, flags.engine, flags.service) {
  if (flags.chat_template && !service.chat.problem().empty()) fail("--chat-template: {}", service.chat.problem());
}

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
