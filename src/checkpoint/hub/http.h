#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace lockstep {

struct HttpReply {
  int status = 0;                              // 0 if none came
  std::string failure;                         // why the exchange broke off; empty if it ran to its end
  std::map<std::string, std::string> headers;  // of the last response, by lower-case name

  [[nodiscard]] std::string header(const std::string& name) const;  // empty if absent
  [[nodiscard]] std::string problem() const;                        // for people
};

// Keeps its connection between requests. The token goes only to the host and port of the URL that is asked for.
class HttpClient {
 public:
  // Takes a piece of the body and the place in the file where it belongs. False stops the transfer.
  using Sink = std::function<bool(uint64_t offset, std::string_view bytes)>;

  explicit HttpClient(std::string token);

  // Follows no redirect.
  HttpReply head(const std::string& url);
  // Follows redirects. Asks for the body from `offset` on, but a server may send all of it.
  HttpReply get(const std::string& url, uint64_t offset, const Sink& sink);

 private:
  HttpReply exchange(const std::string& url, uint64_t offset, const Sink* sink);

  std::string token_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

// A file for CURLOPT_CAINFO, or nothing. The library knows only where the system that built it keeps certificates.
std::string certificate_bundle();

// Percent-encodes all but unreserved characters and those in `kept`.
std::string escape_url(std::string_view text, std::string_view kept = "");

}  // namespace lockstep
