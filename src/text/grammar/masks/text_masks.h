// Most of a vocabulary may follow inside a string, and which part depends only on the string's language and the state
// in it. That is worked out once, for all requests.
#pragma once

#include <memory>
#include <span>
#include <string>
#include <vector>

#include "base/recent.h"
#include "text/grammar/masks/vocabulary.h"
#include "text/grammar/match/thread.h"

namespace lockstep::grammar {

// A thread in a text, with what it needs to be understood.
struct TextPlace {
  const TextUse& text;
  Runner& runner;
  const Thread& thread;
};

struct TextMask {
  Mask inside;  // the tokens after which the text can go on, if it has room
  // For a text with a greatest length: by how much each token lengthens the shortest whole text, a bit to a plane.
  std::vector<Mask> growth;
  TokenTrie exits;  // the tokens in which the text may end. What may follow there is not the language's to say

  // Adds the tokens of `inside` for which the text has room.
  void add_to(std::span<uint32_t> mask, const TextPlace& place) const;
  [[nodiscard]] size_t size_bytes() const;
};

// Any thread may call.
class TextMasks {
 public:
  // The vocabulary must outlive it.
  explicit TextMasks(const Vocabulary& vocabulary) : vocabulary_(vocabulary) {}

  [[nodiscard]] bool has(const TextPlace& place);
  std::shared_ptr<const TextMask> get(const TextPlace& place, Effort& effort);

 private:
  const Vocabulary& vocabulary_;
  Recent<TextMask> recent_{size_t{128} << 20};
};

}  // namespace lockstep::grammar
