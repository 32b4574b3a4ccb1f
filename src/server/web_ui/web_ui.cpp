#include "server/web_ui/web_ui.h"

#include <algorithm>

#include "server/web_ui/web_ui_files.h"

namespace lockstep {
namespace {

// Nothing comes from elsewhere or runs inline, and with no Trusted Types policy the browser refuses to parse any
// string as HTML.
constexpr std::string_view kPagePolicy =
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' data:; connect-src 'self'; base-uri "
    "'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

std::string_view web_ui_file_type(std::string_view name) {
  if (name.ends_with(".js")) return "text/javascript; charset=utf-8";
  if (name.ends_with(".css")) return "text/css; charset=utf-8";
  return name.ends_with(".svg") ? "image/svg+xml" : "text/html; charset=utf-8";
}

}  // namespace

void send_web_ui_file(const Call& call, Responder& responder) {
  constexpr std::string_view kFolder = "/page/";
  const std::string_view path = call.request.path;
  const std::string_view name = path.starts_with(kFolder) ? path.substr(kFolder.size()) : "index.html";
  const auto files = web_ui_files();
  const auto file = std::ranges::find(files, name, &WebUiFile::name);
  if (file == files.end()) throw ApiError(404, fmt::format("the page has no file {}", name.substr(0, 200)));
  responder.add_header("Content-Security-Policy", kPagePolicy);
  responder.add_header("X-Content-Type-Options", "nosniff");
  responder.add_header("Referrer-Policy", "no-referrer");
  responder.add_header("Cache-Control", "no-cache");
  responder.respond(200, web_ui_file_type(name), file->text);
}

void report_web_ui_state(const Call& call, Responder& responder) {
  const Service& service = call.service;
  const SamplingSettings& sampling = service.sampling;
  const EngineStats stats = service.stats();
  const std::optional<int> max_tokens = service.options.max_tokens;
  const Json state = Json::object(
      {{"model", service.name},
       {"device", valid_utf8(service.device.name)},
       {"context", service.engine.context()},
       {"started_at", service.started_at},
       {"can_think", service.chat.can_think()},
       {"sees", service.sights != nullptr},
       {"problem",
        Json::text_or_null(valid_utf8(stats.fatal_error.empty() ? service.chat.problem() : stats.fatal_error))},
       {"defaults", Json::object({{"temperature", sampling.temperature},
                                  {"top_p", sampling.top_p},
                                  {"top_k", sampling.top_k},
                                  {"min_p", sampling.min_p},
                                  {"repetition_penalty", sampling.repetition_penalty},
                                  {"max_tokens", max_tokens ? Json(*max_tokens) : Json()}})},
       {"seconds", std::chrono::duration<double>(call.request.arrival.time_since_epoch()).count()},
       {"lanes", stats.lanes},
       {"running", stats.running},
       {"waiting", stats.waiting},
       {"lane_bytes", stats.page_bytes * static_cast<size_t>(stats.pages_used)},
       {"pool_bytes", stats.page_bytes * static_cast<size_t>(stats.pages_total)},
       {"cache_bytes", stats.cache_bytes},
       {"prompt_tokens", stats.prompt_tokens},
       {"cached_tokens", stats.cached_tokens},
       {"generated_tokens", stats.generated_tokens},
       {"link_rate", stats.link_bytes_per_second},
       {"expert_hits", stats.experts.hits},
       {"experts_chosen", stats.experts.hits + stats.experts.misses},
       {"fetched_bytes", stats.experts.fetched_bytes},
       {"drafted", stats.drafted},
       {"accepted", stats.accepted}});
  responder.respond(200, kJsonType, state.text());
}

}  // namespace lockstep
