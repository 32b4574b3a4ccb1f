// Sections: a route, and the body that is posted to it. A real engine answers, on a tiny model with random weights.
#include <nlohmann/json.hpp>
#include <sstream>

#include "backends/cpu/cpu.h"
#include "checkpoint/checkpoint.h"
#include "fuzz/fuzz.h"
#include "models/toy_copy.h"
#include "server/api/dialect.h"
#include "server/routes.h"
#include "text/tags.h"

namespace lockstep {
namespace {

constexpr int kFuzzedContext = 640;
constexpr int64_t kMostDrawnTokens = 64;

// tiny-llama, given the toy's chat template and the tokens that it needs.
const ToyCopy& chatting_copy() {
  static const ToyCopy copy("tiny-llama");
  nlohmann::json config = {{"eos_token", "<|im_end|>"}};
  int id = 257;
  for (const std::string_view tag : std::initializer_list<std::string_view>{
           "<|im_start|>", "<|im_end|>", kThinkOpen, kThinkClose, kToolCallOpen, kToolCallClose}) {
    config["added_tokens_decoder"][std::to_string(id++)] = {{"content", tag}, {"special", tag[1] == '|'}};
  }
  copy.write("tokenizer_config.json", config.dump());
  copy.write("chat_template.jinja", read_text(toy_folder("flash-next") + "/chat_template.jinja"));
  return copy;
}

struct TinyServer {
  Checkpoint checkpoint{chatting_copy().path()};
  std::unique_ptr<Backend> backend = make_cpu_backend(1);
  std::unique_ptr<Model> model = load_model(checkpoint, *backend);
  Service service{checkpoint,
                  *backend,
                  *model,
                  {.context = kFuzzedContext, .parallel = 2, .prompt_cache_gib = 0.02, .warm_up = false},
                  {.max_tokens = 4}};
};

class Recorder final : public Responder {
 public:
  void respond(int new_status, std::string_view /*content_type*/, std::string_view body) override {
    require(status == 0, "a request is answered once");
    status = new_status;
    text = body;
  }
  void open_stream() override {
    respond(200, {}, {});
    streamed = true;
  }
  void write(std::string_view events) override { text += events; }
  void wait(const Bell& bell, std::chrono::milliseconds most) override { bell.wait(most); }

  int status = 0;
  bool streamed = false;
  std::string text;
};

// Our reader also takes half characters, and numbers past the range of a double.
void check_json_reader(std::string_view body) {
  const bool accepted = is_json(body);
  // The library stops at a NUL, and skips a byte-order mark.
  if (body.find('\0') != std::string_view::npos || body.starts_with('\xEF')) return;
  const bool shallow = std::ranges::count(body, '[') + std::ranges::count(body, '{') < kMaxJsonDepth;
  if (!accepted) return require(!shallow || !nlohmann::json::accept(body), "JSON is taken");
  try {
    require(!nlohmann::json::parse(without_half_characters(body)).is_discarded(), "only JSON is taken");
  } catch (const nlohmann::json::out_of_range&) {
    return;
  }
}

// A long reply would use up the time. Such a request is read, and not answered.
bool asks_for_too_much(Service& service, const HttpRequest& request) {
  using Reader = std::unique_ptr<Dialect> (*)(const Call&);
  static const std::map<std::string_view, Reader> readers = {{"/v1/chat/completions", read_chat_completion},
                                                             {"/v1/completions", read_completion},
                                                             {"/v1/responses", read_response},
                                                             {"/v1/messages", read_anthropic_message}};
  const auto reader = readers.find(request.path);
  if (reader == readers.end()) return request.path.ends_with('/');
  const auto tokens = unless_refused([&] {
    const JsonDocument document(request.body);
    const std::unique_ptr<Dialect> dialect = reader->second({service, request, Field(document).require_object()});
    const Job& job = dialect->job();
    return std::ssize(job.prompts) * job.choices * (job.settings.max_tokens + 1);
  });
  return tokens.value_or(0) > kMostDrawnTokens;
}

void check_stream(std::string_view text) {
  require(text.ends_with("\n\n"), "a stream ends with a whole event", text);
  require(text.find('\r') == std::string_view::npos, "no text breaks a line of the stream", text);
  std::istringstream lines{std::string(text)};
  for (std::string line; std::getline(lines, line);) {
    if (line.empty() || line.starts_with(": ") || line.starts_with("event: ") || line == "data: [DONE]") continue;
    require(line.starts_with("data: ") && is_json(line.substr(6)), "each event is JSON", line);
    require(!line.starts_with(R"(data: {"error")") && !line.starts_with(R"(data: {"type":"error")"),
            "a stream that has begun does not fail", line);
  }
}

}  // namespace

void fuzz_requests(std::string_view input) {
  static TinyServer server;
  const auto [route, body] = sections_of<2>(input);
  check_json_reader(body);
  const HttpRequest request{.method = "POST", .path = std::string(route), .body = std::string(body), .default_seed = 1};
  if (asks_for_too_much(server.service, request)) return;

  Recorder response;
  answer(server.service, request, response);
  require(response.status == 200 || (response.status >= 400 && response.status < 500),
          "a request is served, or refused as the client's fault", response.text);
  require(valid_utf8(response.text) == response.text, "a response is UTF-8", response.text);
  if (response.streamed) return check_stream(response.text);
  require(is_json(response.text), "a response is JSON", response.text);
  require(without_half_characters(response.text) == response.text, "a response has no half character", response.text);
}

}  // namespace lockstep
