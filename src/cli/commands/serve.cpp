#include <fmt/core.h>

#include <atomic>
#include <cstdlib>
#include <thread>

#include "base/error.h"
#include "base/fingerprint.h"
#include "base/log.h"
#include "base/text_file.h"
#include "cli/serving.h"
#include "server/http/api_keys.h"
#include "server/http/http.h"
#include "server/limits/heap_keeper.h"
#include "server/routes.h"

namespace lockstep {
namespace {

constexpr int kDefaultRequestMemoryMib = 1024;

void print_welcome(const Service& service, const std::string& url) {
  fmt::print("{} on {}, with a context of {} tokens\n", service.name, service.device.name, service.engine.context());
  for (const std::string& line : service.engine.memory_plan()) fmt::print("{}\n", line);
  const bool chats = service.chat.problem().empty();
  if (!chats) fmt::print("Only /v1/completions will work: {}\n", service.chat.problem());
  fmt::print("Try:\n  curl {}/v1/{} {}-H 'Content-Type: application/json' -d '{}'\n", url,
             chats ? "chat/completions" : "completions",
             service.options.access.key_digests.empty() ? "" : "-H \"Authorization: Bearer $LOCKSTEP_API_KEY\" ",
             chats ? R"({"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 256})"
                   : R"({"prompt": "Once", "max_tokens": 64})");
  if (chats) fmt::print("Chat in a browser: {}/\n", url);
  fmt::print("listening on {}\n", url);
}

// A device that has failed stays failed, so the server leaves it to a supervisor to start another. The wait between
// two looks lets the open requests hear why.
void stop_after_fatal_error(const Engine& engine, const Bell& stop, std::atomic<bool>& failed) {
  constexpr std::chrono::seconds kInterval(2);
  for (; !stop.wait(kInterval); failed = !engine.stats().fatal_error.empty()) {
    if (failed) stop.ring();
  }
}

// Work that cannot be interrupted must not keep the program alive long past the drain time.
void exit_when_overdue(const std::stop_token& ending, const Bell& ended, const Bell& stop, double drain_seconds,
                       const std::atomic<bool>& failed) {
  constexpr double kGraceSeconds = 2;
  const std::stop_callback wake(ending, [&ended] { ended.ring(); });
  while (!stop.wait(std::chrono::milliseconds(0))) {
    if (stop.wait_or_stop(ended, std::chrono::hours(1))) return;
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::duration<double>(drain_seconds + kGraceSeconds);
  while (std::chrono::steady_clock::now() < deadline) {
    if (ended.wait(std::chrono::milliseconds(100))) return;
  }
  log_line("stopping without the work that is left");
  std::_Exit(failed ? 1 : 0);
}

class ServiceHandler final : public HttpHandler {
 public:
  ServiceHandler(Service& service, HeapKeeper& heap) : service_(service), heap_(heap) {}

  // Only those who may call can make the server hold a body.
  [[nodiscard]] bool wants_body(const HttpRequest& request) const override {
    return is_welcome(service_.options.access, request);
  }
  void answer(const HttpRequest& request, Responder& responder) override {
    lockstep::answer(service_, request, responder);
    heap_.note_request();
  }
  void on_refusal(const HttpRequest& request, int status, std::string_view reason) override {
    log_request(service_.options.log, request, status, {}, reason);
  }
  void on_response(int status) override { service_.responses.add(status); }

 private:
  Service& service_;
  HeapKeeper& heap_;
};

class ServeCommand final : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare(options);
    declare_access(options);
    declare_limits(options);
    options.choice("--log-format", log_format_, {"text", "json", "none"},
                   "Of the line logged for each request (default text)");
    options.example("lockstep serve Qwen/Qwen3.5-0.8B");
    options.example("lockstep serve ./my-model --parallel 32 --host 0.0.0.0 --api-key \"$KEY\"");
    options.example("lockstep serve ./my-model --tp 2");
  }

  int run() override {
    if (flags_.ranks.rank.value_or(0) > 0) {
      serve_as_follower(flags_);
      return 0;
    }
    AccessRules& access = flags_.service.access;
    for (const std::string& key : read_keys()) access.key_digests.push_back(sha256_hex(key));
    settle_request_memory();
    HttpServer server(flags_.host, flags_.port);
    access.on_loopback = server.on_loopback();
    if (!access.on_loopback && access.key_digests.empty() && !allow_no_key_) {
      fail(
          "anyone who can reach {} could use this server: set a key with --api-key, --api-key-file or "
          "LOCKSTEP_API_KEY, or do without by --allow-no-key or LOCKSTEP_ALLOW_NO_KEY=1",
          flags_.host);
    }
    if (log_format_ != "none") flags_.service.log = log_format_ == "json" ? RequestLog::kJson : RequestLog::kText;
    HeapKeeper heap;
    std::atomic<bool> failed = false;
    const Bell ended;
    std::jthread deadline;  // outlives the model, whose engine may be slow to stop
    ServedModel served(flags_);
    Service& service = served.service;
    const Bell& stop = stop_signal();
    server.listen();
    print_welcome(service, server.url());  // every descriptor of an idle server is open by now

    deadline = std::jthread([this, &failed, &ended, bell = &stop](const std::stop_token& ending) {
      exit_when_overdue(ending, ended, *bell, limits_.drain_seconds, failed);
    });
    const std::jthread watch([&](const std::stop_token& ending) {
      const std::stop_callback wake(ending, [&stop] { stop.ring(); });
      stop_after_fatal_error(service.engine, stop, failed);
    });
    ServiceHandler handler(service, heap);
    server.serve(handler, limits_, service.held_memory, stop);
    if (const std::string fatal = service.engine.stats().fatal_error; !fatal.empty()) throw Error(fatal);
    return 0;
  }

 private:
  // The flags' keys, or else the environment's. A setting that is there but blank never means that none is wanted.
  [[nodiscard]] std::vector<std::string> read_keys() const {
    std::vector<std::string> keys = file_keys_;
    try {
      if (flags_.api_key) {
        keys.push_back(read_api_key(*flags_.api_key, "--api-key"));
        if (keys.back().starts_with("--")) fail("--api-key is followed by another flag, not by a key");
      }
      const char* variable = std::getenv("LOCKSTEP_API_KEY");  // NOLINT(concurrency-mt-unsafe): no thread has started
      if (keys.empty() && variable != nullptr && !(allow_no_key_ && trim(variable).empty())) {
        keys.push_back(read_api_key(variable, "LOCKSTEP_API_KEY"));
      }
    } catch (const Error& error) {
      throw UsageError(error.what());
    }
    return keys;
  }

  // A request may hold half of it, and the largest body must be able to.
  void settle_request_memory() {
    const int least = 2 * static_cast<int>(kBodyCopies) * limits_.body_mib;
    std::optional<int>& mib = flags_.service.request_memory_mib;
    mib = mib.value_or(std::max(kDefaultRequestMemoryMib, 2 * least));
    if (*mib < least) {
      throw UsageError(fmt::format("--request-memory-mib must be at least {}, for bodies of up to --max-body-mib {}",
                                   least, limits_.body_mib));
    }
  }

  void declare_access(Options& options) {
    options.add({"--api-key-file", "PATH", "Require one of this file's keys: one a line, with # for comments",
                 [this](const std::string& path) {
                   if (path.empty()) fail("--api-key-file is empty: give a path, or leave it out");
                   file_keys_ = read_api_key_lines(read_text_file(path), path);
                 }});
    allow_no_key_ = environment_text("LOCKSTEP_ALLOW_NO_KEY") == "1";
    options.flag("--allow-no-key", allow_no_key_, "Listen beyond loopback without a key (or LOCKSTEP_ALLOW_NO_KEY=1)");
    options.add({"--allow-origin", "LIST", "Web pages that may call, such as https://chat.example; * for any",
                 [this](const std::string& list) { flags_.service.access.origins = split_list(list); }});
    options.add({"--allow-host", "LIST", "More names that a server on loopback answers to; * for any",
                 [this](const std::string& list) { flags_.service.access.hosts = split_list(list); }});
  }

  void declare_limits(Options& options) {
    constexpr int kDefaultQueue = 4096;
    constexpr double kDay = 86400;
    const auto help = [](std::string_view text, auto value) { return fmt::format("{} (default {})", text, value); };
    flags_.service.max_queue = kDefaultQueue;
    options.integer("--max-queue", flags_.service.max_queue,
                    help("Waiting replies past which requests get 429", kDefaultQueue), 1);
    options.integer("--max-connections", limits_.connections,
                    help("Open connections past which new ones get 429", limits_.connections), 1);
    options.integer("--max-body-mib", limits_.body_mib, help("Largest body of a request", limits_.body_mib), 1, 4095);
    options.integer("--request-memory-mib", flags_.service.request_memory_mib,
                    help("Memory of all open requests, past which new ones get 429", kDefaultRequestMemoryMib), 1);
    options.real("--receive-seconds", limits_.receive_seconds,
                 help("Time to send a request, and 1 more for each 16 KiB", limits_.receive_seconds), 0.1, kDay);
    options.real("--idle-seconds", limits_.idle_seconds,
                 help("How long a client may send or read nothing", limits_.idle_seconds), 0.1, kDay);
    options.real("--drain-seconds", limits_.drain_seconds,
                 help("How long open requests may go on after SIGTERM", limits_.drain_seconds), 0, kDay);
  }

  ServeFlags flags_;
  HttpLimits limits_;
  std::vector<std::string> file_keys_;
  bool allow_no_key_ = false;
  std::string log_format_ = "text";
};

const CommandEntry kServeEntry("serve", "Serve a model over HTTP", make_command<ServeCommand>);

}  // namespace
}  // namespace lockstep
