// Carries a reply from the engine's thread to the thread that answers the client.
#pragma once

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "engine/request.h"
#include "server/guide.h"
#include "server/http/bell.h"
#include "server/job.h"
#include "server/service.h"

namespace lockstep {

struct TokenEvent {
  ReplyEvent event;
  size_t first_token = 0;  // of those that gave it
  size_t end_token = 0;
};

// What happened to one choice in a round; or, if the job is not streamed, in all of them.
struct Update {
  size_t choice = 0;
  std::optional<int> cached_tokens;  // it has started
  std::vector<Scored> prompt_scores;
  std::vector<Scored> tokens;
  std::vector<TokenEvent> events;

  std::optional<Outcome> outcome;  // it has finished, and the rest are set
  std::optional<std::string> stop_string;
  int reasoning_tokens = 0;
  double first_token_seconds = 0;
};

// Shared by the choices of a job.
class Mailbox {
 public:
  explicit Mailbox(BellRinger& ringer) : ringer_(ringer) {}

  void post(Update update);
  // Silences the bell, which the next post rings.
  std::vector<Update> take();
  [[nodiscard]] const Bell& bell() const { return *bell_; }
  [[nodiscard]] bool full() const;

 private:
  BellRinger& ringer_;
  std::shared_ptr<Bell> bell_ = std::make_shared<Bell>();
  std::mutex mutex_;
  std::vector<Update> updates_;
  std::atomic<size_t> unread_tokens_ = 0;
};

// Parses a reply as it is drawn, since a stop string must end it before the next round. JSON is the other thread's
// work.
class ReplyWatcher final : public Watcher {
 public:
  using Instant = std::chrono::steady_clock::time_point;

  ReplyWatcher(Service& service, const Job& job, size_t choice, Instant arrival, std::shared_ptr<Mailbox> mailbox);

  // Whether it needs masks from the start. Plain reasoning pays for none unless a token is overruled.
  [[nodiscard]] bool guided() const { return has_grammar_ || has_budget_; }

  void on_start(int cached_tokens) override;
  void on_prompt_token(const ScoredToken& token) override;
  bool overrules(Token stop_token) override;
  bool on_token(const ScoredToken& token) override;
  void on_round() override;
  void on_finish(const Outcome& outcome) override;
  [[nodiscard]] bool paused() const override {
    return (stream_ && mailbox_->full()) || (guide_ && guide_->is_preparing());
  }
  size_t allowed_drafts(std::span<const Token> drafts) override;
  void fill_masks(std::span<const Token> drafts, std::span<uint32_t> masks) override;

 private:
  void time_round();
  void collect_events();
  void post();

  const Tokenizer& tokenizer_;
  const std::vector<Token>& end_tokens_;  // the model's own
  Latencies& latencies_;
  size_t choice_;
  bool stream_;
  bool has_grammar_;
  bool has_budget_ = false;
  bool keeps_stop_;
  int calls_left_;
  std::vector<Token> stop_tokens_;
  std::shared_ptr<Mailbox> mailbox_;
  ReplyParser parser_;
  size_t parsed_ = 0;
  size_t held_from_ = 0;  // the first token whose text may still be to come
  bool after_reasoning_ = false;
  std::optional<Guide> guide_;
  Instant last_token_at_;  // at first, the request's arrival
  std::optional<double> first_token_seconds_;
  bool round_has_tokens_ = false;
  Update update_;
};

}  // namespace lockstep
