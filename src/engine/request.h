#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "media/picture.h"
#include "models/adapter.h"
#include "ops/sampling.h"

namespace lockstep {

struct ScoredToken {
  Token token = 0;
  float logprob = 0;
  std::span<const Drawn> top;  // valid during the call
  bool from_draft = false;
};

enum class Finish {
  kEndToken,  // one of Request::stop_tokens
  kWatcher,   // Watcher::on_token said so
  kLength,
  kCancelled,
  kAborted,  // by Engine::abort_open: its tokens so far are its reply
  kError,
};

struct WeightsVersion {
  std::string label;     // as a trainer named them
  std::string identity;  // of their checkpoint
};
using WeightsVersionPtr = std::shared_ptr<const WeightsVersion>;

struct WeightsSpan {
  int first_token = 0;  // of the reply
  WeightsVersionPtr version;
};

struct Outcome {
  Finish finish = Finish::kLength;
  std::string error;
  int cached_tokens = 0;
  int rounds = 0;  // after the one that read the end of the prompt
  int drafted = 0;
  int accepted = 0;
  int shared_rounds = 0;  // in which another lane had rows too
  int prompt_passes = 0;
  double queue_seconds = 0;
  double prefill_seconds = 0;
  double decode_seconds = 0;         // from the first token to the last
  std::vector<WeightsSpan> weights;  // empty if it ended before any reported a token
  std::vector<uint16_t> routes;      // with Request::notes_routes: [every token but the last][layer][rank]
};

// Follows one request. The engine's thread makes every call, so none may block. An exception fails this request only.
class Watcher {
 public:
  Watcher() = default;
  Watcher(const Watcher&) = delete;
  Watcher& operator=(const Watcher&) = delete;
  virtual ~Watcher() = default;

  // Once, when the request has a lane and it is known how much of its prompt is cached.
  virtual void on_start(int /*cached_tokens*/) {}
  // With Request::score_prompt: each prompt token but the first, in order.
  virtual void on_prompt_token(const ScoredToken& /*token*/) {}
  // Before on_token, for a stop token. True takes the draw back: the request is constrained from then on, and the row
  // is drawn again under its mask. That costs a reading of the tokens that are not cached, so it is for rare cases.
  virtual bool overrules(Token /*stop_token*/) { return false; }
  // Each token of the reply, an end token included. False ends the reply after it.
  virtual bool on_token(const ScoredToken& token) = 0;
  // After a round's last on_token: the time to hand text to another thread.
  virtual void on_round() {}
  // The last call.
  virtual void on_finish(const Outcome& outcome) = 0;
  // While true, the lane sits rounds out: its reader has fallen behind, or its next mask is not ready.
  [[nodiscard]] virtual bool paused() const { return false; }

  // With Request::constrained: how many of `drafts` may follow the reply so far.
  virtual size_t allowed_drafts(std::span<const Token> drafts) { return drafts.size(); }
  // With Request::constrained: the tokens allowed after the reply so far and the first i drafts, for each i from 0 to
  // drafts.size(), as rows of ceil(vocabulary / 32) words that come filled with ones. Called while the trunk runs.
  virtual void fill_masks(std::span<const Token> /*drafts*/, std::span<uint32_t> /*masks*/) {}
  // For checks: drafts to verify next in place of the engine's own, if `drafts` is changed.
  virtual void replace_drafts(std::vector<Token>& /*drafts*/) {}
};

struct Request {
  std::vector<Token> prompt;            // not empty, within the vocabulary, and no longer than the context
  std::vector<PlacedPicture> pictures;  // whose rows stand in for those of the prompt's tokens
  int max_tokens = 0;                   // the engine clamps it to the room left; 0 only reads the prompt
  int min_tokens = 0;                   // stop tokens are forbidden until the reply has this many
  std::vector<Token> stop_tokens;
  SamplingSettings sampling;
  std::vector<std::pair<Token, float>> logit_bias;
  bool logprobs = true;  // false: ScoredToken::logprob is not needed, and may be anything
  int top_logprobs = 0;
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
  AdapterPtr adapter;
  bool notes_routes = false;
  bool is_aborted = false;  // it ends at once
  bool score_prompt = false;
  bool draft = true;
  bool constrained = false;
  bool cache = true;  // false: read afresh, and keep nothing
  std::string cache_salt;
  std::vector<int> boundaries;  // rising prompt lengths at which messages end: where later prompts may branch
  int prompt_chunk = 0;         // for checks: above 0, the most rows of this prompt in a pass
  uint64_t family = 0;          // above 0, the same in all the replies that one client has asked for at once
  std::shared_ptr<Watcher> watcher;
  // Any thread may set it; the request then ends within a round.
  std::shared_ptr<std::atomic<bool>> cancelled = std::make_shared<std::atomic<bool>>(false);
};

}  // namespace lockstep
