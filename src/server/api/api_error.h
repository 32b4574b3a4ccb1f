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

  [[nodiscard]] int status() const { return status_; }
  [[nodiscard]] const std::string& field() const { return field_; }  // such as messages[2].role; may be empty
  [[nodiscard]] const std::string& code() const { return code_; }    // may be empty

 private:
  int status_;
  std::string field_;
  std::string code_;
};

inline constexpr const char* kContextLengthExceeded = "context_length_exceeded";
inline constexpr const char* kRateLimitExceeded = "rate_limit_exceeded";

}  // namespace lockstep
