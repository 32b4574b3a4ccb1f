#include <curl/curl.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "checkpoint/hub/http.h"
#include "cli/chat/chat_endpoint.h"
#include "server/http/exchange.h"

namespace lockstep {
namespace {

constexpr long kChatConnectSeconds = 15;
constexpr int kChatPollMilliseconds = 1000;

size_t append_received(char* data, size_t size, size_t count, void* received) {
  static_cast<std::string*>(received)->append(data, size * count);
  return size * count;
}

// It follows no redirect, so the key goes only where the user said.
class RemoteEndpoint final : public ChatEndpoint {
 public:
  RemoteEndpoint(std::string_view url, const std::string& api_key) : root_(server_root(url)) {
    if (std::ranges::any_of(api_key, [](unsigned char byte) { return byte < ' '; })) {
      fail("the API key holds a line break or another control character");
    }
    add_header("Content-Type: application/json");
    add_header("Expect:");  // a long chat is sent without asking first
    if (!api_key.empty()) add_header("Authorization: Bearer " + api_key);
  }

  int exchange(const std::string& path, const std::string& body, const Bell& interrupt, const Sink& sink) override {
    std::string received;
    std::array<char, CURL_ERROR_SIZE> message{};
    const std::unique_ptr<CURLM, decltype(&curl_multi_cleanup)> loop(curl_multi_init(), curl_multi_cleanup);
    const std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> transfer(curl_easy_init(), curl_easy_cleanup);
    if (!loop || !transfer) fail("cannot start libcurl");
    const auto set = [&](CURLoption option, auto value) { curl_easy_setopt(transfer.get(), option, value); };
    set(CURLOPT_URL, (root_ + path).c_str());
    set(CURLOPT_USERAGENT, "lockstep");
    set(CURLOPT_HTTPHEADER, headers_.get());
    set(CURLOPT_ERRORBUFFER, message.data());
    set(CURLOPT_CONNECTTIMEOUT, kChatConnectSeconds);
    set(CURLOPT_TCP_KEEPALIVE, 1L);
    set(CURLOPT_WRITEFUNCTION, append_received);
    set(CURLOPT_WRITEDATA, &received);
    if (!body.empty()) set(CURLOPT_POSTFIELDS, body.c_str());
    if (const std::string bundle = certificate_bundle(); !bundle.empty()) set(CURLOPT_CAINFO, bundle.c_str());
    curl_multi_add_handle(loop.get(), transfer.get());

    long status = 0;
    for (int running = 1; running > 0;) {
      curl_waitfd bell{.fd = interrupt.fd(), .events = CURL_WAIT_POLLIN};
      CURLMcode code = curl_multi_poll(loop.get(), &bell, 1, kChatPollMilliseconds, nullptr);
      if (bell.revents != 0) throw ClientGone();
      if (code == CURLM_OK) code = curl_multi_perform(loop.get(), &running);
      if (code != CURLM_OK) fail("libcurl failed: {}", curl_multi_strerror(code));
      curl_easy_getinfo(transfer.get(), CURLINFO_RESPONSE_CODE, &status);
      if (!received.empty()) sink(static_cast<int>(status), std::exchange(received, {}));
    }
    int queued = 0;
    const CURLMsg* end = curl_multi_info_read(loop.get(), &queued);
    if (end != nullptr && end->data.result != CURLE_OK) {
      fail("{} {}: {}", status == 0 ? "cannot reach" : "lost the connection to", root_,
           message[0] != 0 ? message.data() : curl_easy_strerror(end->data.result));
    }
    return static_cast<int>(status);
  }

 private:
  void add_header(const std::string& line) { headers_.reset(curl_slist_append(headers_.release(), line.c_str())); }

  std::string root_;
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr, curl_slist_free_all};
};

}  // namespace

std::string server_root(std::string_view url) {
  while (url.ends_with('/')) url.remove_suffix(1);
  if (url.ends_with("/v1")) url.remove_suffix(3);
  return std::string(url);
}

std::unique_ptr<ChatEndpoint> remote_endpoint(std::string_view url, const std::string& api_key) {
  return std::make_unique<RemoteEndpoint>(url, api_key);
}

}  // namespace lockstep
