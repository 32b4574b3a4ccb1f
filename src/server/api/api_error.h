#pragma once

#include <string>
#include <utility>

#include "base/error.h"

namespace lockstep {

// Why a request is not served. Each dialect gives it its own shape.
class ApiError : public Error {
 public:
  ApiError(int status, const std::string& message, std::string field = {}, std::string code = {})
      : Error(message), status_(status), field_(std::move(field)), code_(std::move(code)) {}

  // A message may quote the request, and the log must not: it gets this in its place.
  [[nodiscard]] ApiError logged_as(std::string reason) && {
    reason_ = std::move(reason);
    return std::move(*this);
  }
  [[nodiscard]] std::string_view reason() const { return reason_.empty() ? what() : std::string_view(reason_); }

  [[nodiscard]] int status() const { return status_; }
  [[nodiscard]] const std::string& field() const { return field_; }  // such as messages[2].role; may be empty
  [[nodiscard]] const std::string& code() const { return code_; }    // may be empty

 private:
  int status_;
  std::string field_;
  std::string code_;
  std::string reason_;
};

// A 400 for what `field` holds, where `error` comes from `reader` and may quote it.
inline ApiError refusal_by(std::string_view reader, const std::string& field, const Error& error) {
  return ApiError(400, fmt::format("{}: {}", field, error.what()), field)
      .logged_as(fmt::format("{} was refused by {}", field, reader));
}

inline constexpr const char* kContextLengthExceeded = "context_length_exceeded";
inline constexpr const char* kRateLimitExceeded = "rate_limit_exceeded";

}  // namespace lockstep
