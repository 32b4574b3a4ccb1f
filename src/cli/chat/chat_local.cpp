#include <exception>

#include "cli/chat/chat_endpoint.h"
#include "cli/serving.h"
#include "server/routes.h"

namespace lockstep {
namespace {

class SinkResponder final : public Responder {
 public:
  SinkResponder(const Bell& interrupt, const ChatEndpoint::Sink& sink) : interrupt_(interrupt), sink_(sink) {}

  void respond(int status_code, std::string_view /*content_type*/, std::string_view body) override {
    status = status_code;
    write(body);
  }
  void open_stream() override {}

  // The routes would take the sink's failure for their own, and answer it.
  void write(std::string_view text) override {
    try {
      sink_(status, text);
    } catch (const std::exception&) {
      failure = std::current_exception();
      throw ClientGone();
    }
  }

  void wait(const Bell& bell, std::chrono::milliseconds most) override {
    if (bell.wait_or_stop(interrupt_, most)) throw ClientGone();
  }

  int status = 200;
  std::exception_ptr failure;

 private:
  const Bell& interrupt_;
  const ChatEndpoint::Sink& sink_;
};

class LocalEndpoint final : public ChatEndpoint {
 public:
  explicit LocalEndpoint(const ServeFlags& flags) : served_(flags) {}

  int exchange(const std::string& path, const std::string& body, const Bell& interrupt, const Sink& sink) override {
    SinkResponder responder(interrupt, sink);
    try {
      answer(served_.service, {.method = body.empty() ? "GET" : "POST", .path = path, .body = body}, responder);
    } catch (const ClientGone&) {
      if (responder.failure) std::rethrow_exception(responder.failure);
      throw;
    }
    return responder.status;
  }

 private:
  ServedModel served_;
};

}  // namespace

std::unique_ptr<ChatEndpoint> load_endpoint(const ServeFlags& flags) { return std::make_unique<LocalEndpoint>(flags); }

}  // namespace lockstep
