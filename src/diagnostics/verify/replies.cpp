#include "diagnostics/verify/replies.h"

#include <algorithm>

#include "ops/sampler_rule.h"

namespace lockstep {
namespace {

bool same_bits(Drawn one, Drawn other) {
  return one.token == other.token && bits_of(one.logprob) == bits_of(other.logprob);
}

KeptToken kept_token(const ScoredToken& token) {
  return {token.token, token.logprob, {token.top.begin(), token.top.end()}};
}

}  // namespace

std::vector<Token> KeptReply::ids() const {
  std::vector<Token> all(tokens.size());
  std::ranges::transform(tokens, all.begin(), &KeptToken::token);
  return all;
}

std::optional<int> first_difference(std::span<const KeptToken> expected, std::span<const KeptToken> found) {
  const auto [left, right] = std::ranges::mismatch(expected, found, [](const KeptToken& one, const KeptToken& other) {
    return same_bits({one.token, one.logprob}, {other.token, other.logprob}) &&
           std::ranges::equal(one.top, other.top, same_bits);
  });
  if (left == expected.end() && right == found.end()) return std::nullopt;
  return static_cast<int>(left - expected.begin());
}

void ReplyKeeper::feed(std::vector<Token> expected, int depth) {
  fed_ = std::move(expected);
  fed_depth_ = depth;
}

void ReplyKeeper::on_prompt_token(const ScoredToken& token) { reply_.prompt.push_back(kept_token(token)); }

bool ReplyKeeper::on_token(const ScoredToken& token) {
  reply_.tokens.push_back(kept_token(token));
  return true;
}

void ReplyKeeper::on_finish(const Outcome& outcome) {
  reply_.outcome = outcome;
  done_.set_value(std::move(reply_));
}

void ReplyKeeper::replace_drafts(std::vector<Token>& drafts) {
  if (fed_depth_ == 0) return;
  const auto rest = std::span(fed_).subspan(std::min(reply_.tokens.size(), fed_.size()));
  drafts.assign(rest.begin(), rest.begin() + std::min<ptrdiff_t>(fed_depth_, std::ssize(rest)));
  const int spoiled = fed_windows_++ % (fed_depth_ + 1);
  if (spoiled < std::ssize(drafts)) drafts[spoiled] += drafts[spoiled] > 0 ? -1 : 1;
}

std::vector<KeptReply> run_together(Engine& engine, std::vector<Request> requests) {
  std::vector<std::shared_ptr<ReplyKeeper>> keepers;
  for (Request& request : requests) {
    if (!request.watcher) request.watcher = std::make_shared<ReplyKeeper>();
    keepers.push_back(std::static_pointer_cast<ReplyKeeper>(request.watcher));
  }
  engine.submit(std::move(requests));
  std::vector<KeptReply> replies(keepers.size());
  std::ranges::transform(keepers, replies.begin(), &ReplyKeeper::take);
  return replies;
}

KeptReply run_alone(Engine& engine, Request request) { return run_together(engine, {std::move(request)}).front(); }

std::vector<Token> random_tokens(int count, int vocabulary, uint64_t seed) {
  std::vector<Token> tokens(count);
  for (int position = 0; position < count; ++position) {
    tokens[position] = static_cast<Token>(position_key(seed, position) % vocabulary);
  }
  return tokens;
}

PicturePtr random_picture(ImageSize size, int frames, uint64_t seed) {
  std::vector<Image> images(frames, Image(size));
  for (int index = 0; Image & image : images) {
    for (uint8_t& byte : image.rgb) byte = static_cast<uint8_t>(position_key(seed, index++));
  }
  return make_picture(std::move(images));
}

}  // namespace lockstep
