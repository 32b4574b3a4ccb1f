#include "cli/chat/chat_client.h"

#include <algorithm>
#include <charconv>
#include <limits>

#include "base/error.h"
#include "cli/chat/chat_files.h"
#include "server/api/api_error.h"
#include "server/json/field.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// Modulo 2^64, as in a request.
uint64_t parse_chat_seed(const std::string& text) {
  const bool negative = text.starts_with('-');
  const char* end = text.data() + text.size();
  uint64_t seed = 0;
  const auto [stop, error] = std::from_chars(text.data() + (negative ? 1 : 0), end, seed);
  if (error != std::errc() || stop != end) fail("--seed takes a whole number of up to 64 bits, not '{}'", text);
  return negative ? -seed : seed;
}

std::unique_ptr<ChatEndpoint> open_endpoint(const ChatFlags& flags) {
  const std::string& target = flags.local.model;
  if (target.starts_with("http://") || target.starts_with("https://")) {
    if (!flags.engine_flag.empty()) fail("{} is for a model that is loaded here, not for a URL", flags.engine_flag);
    return remote_endpoint(target, std::string(trim(flags.api_key)));
  }
  const size_t colon = target.find_last_not_of("0123456789");
  if (colon != std::string::npos && target[colon] == ':' && target.find('/') == std::string::npos) {
    fail("a server is named by its URL, such as http://{}", target);
  }
  return load_endpoint(flags.local);
}

std::string refusal_text(int status, const std::string& body) {
  if (status == 401) return "the server needs its API key: give it with --api-key, or in LOCKSTEP_API_KEY";
  if (is_json(body)) {
    const JsonDocument document(body);
    const Field root(document);
    if (root.is_object() && root["error"].is_object()) return root["error"]["message"].any_text();
  }
  return fmt::format("the server answered with status {}", status);
}

// Gives `read` the object that `text` spells. A field of the wrong type is the server's fault here.
void read_answer_json(std::string_view text, const std::function<void(const Field&)>& read) {
  try {
    const JsonDocument document(text);
    read(Field(document).require_object());
  } catch (const ApiError&) {
    fail("the server's answer is not that of OpenAI's API: {}", valid_utf8(text.substr(0, 80)));
  }
}

void read_reply_chunk(const Field& chunk, const ChatClient::TextSink& sink, ReplyFacts& facts) {
  if (const Field error = chunk["error"]) fail("the reply failed: {}", error["message"].any_text());
  if (const std::optional<Field> choice = chunk["choices"].first_item()) {
    const Field delta = (*choice)["delta"];
    sink(delta["reasoning_content"].text_or(""), delta["content"].otherwise((*choice)["text"]).text_or(""));
    if (const Field reason = (*choice)["finish_reason"]) facts.cut = reason.text() == "length";
  }
  if (const Field tokens = chunk["usage"]["completion_tokens"]) facts.tokens = tokens.integer(0);
  if (const Field report = chunk["tensorfold"]) {
    facts.tokens_per_second = report["tokens_per_second"].number(0, std::numeric_limits<double>::max());
    facts.token_sha = report["token_sha"].text();
  }
}

}  // namespace

void ChatFlags::declare(Options& options) {
  options.model(local.model, "A folder, a Hugging Face name, or the URL of a running server");
  options.add({"--system", "TEXT", "The system prompt", [this](const std::string& text) {
                 if (valid_utf8(text) != text) fail("--system is not UTF-8");
                 system = text;
               }});
  for (const std::string kind : {"image", "video"}) {
    options.add({.name = "--" + kind,
                 .placeholder = "PATH",
                 .help = fmt::format("Add this {} to the first message; may be repeated", kind),
                 .take = [this, kind](const std::string& path) { files.push_back(file_part(kind, path)); },
                 .repeats = true});
  }
  options.add({"--seed", "N", "The seed (default: a new one for each reply)",
               [this](const std::string& text) { seed = parse_chat_seed(text); }});
  options.integer("--max-tokens", max_tokens, "Most tokens in a reply (default: the room left)", 1);
  options.real("--temperature", temperature, "0 is greedy (default: the model's, as for the next three)", 0, 1e6);
  options.real("--top-p", top_p, "Keep the likeliest tokens that add up to this", 0, 1);
  options.integer("--top-k", top_k, "Keep this many of the likeliest tokens; 0 keeps all", -1);
  options.real("--min-p", min_p, "Drop tokens under this share of the likeliest one's probability", 0, 1);
  options.add({"--thinking", "", "Reason before answering", [this](const std::string&) { thinking = true; }});
  options.add({"--no-thinking", "", "Answer at once", [this](const std::string&) { thinking = false; }});
  api_key = environment_text("LOCKSTEP_API_KEY");
  options.text("--api-key", api_key, "For a URL: the server's key (default: LOCKSTEP_API_KEY)");

  Options engine;
  local.declare_some(engine, {"--backend", "--threads", "--context", "--prompt-chunk", "--drafts", "--prompt-cache-gib",
                              "--gpu-memory-gib", "--chat-template", "--no-vision", "--picture-tokens"});
  for (Options::Entry entry : engine.entries()) {
    entry.take = [this, name = entry.name, take = entry.take](const std::string& text) {
      engine_flag = name;
      take(text);
    };
    options.add(std::move(entry));
  }
}

ChatClient::ChatClient(const ChatFlags& flags, const Bell& interrupt)
    : flags_(flags), interrupt_(interrupt), endpoint_(open_endpoint(flags)) {}

ChatRequest ChatClient::chat_request(const std::vector<ChatTurn>& turns) const {
  Json messages = Json::list();
  if (!flags_.system.empty()) messages.push(Json::object({{"role", "system"}, {"content", flags_.system}}));
  for (const ChatTurn& turn : turns) {
    Json parts = Json::list();
    for (const Json& file : turn.files) parts.push(file);
    parts.push(Json::object({{"type", "text"}, {"text", turn.content}}));
    Json message = Json::object({{"role", turn.role}, {"content", turn.files.empty() ? Json(turn.content) : parts}});
    if (!turn.reasoning.empty()) message.set("reasoning_content", turn.reasoning);
    messages.push(message);
  }
  Json body = Json::object({{"messages", messages}});
  if (flags_.thinking) body.set("enable_thinking", *flags_.thinking);
  return with_settings("/v1/chat/completions", std::move(body));
}

ChatRequest ChatClient::completion_request(std::string_view prompt) const {
  return with_settings("/v1/completions", Json::object({{"prompt", prompt}}));
}

// The seed is picked here, so that it is known even for a reply that is stopped.
ChatRequest ChatClient::with_settings(std::string path, Json body) const {
  const uint64_t seed = flags_.seed.value_or(fresh_bits() >> 32);
  body.set("seed", seed);
  if (flags_.max_tokens) body.set("max_tokens", *flags_.max_tokens);
  if (flags_.temperature) body.set("temperature", *flags_.temperature);
  if (flags_.top_p) body.set("top_p", *flags_.top_p);
  if (flags_.top_k) body.set("top_k", *flags_.top_k);
  if (flags_.min_p) body.set("min_p", *flags_.min_p);
  return {std::move(path), std::move(body), seed};
}

void ChatClient::exchange(const std::string& path, const std::string& body,
                          const std::function<void(std::string_view)>& take) {
  std::string refusal;
  const int status = endpoint_->exchange(path, body, interrupt_, [&](int status_so_far, std::string_view bytes) {
    if (status_so_far == 200) return take(bytes);
    refusal += bytes;
  });
  if (status != 200) throw Error(refusal_text(status, refusal));
}

std::string ChatClient::model_name() {
  std::string text;
  exchange("/v1/models", "", [&](std::string_view bytes) { text += bytes; });
  std::string name;
  read_answer_json(text, [&](const Field& list) {
    if (const std::optional<Field> model = list["data"].first_item()) name = (*model)["id"].text();
  });
  return name;
}

std::string ChatClient::whole(const ChatRequest& request) {
  std::string text;
  exchange(request.path, request.body.text(), [&](std::string_view bytes) { text += bytes; });
  read_answer_json(text, [](const Field&) {});
  return text;
}

ReplyFacts ChatClient::stream(const ChatRequest& request, const TextSink& sink) {
  Json body = request.body;
  body.set("stream", true).set("stream_options", Json::object({{"include_usage", true}}));
  ReplyFacts facts;
  bool done = false;
  std::string unread;
  exchange(request.path, body.text(), [&](std::string_view bytes) {
    constexpr std::string_view kData = "data:";
    unread += bytes;
    std::string_view rest = unread;
    for (size_t end = 0; (end = rest.find('\n')) != std::string_view::npos; rest.remove_prefix(end + 1)) {
      if (!rest.starts_with(kData)) continue;
      const std::string_view data = trim(rest.substr(kData.size(), end - kData.size()));
      done = done || data == "[DONE]";
      if (!done) read_answer_json(data, [&](const Field& chunk) { read_reply_chunk(chunk, sink, facts); });
    }
    unread.erase(0, unread.size() - rest.size());
  });
  if (!done) fail("the server's answer ended before the reply did");
  return facts;
}

}  // namespace lockstep
