#include "checkpoint/hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <charconv>
#include <filesystem>

#include "base/error.h"
#include "checkpoint/files.h"

namespace lockstep {
namespace {

constexpr long kConnectSeconds = 15;
constexpr long kStallSeconds = 60;

struct Transfer {
  CURL* handle = nullptr;
  const HttpClient::Sink* sink = nullptr;
  HttpReply reply;
  uint64_t received_bytes = 0;
};

std::string in_lower_case(std::string text) {
  for (char& letter : text) letter = static_cast<char>(std::tolower(static_cast<unsigned char>(letter)));
  return text;
}

size_t take_header_line(char* data, size_t size, size_t count, void* context) {
  auto& headers = static_cast<Transfer*>(context)->reply.headers;
  const std::string_view line(data, size * count);
  if (line.starts_with("HTTP/")) headers.clear();
  if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
    headers[in_lower_case(std::string(line.substr(0, colon)))] = trim_space(line.substr(colon + 1));
  }
  return line.size();
}

int response_status(CURL* handle) {
  long status = 0;
  curl_easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &status);
  return static_cast<int>(status);
}

size_t take_body_bytes(char* data, size_t size, size_t count, void* context) {
  auto& transfer = *static_cast<Transfer*>(context);
  const std::string_view bytes(data, size * count);
  const int status = response_status(transfer.handle);
  if (status != 200 && status != 206) return bytes.size();
  uint64_t start = 0;
  if (status == 206) {
    const std::string range = transfer.reply.header("content-range");  // bytes START-END/SIZE
    std::from_chars(range.data() + range.find(' ') + 1, range.data() + range.size(), start);
  }
  if (!(*transfer.sink)(start + transfer.received_bytes, bytes)) return 0;
  transfer.received_bytes += bytes.size();
  return bytes.size();
}

}  // namespace

std::string certificate_bundle() {
  for (const char* variable : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (std::string path = environment(variable); !path.empty()) return path;
  }
  for (const char* path :
       {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt", "/etc/ssl/ca-bundle.pem"}) {
    if (std::filesystem::exists(path)) return path;
  }
  return "";
}

std::string HttpReply::header(const std::string& name) const {
  const auto entry = headers.find(name);
  return entry == headers.end() ? "" : entry->second;
}

std::string HttpReply::problem() const { return failure.empty() ? fmt::format("HTTP status {}", status) : failure; }

std::optional<uint64_t> HttpReply::file_bytes() const {
  if (status == 200) return parse_count(header("content-length"));
  const std::string range = header("content-range");
  return parse_count(std::string_view(range).substr(range.find('/') + 1));
}

HttpClient::HttpClient(std::string token) : token_(std::move(token)), handle_(curl_easy_init(), curl_easy_cleanup) {
  if (!handle_) fail("cannot start libcurl");
}

HttpReply HttpClient::head(const std::string& url) { return exchange(url, {}, nullptr); }
HttpReply HttpClient::get(const std::string& url, ByteRange range, const Sink& sink) {
  return exchange(url, range, &sink);
}

HttpReply HttpClient::get_here(const std::string& url, std::chrono::seconds patience, const Sink& sink) {
  return exchange(url, {}, &sink, patience);
}

HttpReply HttpClient::exchange(const std::string& url, ByteRange range, const Sink* sink,
                               std::chrono::seconds patience) {
  CURL* handle = handle_.get();
  Transfer transfer{handle, sink};
  std::array<char, CURL_ERROR_SIZE> message{};
  const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(handle, option, value); };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_USERAGENT, "lockstep");
  set(CURLOPT_ERRORBUFFER, message.data());
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, kConnectSeconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, kStallSeconds);
  set(CURLOPT_NOBODY, sink == nullptr ? 1L : 0L);
  set(CURLOPT_TIMEOUT, static_cast<long>(patience.count()));
  set(CURLOPT_FOLLOWLOCATION, sink == nullptr || patience.count() > 0 ? 0L : 1L);
  set(CURLOPT_MAXREDIRS, 10L);
  set(CURLOPT_HEADERFUNCTION, take_header_line);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, take_body_bytes);
  set(CURLOPT_WRITEDATA, &transfer);
  if (const std::string bundle = certificate_bundle(); !bundle.empty()) set(CURLOPT_CAINFO, bundle.c_str());
  if (range.start > 0 || range.end) {
    set(CURLOPT_RANGE, fmt::format("{}-{}", range.start, range.end ? std::to_string(*range.end - 1) : "").c_str());
  }
  if (!token_.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, token_.c_str());
  }
  const CURLcode code = curl_easy_perform(handle);
  if (code != CURLE_OK) transfer.reply.failure = message[0] != 0 ? message.data() : curl_easy_strerror(code);
  transfer.reply.status = response_status(handle);
  char* redirect = nullptr;
  curl_easy_getinfo(handle, CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) transfer.reply.redirect = redirect;
  curl_easy_reset(handle);
  return transfer.reply;
}

std::string url_origin(const std::string& url) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> parsed(curl_url(), curl_url_cleanup);
  if (!parsed || curl_url_set(parsed.get(), CURLUPART_URL, url.c_str(), 0) != CURLUE_OK) return "";
  const auto part = [&](CURLUPart which) {
    char* text = nullptr;
    curl_url_get(parsed.get(), which, &text, CURLU_DEFAULT_PORT);
    const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
    return in_lower_case(text == nullptr ? "" : text);
  };
  return fmt::format("{}://{}:{}", part(CURLUPART_SCHEME), part(CURLUPART_HOST), part(CURLUPART_PORT));
}

std::optional<uint64_t> parse_count(std::string_view text) {
  uint64_t count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  if (error != std::errc() || end != text.data() + text.size()) return std::nullopt;
  return count;
}

std::string escape_url(std::string_view text, std::string_view kept) {
  const std::string unreserved = fmt::format("-._~{}", kept);
  std::string escaped;
  for (const char letter : text) {
    const auto byte = static_cast<unsigned char>(letter);
    const bool is_plain = std::isalnum(byte) != 0 || unreserved.find(letter) != std::string::npos;
    escaped += is_plain ? std::string(1, letter) : fmt::format("%{:02X}", byte);
  }
  return escaped;
}

}  // namespace lockstep
