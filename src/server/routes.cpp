#include "server/routes.h"

#include <algorithm>
#include <array>
#include <thread>

#include "server/api/lookups.h"
#include "server/generation.h"
#include "server/limits/body_limits.h"
#include "server/limits/prompt_limits.h"
#include "server/training/control_routes.h"
#include "server/training/token_routes.h"
#include "server/web_ui/web_ui.h"

namespace lockstep {
namespace {

// A call on its way to a route, with what it costs to read.
struct Errand {
  const Call& call;
  size_t reading_bytes;
  Responder& responder;
};

// Reading takes many times a body's size for a moment, so large bodies take turns.
template <typename Read>
auto read_in_turn(const Errand& errand, Read read) {
  constexpr std::chrono::milliseconds kRetryInterval(10);
  const Call& call = errand.call;
  MemoryBudget::Share share(call.service.reading_memory);
  try {
    while (!share.try_resize(std::min(errand.reading_bytes, call.service.reading_memory.largest_share()))) {
      call.check_client();
      std::this_thread::sleep_for(kRetryInterval);
    }
    return read(call);
  } catch (const ClientGone&) {
    log_request(call.service.options.log, call.request, kClientGoneStatus, {});
    throw;
  }
}

template <std::unique_ptr<Dialect> (*kRead)(const Call&)>
void generating(const Errand& errand) {
  const Gate::Pass pass(errand.call.service.gate, errand.call.check_client);
  generate(errand.call, *read_in_turn(errand, kRead), errand.responder);
}

template <Json (*kLookUp)(const Call&)>
void looking_up(const Errand& errand) {
  const Call& call = errand.call;
  const Json found = read_in_turn(errand, kLookUp);
  MemoryBudget::Share share(call.service.held_memory);  // for as long as a slow reader takes
  if (!share.try_overdraw(found.text().size())) throw ApiError(429, kMemoryIsFull, "", kRateLimitExceeded);
  errand.responder.respond(200, kJsonType, found.text());
  log_request(call.service.options.log, call.request, 200, {});
}

// It holds no share of memory, since it may wait for the requests that do.
template <Json (*kControl)(const Call&)>
void controlling(const Errand& errand) {
  const Call& call = errand.call;
  errand.responder.respond(200, kJsonType, kControl(call).text());
  log_request(call.service.options.log, call.request, 200, {});
}

template <void (*kReport)(const Call&, Responder&)>
void reporting(const Errand& errand) {
  kReport(errand.call, errand.responder);
}

struct Route {
  std::string_view method;
  std::string_view path;  // with a last '*', any that starts so
  void (*handle)(const Errand&);
  bool open = false;  // it needs no key

  [[nodiscard]] bool matches(std::string_view asked) const {
    return path.ends_with('*') ? asked.starts_with(path.substr(0, path.size() - 1)) : asked == path;
  }
};

constexpr std::array kRoutes = std::to_array<Route>({
    {"POST", "/v1/chat/completions", generating<read_chat_completion>},
    {"POST", "/v1/completions", generating<read_completion>},
    {"POST", "/v1/responses", generating<read_response>},
    {"POST", "/v1/responses/input_tokens", looking_up<count_response_tokens>},
    {"POST", "/v1/messages", generating<read_anthropic_message>},
    {"POST", "/v1/messages/count_tokens", looking_up<count_anthropic_tokens>},
    {"POST", "/v1/chat/completions/render", looking_up<render_chat_completion>},
    {"POST", "/v1/completions/render", looking_up<render_completion>},
    {"POST", "/v1/responses/render", looking_up<render_response>},
    {"POST", "/tokenize", looking_up<tokenize>},
    {"POST", "/detokenize", looking_up<detokenize>},
    {"GET", "/tokenizer_info", looking_up<tokenizer_info>},
    {"GET", "/v1/models", looking_up<list_models>},
    {"GET", "/v1/models/*", looking_up<describe_model>},
    {"POST", "/inference/v1/generate", generating<read_vllm_generation>},
    {"POST", "/generate", generating<read_sglang_generation>},
    {"POST", "/update_weights_from_disk", reporting<update_weights_from_disk>},
    {"POST", "/pause", controlling<pause_server>},
    {"POST", "/pause_generation", controlling<pause_generation>},
    {"POST", "/resume", controlling<resume_server>},
    {"POST", "/continue_generation", controlling<resume_server>},
    {"POST", "/abort_request", controlling<abort_requests>},
    {"POST", "/reset_prefix_cache", controlling<reset_prefix_cache>},
    {"POST", "/flush_cache", controlling<reset_prefix_cache>},
    {"GET", "/flush_cache", controlling<reset_prefix_cache>},
    {"POST", "/sleep", controlling<sleep_server>},
    {"POST", "/release_memory_occupation", controlling<sleep_server>},
    {"POST", "/wake_up", controlling<wake_server>},
    {"POST", "/resume_memory_occupation", controlling<wake_server>},
    {"POST", "/update_weights", controlling<update_weights>},
    {"POST", "/v1/load_lora_adapter", controlling<load_lora_adapter>},
    {"POST", "/load_lora_adapter", controlling<load_lora_adapter>},
    {"POST", "/v1/unload_lora_adapter", controlling<unload_lora_adapter>},
    {"POST", "/unload_lora_adapter", controlling<unload_lora_adapter>},
    {"POST", "/init_weight*", controlling<refuse_weight_transfer>},
    {"POST", "/start_weight_update", controlling<refuse_weight_transfer>},
    {"POST", "/finish_weight_update", controlling<refuse_weight_transfer>},
    {"POST", "/update_weights_from_distributed", controlling<refuse_weight_transfer>},
    {"GET", "/is_paused", controlling<report_pause>},
    {"GET", "/is_sleeping", controlling<report_pause>},
    {"GET", "/v1/loads", controlling<report_loads>},
    {"GET", "/server_info", controlling<report_server_info>},
    {"GET", "/get_server_info", controlling<report_server_info>},
    {"GET", "/get_world_size", controlling<report_server_info>},
    {"GET", "/metrics", reporting<report_metrics>},
    {"GET", "/health", reporting<report_health>, true},
    {"GET", "/", reporting<send_web_ui_file>, true},
    {"GET", "/page/state", reporting<report_web_ui_state>},
    {"GET", "/page/*", reporting<send_web_ui_file>, true},
});

// Other servers' routes, and what does their job here.
constexpr std::array kForeignRoutes = std::to_array<std::pair<std::string_view, std::string_view>>({
    {"/api/tags", "Ollama's API is not served; /v1/models lists the model"},
    {"/api/", "Ollama's API is not served; use the client's OpenAI setting, with /v1 as the base URL"},
    {"/props", "/v1/models gives the model and its context, and /tokenizer_info its template"},
    {"/slots", "/health and /metrics tell of the lanes"},
    {"/completion", "/v1/completions completes a prompt"},
    {"/v1/embeddings",
     "embeddings are not served; text is, at /v1/chat/completions, /v1/completions, /v1/responses and /v1/messages"},
});

std::string advice_for(std::string_view path) {
  const auto is_route = [](std::string_view asked) {
    return std::ranges::any_of(kRoutes, [&](const Route& route) { return route.matches(asked); });
  };
  if (is_route(fmt::format("/v1{}", path))) return ": the base URL lacks /v1, so add that to it";
  if (path.starts_with("/v1/") && path.size() > 4 && is_route(path.substr(3)))
    return ": the base URL has one /v1 too many, so take that off";
  for (const auto& [foreign, advice] : kForeignRoutes) {
    if (path.starts_with(foreign)) return fmt::format(": {}", advice);
  }
  return {};
}

const Route& find_route(const HttpRequest& request) {
  std::string_view path = request.path;
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  const Route* other = nullptr;
  for (const Route& route : kRoutes) {
    if (!route.matches(path)) continue;
    if (route.method == request.method) return route;
    other = other != nullptr ? other : &route;
  }
  if (other != nullptr) throw ApiError(405, fmt::format("{} takes {}", other->path, other->method));
  throw ApiError(404, fmt::format("there is no route {} {}{}", request.method.substr(0, 20), path.substr(0, 200),
                                  advice_for(path)));
}

void refuse_request(const Service& service, const HttpRequest& request, const ApiError& error, Responder& responder) {
  log_request(service.options.log, request, error.status(), {}, error.reason());
  if (error.status() == 429) responder.add_header("Retry-After", "1");
  const bool anthropic = request.anthropic || request.path.starts_with("/v1/messages");
  responder.respond(error.status(), kJsonType, (anthropic ? anthropic_error(error) : openai_error(error)).text());
}

// These are repeated for each chunk or prompt of an answer.
void check_names(const Field& body) {
  constexpr size_t kMaxNameBytes = 4096;
  for (const char* name : {"model", "cache_salt"}) {
    if (const Field field = body[name]; field.is_text() && field.text().size() > kMaxNameBytes) {
      field.refuse(fmt::format("is longer than {} bytes", kMaxNameBytes));
    }
  }
}

void follow_route(Service& service, const Route& route, const HttpRequest& request, Responder& responder) {
  std::string caller = route.open ? "" : check_key(service.options.access, request);
  // Trainers pause, flush and wake with no body.
  const bool posted = route.method == "POST" && (!request.body.empty() || route.path.starts_with("/v1/"));
  const std::string_view text = posted ? std::string_view(request.body) : "{}";
  const BodyCost cost = body_cost(text, most_prompt_bytes(service));
  MemoryBudget::Share index(service.held_memory);
  if (posted && !index.try_resize(std::min(cost.index_bytes, service.held_memory.largest_share()))) {
    throw ApiError(429, kMemoryIsFull, "", kRateLimitExceeded);
  }
  const JsonDocument document(text);
  const Field body(document);
  check_names(body.require_object());
  const auto check_client = [&responder] {
    static const Bell silent;
    responder.wait(silent, std::chrono::milliseconds(0));
  };
  route.handle({{service, request, body, std::move(caller), check_client}, cost.reading_bytes, responder});
}

}  // namespace

void answer(Service& service, const HttpRequest& request, Responder& responder) {
  try {
    check_sender(service.options.access, request, responder);
    // A browser asks whether its page may call, and sends no key with the question.
    if (request.method == "OPTIONS") return responder.respond(200, kJsonType, "{}");
    follow_route(service, find_route(request), request, responder);
  } catch (const ClientGone&) {
    throw;
  } catch (const ApiError& error) {
    refuse_request(service, request, error, responder);
  } catch (const std::exception& error) {
    refuse_request(service, request, ApiError(500, error.what()), responder);
  }
}

}  // namespace lockstep
