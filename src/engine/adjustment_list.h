#pragma once

#include <span>
#include <vector>

#include "engine/request.h"

namespace lockstep {

// One request's bias, penalty counts and banned stop tokens, as the sorted list that the sampler takes.
class AdjustmentList {
 public:
  explicit AdjustmentList(const Request& request);

  [[nodiscard]] std::span<const Adjustment> entries() const { return entries_; }

  // Names a window's drafts, which the sampler counts row by row.
  void expect(std::span<const Token> drafts);
  void count(Token reply_token);
  // Bans `tokens` until `lift_ban`.
  void ban(std::span<const Token> tokens);
  void lift_ban();

 private:
  Adjustment& entry_of(Token token);

  bool penalized_;
  std::vector<Adjustment> entries_;
  std::vector<Adjustment> before_ban_;
};

}  // namespace lockstep
