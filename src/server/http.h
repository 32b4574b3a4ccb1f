#pragma once

#include <functional>
#include <string>

#include "server/bell.h"
#include "server/descriptor.h"
#include "server/exchange.h"

namespace lockstep {

// HTTP/1.1 with a thread a connection, so that a handler may block and holds up nobody else.
class HttpServer {
 public:
  using Handler = std::function<void(const HttpRequest&, Responder&)>;

  // Takes the address, so that a bad one fails before a model is loaded. Connections are refused until `listen`.
  HttpServer(const std::string& host, int port);

  void listen();
  // Serves until `stop` rings. Then it refuses new connections, and gives the requests that are open `drain` to end.
  void serve(const Handler& handler, const Bell& stop, std::chrono::milliseconds drain);

  [[nodiscard]] bool on_loopback() const { return on_loopback_; }

  // With the real port, and a loopback address in place of a wildcard.
  [[nodiscard]] const std::string& url() const { return url_; }

 private:
  Descriptor socket_;
  std::string url_;
  bool on_loopback_ = false;
};

}  // namespace lockstep
