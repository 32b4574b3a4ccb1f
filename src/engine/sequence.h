#pragma once

#include <exception>
#include <optional>
#include <vector>

#include "engine/adjustment_list.h"
#include "engine/cache/prefix_key.h"
#include "engine/clock.h"
#include "engine/request.h"
#include "models/model.h"

namespace lockstep {

struct Restoration;

// Where a sequence sits. It is all lost when the sequence is set aside, and read again when it comes back.
struct Seat {
  int lane = kNone;
  int adapter = kNone;  // its place on the shelf
  std::vector<int> pages;
  int position = 0;                          // rows that stand: the pending ones too
  int pending_rows = 0;                      // kept, but not yet applied to the recurrent state
  bool decoding = false;                     // it has drawn a token in this seat, and only that one is unread
  bool overruled = false;                    // its last draw was taken back, and that row must be read again
  std::vector<int> marks;                    // rising lengths past `position` at which the cache should keep the prompt
  int awaited = 0;                           // the mark that a queued request waits for, if past `position`
  int branch = 0;                            // where its prompt departs from those in the cache
  std::shared_ptr<Restoration> restoration;  // while a longer prefix comes back from the archive, it sits rounds out
};

// A request on its way through the engine.
struct Sequence {
  // A request that cannot be served ends at once, with an error.
  Sequence(Request given, const ModelInfo& model, int context);

  [[nodiscard]] int size() const { return static_cast<int>(tokens.size()); }
  [[nodiscard]] int reply_size() const { return size() - prompt_size; }
  [[nodiscard]] bool is_scoring() const { return request.score_prompt && scored < prompt_size - 1; }
  [[nodiscard]] bool failed() const { return ended && outcome.finish == Finish::kError; }

  // Makes `key` of the tokens that it has now.
  void renew_key() { key = std::make_shared<PrefixKey>(tokens, request.cache_salt, request.pictures); }
  // The first call decides.
  void end(Finish finish, std::string error = {});
  // Notices a cancelled request and a reader that has fallen behind.
  void poll(Instant instant);
  // Asks the watcher about a token that was drawn. If it is overruled, the sequence is constrained from now on.
  bool overrules(Token token);
  // Adds a token to the reply, and ends the sequence if it is the last.
  void append(const ScoredToken& token);

  // Runs `call(watcher)`. If that throws, the sequence fails.
  template <typename Call>
  void tell(const Call& call) {
    try {
      if (request.watcher) call(*request.watcher);
    } catch (const std::exception& error) {
      fail_with(error.what());
    }
  }

  uint64_t id = 0;  // in the order of arrival
  Request request;
  std::vector<Token> tokens;  // the prompt and the reply. It only grows
  PrefixKeyPtr key;           // the tokens that it had when it last joined the queue; null if it uses no cache
  int prompt_size = 0;
  int final_size = 0;  // at which it ends for length
  int scored = 0;      // prompt tokens reported
  AdjustmentList adjustments;
  Seat seat;

  bool started = false;
  bool ended = false;
  bool told_end = false;
  int passed_over = 0;  // by later requests, while its pages were wanting
  std::optional<Instant> paused_since;
  Instant arrival = now();
  Instant start;
  std::optional<Instant> first_token;
  Outcome outcome;

 private:
  void fail_with(std::string error);
};
using SequencePtr = std::shared_ptr<Sequence>;

}  // namespace lockstep
