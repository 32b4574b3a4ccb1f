// Says which of a reply's tokens gave its reasoning, which its answer, and which neither.
#pragma once

#include <string_view>
#include <vector>

#include "server/job.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {

struct ShownToken {
  const Scored* scored = nullptr;  // valid until the choice grows
  std::string_view bytes;          // of an answer's token, those that the answer holds: a stop string may cut the last
  size_t part = 0;                 // of an answer's token
};

struct SortedTokens {
  std::vector<ShownToken> reasoning;
  std::vector<ShownToken> content;  // their bytes spell the answer
  std::vector<ShownToken> other;    // calls, a stop string, the end token
};

// Follows one choice. How its tokens are sorted does not depend on when they are taken.
class TokenSorter {
 public:
  TokenSorter(const Tokenizer& tokenizer, const Job& job)
      : tokenizer_(&tokenizer), skips_special_(job.reply.skip_special_tokens) {}

  // The tokens whose place has become known since the last call. `closed`: the choice's last part will not grow, and
  // all tokens so far are wanted.
  SortedTokens take(const Choice& choice, bool closed);
  // As `take`, when the last part is closed but tokens that are held back may still start another.
  SortedTokens take_parts(const Choice& choice, bool closed);

 private:
  [[nodiscard]] std::string_view shown_bytes(const Scored& token) const;
  void pass_one(const Choice& choice, SortedTokens& sorted);
  void find_start(const Choice& choice, const Part& part, SortedTokens& sorted);
  void spell(const Choice& choice, const Part& part, bool closed, SortedTokens& sorted);

  const Tokenizer* tokenizer_;
  bool skips_special_;
  size_t next_token_ = 0;
  size_t next_part_ = 0;

  struct Progress {
    bool begun = false;
    size_t lead_bytes = 0;     // of the next token, which come before the part's text
    size_t spelled_bytes = 0;  // of the part's text
    Utf8Stream characters;
  };
  Progress progress_;
};

}  // namespace lockstep
