#include "cli/serving.h"

#include <csignal>

namespace lockstep {

ServedModel::ServedModel(const ServeFlags& flags)
    : loaded(flags), service(*loaded.checkpoint, *loaded.backend, *loaded.model, flags.engine, flags.service) {
  if (flags.chat_template && !service.chat.problem().empty()) fail("--chat-template: {}", service.chat.problem());
  if (flags.service.adapters.contains(service.name))
    fail("--lora: an adapter needs another name than the model's: write NAME=PATH");
  if (!flags.service.update_folder.empty())
    service.keeper = &keeper.emplace(service, *loaded.backend, loaded.checkpoint, loaded.model, flags.engine);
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
