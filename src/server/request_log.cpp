#include "server/request_log.h"

#include <cmath>

#include "base/log.h"
#include "server/json/json_writer.h"
#include "server/service.h"

namespace lockstep {

void log_request(RequestLog form, const HttpRequest& request, int status, const Usage& usage, std::string_view note) {
  constexpr size_t kMaxLoggedBytes = 300;
  const std::string path = valid_utf8(request.path.substr(0, kMaxLoggedBytes));
  const std::string cause = valid_utf8(note.substr(0, kMaxLoggedBytes));
  const double seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - request.arrival).count();
  const std::string time = iso_time(unix_seconds());
  if (form == RequestLog::kText && status >= 400 && usage.prompt_tokens == 0 && !cause.empty()) {
    log_info("{} {} {} in {:.3f} s: {}", time, status, path.empty() ? "-" : path, seconds, cause);
  } else if (form == RequestLog::kText) {
    log_info("{} {} {} in {:.3f} s: {} prompt tokens ({} cached), {} generated{}{}", time, status,
             path.empty() ? "-" : path, seconds, usage.prompt_tokens, usage.cached_tokens, usage.reply_tokens,
             cause.empty() ? "" : "; ", cause);
  } else if (form == RequestLog::kJson) {
    log_line(Json::object({{"status", status},
                           {"path", Json::text_or_null(path)},
                           {"time", time},
                           {"seconds", std::round(seconds * 1e3) / 1e3},
                           {"prompt_tokens", usage.prompt_tokens},
                           {"cached_tokens", usage.cached_tokens},
                           {"generated_tokens", usage.reply_tokens},
                           {"cause", Json::text_or_null(cause)}})
                 .text());
  }
}

}  // namespace lockstep
