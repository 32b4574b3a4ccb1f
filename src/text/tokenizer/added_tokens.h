#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/numbers.h"

namespace lockstep {

// An added token is not matched where this byte follows its first character. No UTF-8 text holds it.
inline constexpr char kGuardMark = '\xFF';

struct AddedToken {
  Token id = 0;
  std::string text;
  bool special = false;
  bool normalized = false;  // looked for in the normalized text, after the others
  bool takes_space_before = false;
  bool takes_space_after = false;
};

// Finds added tokens in text: the leftmost first, and the longest of those that start there.
class AddedTokenMatcher {
 public:
  // The token must outlive the matcher.
  void add(const AddedToken& token);

  [[nodiscard]] bool empty() const { return nodes_.size() == 1; }
  // The longest token that `text`, which is not empty, starts with; or null.
  [[nodiscard]] const AddedToken* match(std::string_view text) const;
  // Appends the tokens found, and calls `encode_text` for each stretch between them, in order.
  void split(std::string_view text, std::vector<Token>& tokens,
             const std::function<void(std::string_view)>& encode_text) const;

 private:
  struct Node {
    std::map<char, size_t> children;
    const AddedToken* token = nullptr;
  };

  std::vector<Node> nodes_{1};
  std::array<bool, 256> starts_token_{};
};

}  // namespace lockstep
