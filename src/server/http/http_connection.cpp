#include "server/http/http_connection.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cerrno>
#include <optional>
#include <utility>

#include "base/log.h"
#include "server/json/json_writer.h"

namespace lockstep {
namespace {

namespace http = boost::beast::http;
using std::chrono::milliseconds;

constexpr size_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kReadBytes = 256 << 10;
// With the kernel's buffer kept small, a reader that stops is noticed and its lane pauses.
constexpr int kStreamBufferBytes = 128 << 10;
constexpr std::chrono::microseconds kSendingTimePerByte(61);  // 16 KiB a second

// One shape that both OpenAI's and Anthropic's clients read.
std::string plain_error(std::string_view type, std::string_view reason) {
  return typed_json("error", {{"error", typed_json(type, {{"message", reason}})}}).text();
}

class HttpConnection final : public Responder {
 public:
  HttpConnection(int socket, const ConnectionRules& rules)
      : socket_(socket),
        rules_(rules),
        receive_limit_(as_milliseconds(rules.limits.receive_seconds)),
        idle_limit_(as_milliseconds(rules.limits.idle_seconds)) {}

  // Answers one request. Returns whether another may follow.
  bool exchange() {
    streaming_ = false;
    more_headers_.clear();
    const std::optional<HttpRequest> request = read_request();
    if (!request) return false;
    rules_.handler.answer(*request, *this);
    if (streaming_ && chunked_) send_all("0\r\n\r\n");
    if (body_unread_) linger();
    return keep_alive_ && !draining();
  }

  void add_header(std::string_view name, std::string_view value) override {
    more_headers_ += fmt::format("{}: {}\r\n", name, value);
  }

  void respond(int status, std::string_view content_type, std::string_view body) override {
    if (streaming_) throw ClientGone();  // too late for a status: a broken stream is the only sign left
    std::string message = head(status, content_type, fmt::format("Content-Length: {}\r\n", body.size()));
    if (!head_only_) message += body;
    send_all(message);
  }

  void open_stream() override {
    streaming_ = true;
    keep_alive_ = keep_alive_ && chunked_;
    setsockopt(socket_, SOL_SOCKET, SO_SNDBUF, &kStreamBufferBytes, sizeof kStreamBufferBytes);
    send_all(head(200, "text/event-stream; charset=utf-8",
                  fmt::format("Cache-Control: no-cache\r\nX-Accel-Buffering: no\r\n{}",
                              chunked_ ? "Transfer-Encoding: chunked\r\n" : "")));
  }

  void write(std::string_view text) override {
    if (text.empty()) return;
    send_all(chunked_ ? fmt::format("{:x}\r\n{}\r\n", text.size(), text) : text);
  }

  void wait(const Bell& bell, milliseconds most) override {
    if (await(POLLRDHUP, most, bell.fd())) throw ClientGone();
  }

 private:
  using Parser = http::request_parser<http::string_body>;

  [[nodiscard]] bool draining() const { return rules_.drain.wait(milliseconds(0)); }

  // Returns whether the socket has one of `events`, or has failed.
  bool await(short events, milliseconds most, int bell = -1) const {
    std::array<pollfd, 3> watched{{{.fd = socket_, .events = events},
                                   {.fd = rules_.abandon.fd(), .events = POLLIN},
                                   {.fd = bell, .events = POLLIN}}};
    while (poll(watched.data(), watched.size(), static_cast<int>(most.count())) < 0) {
      if (errno != EINTR) throw ClientGone();
    }
    if (watched[1].revents != 0) throw ClientGone();
    return watched[0].revents != 0;
  }

  void send_all(std::string_view bytes) const {
    while (!bytes.empty()) {
      const ssize_t sent = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (sent >= 0) {
        bytes.remove_prefix(static_cast<size_t>(sent));
      } else if ((errno != EAGAIN && errno != EINTR) || !await(POLLOUT, idle_limit_)) {
        throw ClientGone();
      }
    }
  }

  // Returns how many bytes came: none if the time is up, or if `bell` rings first.
  size_t receive(milliseconds most, int bell = -1) {
    while (await(POLLIN, std::max(most, milliseconds(0)), bell)) {
      const auto room = received_.prepare(kReadBytes);
      const ssize_t count = recv(socket_, room.data(), room.size(), 0);
      if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) throw ClientGone();
      if (count < 0) continue;
      received_.commit(static_cast<size_t>(count));
      return static_cast<size_t>(count);
    }
    return 0;
  }

  [[nodiscard]] std::string head(int status, std::string_view content_type, std::string_view more_fields) {
    rules_.handler.on_response(status);
    keep_alive_ = keep_alive_ && !draining();
    const std::string_view reason = http::obsolete_reason(http::int_to_status(static_cast<unsigned>(status)));
    return fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}{}Connection: {}\r\n\r\n", status, reason, content_type,
                       more_fields, more_headers_, keep_alive_ ? "keep-alive" : "close");
  }

  std::optional<HttpRequest> read_request() {
    // A connection that has never asked for anything has no claim to the longer wait.
    const milliseconds patience = std::exchange(used_, true) ? idle_limit_ : receive_limit_;
    if (received_.size() == 0 && receive(patience, rules_.drain.fd()) == 0) return std::nullopt;
    Parser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(static_cast<uint64_t>(rules_.limits.body_mib) << 20);
    HttpRequest request;
    auto deadline = request.arrival + receive_limit_;
    for (bool needs_bytes = false; !parser.is_done() && !body_unread_;) {
      if (needs_bytes) {
        const size_t count = receive(std::chrono::ceil<milliseconds>(deadline - std::chrono::steady_clock::now()));
        if (count == 0) return refuse(request, 408, "the request was sent too slowly");
        deadline += count * kSendingTimePerByte;
      }
      const bool had_header = parser.is_header_done();
      boost::beast::error_code error;
      received_.consume(parser.put(received_.data(), error));
      if (!had_header) read_head(parser.get(), request);
      if (error && error != http::error::need_more) return refuse(request, error);
      needs_bytes = error || received_.size() == 0;
      if (had_header || !parser.is_header_done() || parser.is_done()) continue;
      body_unread_ = !rules_.handler.wants_body(request);
      if (!body_unread_ && boost::beast::iequals(parser.get()[http::field::expect], "100-continue")) {
        send_all("HTTP/1.1 100 Continue\r\n\r\n");
      }
    }
    keep_alive_ = parser.get().keep_alive() && !body_unread_;
    chunked_ = parser.get().version() >= 11;
    head_only_ = parser.get().method() == http::verb::head;
    request.body = std::move(parser.get().body());
    return request;
  }

  static void read_head(const Parser::value_type& message, HttpRequest& request) {
    const std::string_view target = message.target();
    const std::string_view authorization = message[http::field::authorization];
    constexpr std::string_view kBearer = "Bearer ";
    const bool has_bearer = boost::beast::iequals(authorization.substr(0, kBearer.size()), kBearer);
    request.method = message.method() == http::verb::head ? "GET" : std::string(message.method_string());
    request.path = target.substr(0, target.find('?'));
    request.bearer = has_bearer ? authorization.substr(kBearer.size()) : "";
    request.api_key = std::string(message["x-api-key"]);
    request.host = std::string(message[http::field::host]);
    request.origin = std::string(message[http::field::origin]);
    request.anthropic = message.count("anthropic-version") > 0;
  }

  std::nullopt_t refuse(const HttpRequest& request, const boost::beast::error_code& error) {
    if (error == http::error::body_limit) {
      return refuse(request, 413, fmt::format("the request's body is larger than {} MiB", rules_.limits.body_mib));
    }
    if (error == http::error::header_limit) {
      return refuse(request, 431, fmt::format("the request's headers are larger than {} KiB", kMaxHeaderBytes >> 10));
    }
    return refuse(request, 400, "the request is not valid HTTP: " + error.message());
  }

  std::nullopt_t refuse(const HttpRequest& request, int status, std::string_view reason) {
    keep_alive_ = false;
    head_only_ = false;
    rules_.handler.on_refusal(request, status, reason);
    respond(status, kJsonType, plain_error("invalid_request_error", reason));
    linger();
    return std::nullopt;
  }

  // Closing over unread bytes would reset the connection, and the client would never see why.
  void linger() {
    shutdown(socket_, SHUT_WR);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    while (std::chrono::steady_clock::now() < deadline && receive(std::chrono::seconds(1)) > 0) received_.clear();
  }

  int socket_;
  const ConnectionRules& rules_;
  milliseconds receive_limit_;
  milliseconds idle_limit_;
  std::string more_headers_;
  boost::beast::flat_buffer received_;
  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;
  bool streaming_ = false;
  bool used_ = false;
  bool body_unread_ = false;
};

}  // namespace

void serve_connection(int socket, const ConnectionRules& rules) {
  try {
    HttpConnection connection(socket, rules);
    while (connection.exchange()) {
    }
  } catch (const ClientGone&) {
    return;
  } catch (const std::exception& error) {
    log_info("closed a connection after an error: {}", error.what());
  }
}

void turn_away(int socket, const ConnectionRules& rules) {
  const std::string reason = fmt::format("{} connections are open: try again shortly", rules.limits.connections);
  rules.handler.on_refusal({}, 429, reason);
  rules.handler.on_response(429);
  const std::string body = plain_error("rate_limit_error", reason);
  const std::string message = fmt::format(
      "HTTP/1.1 429 Too Many Requests\r\nContent-Type: {}\r\nContent-Length: {}\r\nRetry-After: 1\r\n"
      "Connection: close\r\n\r\n{}",
      kJsonType, body.size(), body);
  send(socket, message.data(), message.size(), MSG_NOSIGNAL);
  shutdown(socket, SHUT_WR);
}

milliseconds as_milliseconds(double seconds) {
  return std::chrono::ceil<milliseconds>(std::chrono::duration<double>(seconds));
}

}  // namespace lockstep
