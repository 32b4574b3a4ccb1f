// Where `chat` and `generate` send requests: the API's routes, in this process or over HTTP.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "cli/flags.h"
#include "server/http/bell.h"

namespace lockstep {

class ChatEndpoint {
 public:
  // Takes the next piece of an answer's body.
  using Sink = std::function<void(int status, std::string_view bytes)>;

  ChatEndpoint() = default;
  ChatEndpoint(const ChatEndpoint&) = delete;
  ChatEndpoint& operator=(const ChatEndpoint&) = delete;
  virtual ~ChatEndpoint() = default;

  // A POST, or a GET if `body` is empty. Returns the status. When `interrupt` rings, the request is cancelled and
  // ClientGone is thrown.
  virtual int exchange(const std::string& path, const std::string& body, const Bell& interrupt, const Sink& sink) = 0;
};

std::unique_ptr<ChatEndpoint> load_endpoint(const ServeFlags& flags);
// `url` is the server's root, or its /v1.
std::string server_root(std::string_view url);
std::unique_ptr<ChatEndpoint> remote_endpoint(std::string_view url, const std::string& api_key);

}  // namespace lockstep
