#pragma once

#include <chrono>
#include <string>

#include "base/descriptor.h"
#include "server/http/bell.h"
#include "server/http/exchange.h"
#include "server/http/memory_budget.h"

namespace lockstep {

struct HttpLimits {
  int connections = 8192;
  int body_mib = 128;
  double receive_seconds = 30;  // for a request to arrive; a sender that keeps to 16 KiB a second always has time
  // Longer than clients keep idle connections, so that theirs is the side that closes.
  double idle_seconds = 600;
  double drain_seconds = 30;
};

// Every connection's thread calls it.
class HttpHandler {
 public:
  HttpHandler() = default;
  HttpHandler(const HttpHandler&) = delete;
  HttpHandler& operator=(const HttpHandler&) = delete;
  virtual ~HttpHandler() = default;

  // Asked once the headers have come. If not, the request is answered as though its body were empty.
  [[nodiscard]] virtual bool wants_body(const HttpRequest& request) const = 0;
  virtual void answer(const HttpRequest& request, Responder& responder) = 0;
  // Of a request that never reached `answer`, as much as is known.
  virtual void on_refusal(const HttpRequest& request, int status, std::string_view reason) = 0;
  virtual void on_response(int status) = 0;
};

// HTTP/1.1 with a thread a connection, so that a handler may block and holds up nobody else.
class HttpServer {
 public:
  // Takes the address, so that a bad one fails before a model is loaded. Connections are refused until `listen`.
  HttpServer(const std::string& host, int port);

  void listen();
  // Serves until `stop` rings. Then it refuses new connections, and gives the requests that are open time to end.
  // Each body holds a share of `memory` from its first byte until it is answered.
  void serve(HttpHandler& handler, const HttpLimits& limits, MemoryBudget& memory, const Bell& stop);

  [[nodiscard]] bool on_loopback() const { return on_loopback_; }

  // With the real port, and a loopback address in place of a wildcard.
  [[nodiscard]] const std::string& url() const { return url_; }

 private:
  Descriptor socket_;
  Bell abandon_;
  std::string url_;
  bool on_loopback_ = false;
};

}  // namespace lockstep
