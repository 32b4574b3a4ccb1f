// Whole replies, for checks to compare.
#pragma once

#include <future>
#include <optional>
#include <vector>

#include "engine/engine.h"

namespace lockstep {

struct KeptToken {
  Token token = 0;
  float logprob = 0;
  std::vector<Drawn> top;
};

struct KeptReply {
  std::vector<KeptToken> prompt;  // as scored: each token but the first
  std::vector<KeptToken> tokens;
  Outcome outcome;

  [[nodiscard]] std::vector<Token> ids() const;
};

// The first index at which a token or the bits of a log-probability differ, or at which only one goes on.
std::optional<int> first_difference(std::span<const KeptToken> expected, std::span<const KeptToken> found);

class ReplyKeeper : public Watcher {
 public:
  // Replaces the engine's drafts with the reply that is expected. Of the windows of `depth` drafts, the first is
  // spoiled at its first draft, the next at its second, and so on until one is left whole.
  void feed(std::vector<Token> expected, int depth);
  // Waits for the end. Call it once.
  KeptReply take() { return whole_.get(); }

  void on_prompt_token(const ScoredToken& token) override;
  bool on_token(const ScoredToken& token) override;
  void on_finish(const Outcome& outcome) override;
  void replace_drafts(std::vector<Token>& drafts) override;

 protected:
  [[nodiscard]] const KeptReply& so_far() const { return reply_; }

 private:
  KeptReply reply_;
  std::promise<KeptReply> done_;
  std::future<KeptReply> whole_ = done_.get_future();
  std::vector<Token> fed_;
  int fed_depth_ = 0;
  int fed_windows_ = 0;
};

// Submits the requests together and waits for them all. Each has a ReplyKeeper for its watcher, or is given one.
std::vector<KeptReply> run_together(Engine& engine, std::vector<Request> requests);
KeptReply run_alone(Engine& engine, Request request);

std::vector<Token> random_tokens(int count, int vocabulary, uint64_t seed);
PicturePtr random_picture(ImageSize size, int frames, uint64_t seed);

}  // namespace lockstep
