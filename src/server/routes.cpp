#include "server/routes.h"

#include <array>

#include "server/api/lookups.h"
#include "server/generation.h"
#include "server/web_ui/web_ui.h"

namespace lockstep {
namespace {

template <std::unique_ptr<Dialect> (*kRead)(const Call&)>
void generating(const Call& call, Responder& responder) {
  generate(call, *kRead(call), responder);
}

template <Json (*kLookUp)(const Call&)>
void looking_up(const Call& call, Responder& responder) {
  responder.respond(200, kJsonType, kLookUp(call).text());
  log_request(call.service.options.log, call.request, 200, {});
}

struct Route {
  std::string_view method;
  std::string_view path;  // with a last '*', any that starts so
  void (*handle)(const Call&, Responder&);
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
    {"GET", "/metrics", report_metrics},
    {"GET", "/health", report_health, true},
    {"GET", "/", send_web_ui_file, true},
    {"GET", "/page/state", report_web_ui_state},
    {"GET", "/page/*", send_web_ui_file, true},
});

const Route& find_route(const HttpRequest& request) {
  std::string_view path = request.path;
  if (path.size() > 1 && path.ends_with('/')) path.remove_suffix(1);
  for (const Route& route : kRoutes) {
    if (!route.matches(path)) continue;
    if (route.method != request.method) throw ApiError(405, fmt::format("{} takes {}", route.path, route.method));
    return route;
  }
  throw ApiError(404, fmt::format("there is no route {} {}", request.method.substr(0, 20), path.substr(0, 200)));
}

void refuse_request(const Service& service, const HttpRequest& request, const ApiError& error, Responder& responder) {
  log_request(service.options.log, request, error.status(), {}, loggable(error));
  if (error.status() == 429) responder.add_header("Retry-After", "1");
  const bool anthropic = request.anthropic || request.path.starts_with("/v1/messages");
  responder.respond(error.status(), kJsonType, (anthropic ? anthropic_error(error) : openai_error(error)).text());
}

}  // namespace

void answer(Service& service, const HttpRequest& request, Responder& responder) {
  try {
    check_sender(service.options.access, request, responder);
    // A browser asks whether its page may call, and sends no key with the question.
    if (request.method == "OPTIONS") return responder.respond(200, kJsonType, "{}");
    const Route& route = find_route(request);
    if (!route.open) check_key(service.options.access, request);
    const JsonDocument document(route.method == "POST" ? std::string_view(request.body) : "{}");
    const Field body(document);
    route.handle({service, request, body.require_object()}, responder);
  } catch (const ClientGone&) {
    throw;
  } catch (const ApiError& error) {
    refuse_request(service, request, error, responder);
  } catch (const std::exception& error) {
    refuse_request(service, request, ApiError(500, error.what()), responder);
  }
}

}  // namespace lockstep
