// What `chat` and `generate` share: their flags, and the requests that they make.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cli/chat/chat_endpoint.h"
#include "server/json/json_writer.h"

namespace lockstep {

struct ChatFlags {
  ServeFlags local;         // its model may be a URL
  std::string engine_flag;  // one that was given, which a URL has no use for
  std::string api_key;
  std::string system;
  std::vector<Json> files;  // parts of the first message
  std::optional<uint64_t> seed;
  std::optional<int> max_tokens;
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<int> top_k;
  std::optional<double> min_p;
  std::optional<bool> thinking;

  void declare(Options& options);
};

struct ChatTurn {
  std::string role;
  std::string content;
  std::string reasoning;
  std::vector<Json> files;  // parts that come before the text
};

struct ChatRequest {
  std::string path;
  Json body;
  uint64_t seed = 0;
};

// How a reply that ran to its end was made.
struct ReplyFacts {
  bool cut = false;  // by the limit on tokens, or by the context
  int tokens = 0;
  double tokens_per_second = 0;
  std::string token_sha;
};

// A refusal or a failure is thrown as an Error, and the ringing of `interrupt` as ClientGone.
class ChatClient {
 public:
  using TextSink = std::function<void(std::string_view reasoning, std::string_view content)>;

  // Loads the model, unless it is a URL. The flags and the bell must outlive the client.
  ChatClient(const ChatFlags& flags, const Bell& interrupt);

  [[nodiscard]] ChatRequest chat_request(const std::vector<ChatTurn>& turns) const;
  [[nodiscard]] ChatRequest completion_request(std::string_view prompt) const;

  std::string model_name();
  // The API's JSON.
  std::string whole(const ChatRequest& request);
  ReplyFacts stream(const ChatRequest& request, const TextSink& sink);

 private:
  [[nodiscard]] ChatRequest with_settings(std::string path, Json body) const;
  void exchange(const std::string& path, const std::string& body, const std::function<void(std::string_view)>& take);

  const ChatFlags& flags_;
  const Bell& interrupt_;
  std::unique_ptr<ChatEndpoint> endpoint_;
};

}  // namespace lockstep
