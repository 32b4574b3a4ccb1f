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
#include "server/api/api_error.h"
#include "server/json/json_writer.h"

namespace lockstep {
namespace {

namespace http = boost::beast::http;
using std::chrono::milliseconds;
using std::chrono::steady_clock;

constexpr size_t kMaxHeaderBytes = 64 << 10;
constexpr size_t kReadBytes = 256 << 10;
// With the kernel's buffer kept small, a reader that stops is noticed and its lane pauses.
constexpr int kStreamBufferBytes = 128 << 10;
constexpr std::chrono::microseconds kSendingTimePerByte(61);  // 16 KiB a second
constexpr milliseconds kLastWordsTime(1000);                  // for a slow reader to take the error that ends a drain

milliseconds time_until(steady_clock::time_point instant) {
  return std::max(std::chrono::ceil<milliseconds>(instant - steady_clock::now()), milliseconds(0));
}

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
        idle_limit_(as_milliseconds(rules.limits.idle_seconds)),
        body_memory_(rules.memory) {}

  // Answers one request. Returns whether another may follow.
  bool exchange() {
    streaming_ = false;
    more_headers_.clear();
    std::optional<HttpRequest> request = read_request();
    if (!request) return false;
    rules_.handler.answer(*request, *this);
    request.reset();
    body_memory_.release();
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
    if (head_only_) body = {};
    message += body.substr(0, kReadBytes);
    send_all(message);
    send_all(body.substr(std::min(body.size(), kReadBytes)));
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
    const Woken woken = await(POLLRDHUP, most, bell.fd());
    if (woken == Woken::kSocket) throw ClientGone();
    if (woken == Woken::kAbandon)
      throw ApiError(503, "the server is stopping, and could wait no longer for this reply");
  }

 private:
  using Parser = http::request_parser<http::string_body>;
  enum class Woken { kSocket, kAbandon, kBell, kTime };
  struct Refusal {
    int status;
    std::string reason;
  };

  [[nodiscard]] bool draining() const { return rules_.drain.wait(milliseconds(0)); }

  // kSocket if it has one of `events`, or has failed.
  [[nodiscard]] Woken await(short events, milliseconds most, int bell = -1) const {
    std::array<pollfd, 3> watched{{{.fd = socket_, .events = events},
                                   {.fd = rules_.abandon.fd(), .events = POLLIN},
                                   {.fd = bell, .events = POLLIN}}};
    while (poll(watched.data(), watched.size(), static_cast<int>(most.count())) < 0) {
      if (errno != EINTR) throw ClientGone();
    }
    if (watched[1].revents != 0) return Woken::kAbandon;
    if (watched[0].revents != 0) return Woken::kSocket;
    return watched[2].revents != 0 ? Woken::kBell : Woken::kTime;
  }

  bool await_room() {
    const Woken woken = await(POLLOUT, idle_limit_);
    if (woken != Woken::kAbandon) return woken == Woken::kSocket;
    if (!last_words_end_) last_words_end_ = steady_clock::now() + kLastWordsTime;
    const milliseconds left = time_until(*last_words_end_);
    pollfd watched{.fd = socket_, .events = POLLOUT};
    return left.count() > 0 && poll(&watched, 1, static_cast<int>(left.count())) > 0;
  }

  void send_all(std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t sent = send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL);
      if (sent >= 0) {
        bytes.remove_prefix(static_cast<size_t>(sent));
      } else if ((errno != EAGAIN && errno != EINTR) || !await_room()) {
        throw ClientGone();
      }
    }
  }

  // Returns how many bytes came: none if the time is up, or if `bell` rings first.
  size_t receive(milliseconds most, int bell = -1) {
    while (true) {
      const Woken woken = await(POLLIN, most, bell);
      if (woken == Woken::kAbandon) throw ClientGone();
      if (woken != Woken::kSocket) return 0;
      const auto room = received_.prepare(kReadBytes);
      const ssize_t count = recv(socket_, room.data(), room.size(), 0);
      if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) throw ClientGone();
      if (count < 0) continue;
      received_.commit(static_cast<size_t>(count));
      return static_cast<size_t>(count);
    }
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
    HttpRequest request;
    const std::optional<Refusal> refusal = parse_request(request);
    if (!refusal) return request;
    body_memory_.release();
    refuse(request, *refusal);
    return std::nullopt;
  }

  std::optional<Refusal> parse_request(HttpRequest& request) {
    Parser parser;
    parser.header_limit(kMaxHeaderBytes);
    parser.body_limit(static_cast<uint64_t>(rules_.limits.body_mib) << 20);
    steady_clock::time_point deadline = request.arrival + receive_limit_;
    for (bool needs_bytes = false; !parser.is_done() && !body_unread_;) {
      if (needs_bytes && !receive_in_time(request, deadline)) return Refusal{408, "the request was sent too slowly"};
      const bool had_header = parser.is_header_done();
      boost::beast::error_code error;
      received_.consume(parser.put(received_.data(), error));
      if (!had_header) read_head(parser.get(), request);
      if (error && error != http::error::need_more) return refusal_of(error);
      // By what has come, since a length costs nothing to announce.
      if (!body_memory_.try_resize(kBodyCopies * parser.get().body().size())) return Refusal{429, kMemoryIsFull};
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
    return std::nullopt;
  }

  // Bytes earn their sender more time, but not while others are refused for want of the memory that it holds.
  bool receive_in_time(const HttpRequest& request, steady_clock::time_point& deadline) {
    constexpr milliseconds kLookInterval(500);
    while (steady_clock::now() < request.arrival + receive_limit_ || !rules_.memory.is_contended()) {
      const size_t count = receive(std::min(time_until(deadline), kLookInterval));
      deadline += count * kSendingTimePerByte;
      if (count > 0 || steady_clock::now() >= deadline) return count > 0;
    }
    return false;
  }

  static void read_head(const Parser::value_type& message, HttpRequest& request) {
    const std::string_view target = message.target();
    const std::string_view authorization = message[http::field::authorization];
    constexpr std::string_view kBearer = "Bearer ";
    const bool has_bearer = boost::beast::iequals(authorization.substr(0, kBearer.size()), kBearer);
    request.method = message.method() == http::verb::head ? "GET" : std::string(message.method_string());
    request.path = target.substr(0, target.find('?'));
    request.query = target.substr(std::min(request.path.size() + 1, target.size()));
    request.bearer = has_bearer ? authorization.substr(kBearer.size()) : "";
    request.api_key = std::string(message["x-api-key"]);
    request.host = std::string(message[http::field::host]);
    request.origin = std::string(message[http::field::origin]);
    request.anthropic = message.count("anthropic-version") > 0;
  }

  [[nodiscard]] Refusal refusal_of(const boost::beast::error_code& error) const {
    if (error == http::error::body_limit) {
      return {413, fmt::format("the request's body is larger than {} MiB", rules_.limits.body_mib)};
    }
    if (error == http::error::header_limit) {
      return {431, fmt::format("the request's headers are larger than {} KiB", kMaxHeaderBytes >> 10)};
    }
    return {400, "the request is not valid HTTP: " + error.message()};
  }

  void refuse(const HttpRequest& request, const Refusal& refusal) {
    keep_alive_ = false;
    head_only_ = false;
    const bool busy = refusal.status == 429;
    if (busy) add_header("Retry-After", "1");
    rules_.handler.on_refusal(request, refusal.status, refusal.reason);
    respond(refusal.status, kJsonType,
            plain_error(busy ? "rate_limit_error" : "invalid_request_error", refusal.reason));
    linger();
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
  MemoryBudget::Share body_memory_;
  std::optional<steady_clock::time_point> last_words_end_;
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
