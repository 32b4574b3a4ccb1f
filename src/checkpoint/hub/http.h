#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

struct HttpReply {
  int status = 0;                              // 0 if none came
  std::string failure;                         // why the exchange broke off; empty if it ran to its end
  std::map<std::string, std::string> headers;  // of the last response, by lower-case name
  std::string redirect;                        // the whole URL that it points to, if any

  [[nodiscard]] std::string header(const std::string& name) const;  // empty if absent
  [[nodiscard]] std::string problem() const;                        // for people
  // The size of the whole file, if the reply holds it or a range of it, and says.
  [[nodiscard]] std::optional<uint64_t> file_bytes() const;
};

struct ByteRange {
  uint64_t start = 0;
  std::optional<uint64_t> end;  // just past the last byte; by default the file's end
};

// Keeps its connection between requests. The token goes only to the host and port of the URL that is asked for.
class HttpClient {
 public:
  // Takes a piece of the body and the place in the file where it belongs. False stops the transfer.
  using Sink = std::function<bool(uint64_t offset, std::string_view bytes)>;

  explicit HttpClient(std::string token);

  // Follows no redirect.
  HttpReply head(const std::string& url);
  // Follows redirects. A server may send the whole body in place of the range.
  HttpReply get(const std::string& url, ByteRange range, const Sink& sink);
  // Follows no redirect, and gives up after `patience`.
  HttpReply get_here(const std::string& url, std::chrono::seconds patience, const Sink& sink);

 private:
  HttpReply exchange(const std::string& url, ByteRange range, const Sink* sink, std::chrono::seconds patience = {});

  std::string token_;
  std::unique_ptr<void, void (*)(void*)> handle_;
};

// A file for CURLOPT_CAINFO, or nothing. The library knows only where the system that built it keeps certificates.
std::string certificate_bundle();

// SCHEME://HOST:PORT, in lower case. Empty if `url` is none.
std::string url_origin(const std::string& url);

// Nothing unless `text` is all digits.
std::optional<uint64_t> parse_count(std::string_view text);

// Percent-encodes all but unreserved characters and those in `kept`.
std::string escape_url(std::string_view text, std::string_view kept = "");

}  // namespace lockstep
