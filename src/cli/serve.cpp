#include <fmt/core.h>

#include <fstream>
#include <thread>

#include "base/error.h"
#include "base/log.h"
#include "cli/serving.h"
#include "server/http.h"
#include "server/routes.h"

namespace lockstep {
namespace {

std::string read_key(const std::string& path) {
  std::string line;
  std::getline(std::ifstream(path), line);
  const std::string_view key = trim(without_byte_order_mark(line));
  if (key.empty()) fail("--api-key-file: {} cannot be read, or has no key on its first line", path);
  return std::string(key);
}

void print_welcome(const Service& service, const std::string& url) {
  fmt::print("{} on {}, with a context of {} tokens\n", service.name, service.device, service.engine.context());
  for (const std::string& line : service.engine.memory_plan()) fmt::print("{}\n", line);
  const bool chats = service.chat.problem().empty();
  if (!chats) fmt::print("Only /v1/completions will work: {}\n", service.chat.problem());
  fmt::print("Try:\n  curl {}/v1/{} {}-H 'Content-Type: application/json' -d '{}'\n", url,
             chats ? "chat/completions" : "completions",
             service.options.access.api_key.empty() ? "" : "-H \"Authorization: Bearer $LOCKSTEP_API_KEY\" ",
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
  void declare(Options& options) override {
    flags_.declare(options);
    flags_.service.max_queue = 4096;
    options.add({"--api-key-file", "PATH", "Require the key that this file holds",
                 [this](const std::string& path) { file_key_ = read_key(path); }});
    options.add({"--allow-origin", "LIST", "Web pages that may call, such as https://chat.example; * for any",
                 [this](const std::string& list) { flags_.service.access.origins = split_list(list); }});
    options.add({"--allow-host", "LIST", "More names that a server on loopback answers to; * for any",
                 [this](const std::string& list) { flags_.service.access.hosts = split_list(list); }});
    options.integer("--max-queue", flags_.service.max_queue,
                    "Waiting replies past which requests get 429 (default 4096)", 1);
    options.real("--drain-seconds", drain_seconds_, "How long open requests may go on after SIGTERM (default 30)", 0,
                 86400);
    options.choice("--log-format", log_format_, {"text", "json", "none"},
                   "Of the line logged for each request (default text)");
  }

  int run() override {
    HttpServer server(flags_.host, flags_.port);
    flags_.service.access.api_key = file_key_.value_or(flags_.service.access.api_key);
    flags_.service.access.on_loopback = server.on_loopback();
    if (log_format_ != "none") flags_.service.log = log_format_ == "json" ? RequestLog::kJson : RequestLog::kText;
    if (!server.on_loopback() && flags_.service.access.api_key.empty()) {
      log_info("warning: anyone who can reach {} may use this server; set --api-key", flags_.host);
    }
    ServedModel served(flags_);
    Service& service = served.service;
    const Bell& stop = stop_signal();
    server.listen();
    print_welcome(service, server.url());

    const std::jthread watch([&](const std::stop_token& ending) {
      const std::stop_callback wake(ending, [&stop] { stop.ring(); });
      stop_after_fatal_error(service.engine, stop);
    });
    server.serve([&](const HttpRequest& request, Responder& responder) { answer(service, request, responder); }, stop,
                 std::chrono::milliseconds(static_cast<int64_t>(drain_seconds_ * 1000)));
    if (const std::string fatal = service.engine.stats().fatal_error; !fatal.empty()) throw Error(fatal);
    return 0;
  }

 private:
  ServeFlags flags_;
  std::optional<std::string> file_key_;
  double drain_seconds_ = 30;
  std::string log_format_ = "text";
};

const CommandEntry kServeEntry("serve", "Serve a model over HTTP", make_command<ServeCommand>);

}  // namespace
}  // namespace lockstep
