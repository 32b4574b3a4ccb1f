// A request and its way back, whether that is a socket or a line of a batch file.
#pragma once

#include <chrono>
#include <cstdint>
#include <exception>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

class Bell;

struct HttpRequest {
  std::string method;
  std::string path;  // without the query
  std::string body;
  std::string query;
  std::string bearer;   // from Authorization
  std::string api_key;  // from x-api-key
  std::string host;
  std::string origin;
  bool anthropic = false;  // it has an anthropic-version header
  std::optional<uint64_t> default_seed;
  std::chrono::steady_clock::time_point arrival = std::chrono::steady_clock::now();
};

// The client has hung up, or can no longer be reached.
class ClientGone : public std::exception {
 public:
  [[nodiscard]] const char* what() const noexcept override { return "the client has gone"; }
};

inline constexpr std::string_view kJsonType = "application/json";

// A handler calls either `respond` once, or `open_stream` and then `write`. Any call may throw ClientGone.
class Responder {
 public:
  Responder() = default;
  Responder(const Responder&) = delete;
  Responder& operator=(const Responder&) = delete;
  virtual ~Responder() = default;

  // For the response that follows. The value holds no line break.
  virtual void add_header(std::string_view /*name*/, std::string_view /*value*/) {}
  virtual void respond(int status, std::string_view content_type, std::string_view body) = 0;
  [[nodiscard]] virtual bool can_stream() const { return true; }
  // Starts a stream of server-sent events.
  virtual void open_stream() = 0;
  // Blocks while the client is not reading.
  virtual void write(std::string_view text) = 0;
  // Returns once the bell rings or the time is up. Throws an ApiError once a server that is stopping may wait no
  // longer.
  virtual void wait(const Bell& bell, std::chrono::milliseconds most) = 0;
};

}  // namespace lockstep
