#include "server/http_connection.h"

#include <fmt/core.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/string_body.hpp>
#include <cerrno>
#include <optional>

#include "base/log.h"

namespace lockstep {
namespace {

namespace http = boost::beast::http;
using std::chrono::milliseconds;

constexpr size_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kMaxBodyBytes = 128 << 20;
constexpr size_t kReadBytes = 256 << 10;
// With the kernel's buffer kept small, a reader that stops is noticed and its lane pauses.
constexpr int kStreamBufferBytes = 128 << 10;
// Longer than clients keep idle connections, so that theirs is the side that closes.
constexpr milliseconds kSilenceLimit = std::chrono::minutes(10);

class HttpConnection final : public Responder {
 public:
  HttpConnection(int socket, const Bell& stop) : socket_(socket), stop_(stop) {}

  // Answers one request. Returns whether another may follow.
  bool exchange(const HttpServer::Handler& handler) {
    streaming_ = false;
    const std::optional<HttpRequest> request = read_request();
    if (!request) return false;
    handler(*request, *this);
    if (streaming_ && chunked_) send_all("0\r\n\r\n");
    return keep_alive_;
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

  // Returns whether the socket has one of `events`, or has failed.
  bool await(short events, milliseconds most, int bell = -1) const {
    std::array<pollfd, 3> watched{
        {{.fd = socket_, .events = events}, {.fd = stop_.fd(), .events = POLLIN}, {.fd = bell, .events = POLLIN}}};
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
      } else if ((errno != EAGAIN && errno != EINTR) || !await(POLLOUT, kSilenceLimit)) {
        throw ClientGone();
      }
    }
  }

  void receive(milliseconds most) {
    while (await(POLLIN, most)) {
      const auto room = received_.prepare(kReadBytes);
      const ssize_t count = recv(socket_, room.data(), room.size(), 0);
      if (count > 0) return received_.commit(static_cast<size_t>(count));
      if (count == 0 || (errno != EAGAIN && errno != EINTR)) break;
    }
    throw ClientGone();
  }

  [[nodiscard]] std::string head(int status, std::string_view content_type, std::string_view more_fields) const {
    const std::string_view reason = http::obsolete_reason(http::int_to_status(static_cast<unsigned>(status)));
    return fmt::format("HTTP/1.1 {} {}\r\nContent-Type: {}\r\n{}Connection: {}\r\n\r\n", status, reason, content_type,
                       more_fields, keep_alive_ ? "keep-alive" : "close");
  }

  std::optional<HttpRequest> read_request() {
    Parser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(kMaxBodyBytes);
    if (received_.size() == 0) receive(kSilenceLimit);
    const auto arrival = std::chrono::steady_clock::now();
    bool needs_bytes = false;
    while (!parser.is_done()) {
      if (needs_bytes) receive(kSilenceLimit);
      const bool had_header = parser.is_header_done();
      boost::beast::error_code error;
      received_.consume(parser.put(received_.data(), error));
      if (error && error != http::error::need_more) {
        refuse(error);
        return std::nullopt;
      }
      needs_bytes = error || received_.size() == 0;
      if (!had_header && parser.is_header_done() &&
          boost::beast::iequals(parser.get()[http::field::expect], "100-continue")) {
        send_all("HTTP/1.1 100 Continue\r\n\r\n");
      }
    }
    HttpRequest request = take_request(parser.get());
    request.arrival = arrival;
    return request;
  }

  HttpRequest take_request(Parser::value_type& message) {
    keep_alive_ = message.keep_alive();
    chunked_ = message.version() >= 11;
    head_only_ = message.method() == http::verb::head;
    const std::string_view target = message.target();
    const std::string_view authorization = message[http::field::authorization];
    constexpr std::string_view kBearer = "Bearer ";
    const bool has_bearer = boost::beast::iequals(authorization.substr(0, kBearer.size()), kBearer);
    return {.method = head_only_ ? "GET" : std::string(message.method_string()),
            .path = std::string(target.substr(0, target.find('?'))),
            .body = std::move(message.body()),
            .bearer = std::string(has_bearer ? authorization.substr(kBearer.size()) : ""),
            .api_key = std::string(message["x-api-key"]),
            .anthropic = message.count("anthropic-version") > 0};
  }

  void refuse(const boost::beast::error_code& error) {
    int status = 400;
    std::string reason = "the request is not valid HTTP: " + error.message();
    if (error == http::error::body_limit) {
      status = 413;
      reason = fmt::format("the request's body is larger than {} MiB", kMaxBodyBytes >> 20);
    } else if (error == http::error::header_limit) {
      status = 431;
      reason = fmt::format("the request's headers are larger than {} KiB", kMaxHeaderBytes >> 10);
    }
    keep_alive_ = false;
    head_only_ = false;
    // One shape that both OpenAI's and Anthropic's clients read.
    respond(status, kJsonType,
            fmt::format(R"({{"type":"error","error":{{"type":"invalid_request_error","message":"{}"}}}})", reason));
    // Closing over unread bytes would reset the connection, and the client would never see why.
    shutdown(socket_, SHUT_WR);
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(5);
    while (std::chrono::steady_clock::now() < deadline) {
      received_.clear();
      receive(std::chrono::seconds(1));
    }
  }

  int socket_;
  const Bell& stop_;
  boost::beast::flat_buffer received_;
  bool keep_alive_ = false;
  bool chunked_ = false;
  bool head_only_ = false;
  bool streaming_ = false;
};

}  // namespace

void serve_connection(int socket, const HttpServer::Handler& handler, const Bell& stop) {
  try {
    HttpConnection connection(socket, stop);
    while (connection.exchange(handler)) {
    }
  } catch (const ClientGone&) {
    return;
  } catch (const std::exception& error) {
    log_info("closed a connection after an error: {}", error.what());
  }
}

}  // namespace lockstep
