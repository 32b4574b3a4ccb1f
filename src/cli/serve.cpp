#include <fmt/core.h>

#include <thread>

#include "base/error.h"
#include "cli/serving.h"
#include "server/http.h"
#include "server/routes.h"

namespace lockstep {
namespace {

void print_welcome(const Service& service, const std::string& url) {
  fmt::print("{} on {}, with a context of {} tokens\n", service.name, service.device, service.engine.context());
  for (const std::string& line : service.engine.memory_plan()) fmt::print("{}\n", line);
  const bool chats = service.chat.problem().empty();
  if (!chats) fmt::print("Only /v1/completions will work: {}\n", service.chat.problem());
  fmt::print("Try:\n  curl {}/v1/{} {}-H 'Content-Type: application/json' -d '{}'\n", url,
             chats ? "chat/completions" : "completions",
             service.options.api_key.empty() ? "" : "-H \"Authorization: Bearer $LOCKSTEP_API_KEY\" ",
             chats ? R"({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 256})"
                   : R"({"prompt": "Once", "max_tokens": 64})");
  fmt::print("listening on {}\n", url);
}

// A device that has failed stays failed, so the server leaves it to a supervisor to start another. The wait between
// two looks lets the open requests hear why.
void stop_after_fatal_error(const Engine& engine, const Bell& stop) {
  constexpr std::chrono::seconds kInterval(2);
  for (bool failed = false; !stop.wait(kInterval); failed = !engine.stats().fatal_error.empty()) {
    if (failed) stop.ring();
  }
}

class ServeCommand final : public Command {
 public:
  void declare(Options& options) override { flags_.declare(options); }

  int run() override {
    HttpServer server(flags_.host, flags_.port);
    ServedModel served(flags_, true);
    Service& service = served.service;
    const Bell& stop = stop_signal();
    server.listen();
    print_welcome(service, server.url());

    const std::jthread watch([&](const std::stop_token& ending) {
      const std::stop_callback wake(ending, [&stop] { stop.ring(); });
      stop_after_fatal_error(service.engine, stop);
    });
    server.serve([&](const HttpRequest& request, Responder& responder) { answer(service, request, responder); }, stop);
    if (const std::string fatal = service.engine.stats().fatal_error; !fatal.empty()) throw Error(fatal);
    return 0;
  }

 private:
  ServeFlags flags_;
};

const CommandEntry kServeEntry("serve", "Serve a model over HTTP", make_command<ServeCommand>);

}  // namespace
}  // namespace lockstep
