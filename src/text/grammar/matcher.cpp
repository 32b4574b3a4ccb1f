#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <utility>

#include "text/grammar/compiled.h"
#include "text/grammar/grammar.h"
#include "text/grammar/masks/mask_writer.h"

namespace lockstep {
namespace grammar {
namespace {

constexpr int64_t kQuickSteps = 60'000;
constexpr int64_t kMostMaskSteps = 2'000'000'000;
constexpr size_t kFewThreads = 16;
constexpr size_t kFewMembers = 64;
constexpr int kBackgroundNiceness = 5;

}  // namespace
}  // namespace grammar

class GrammarMatcher::Parts {
 public:
  explicit Parts(std::shared_ptr<const Grammar> compiled)
      : grammar_(std::move(compiled)),
        vocabulary_(grammar_->tables->vocabulary),
        machine_(grammar_->rules.program, effort_),
        writer_(machine_, vocabulary_, grammar_->tables->texts, effort_) {
    grammar::Threads threads = machine_.start();
    places_.push_back({.threads = std::move(threads), .mark = machine_.mark(), .mask = grammar_->first_mask});
  }
  Parts(const Parts&) = delete;
  Parts& operator=(const Parts&) = delete;
  ~Parts() {
    is_abandoned_ = true;
    if (background_.valid()) background_.wait();
  }

  bool accept(Token token) {
    begin(grammar::kMostMaskSteps);
    if (token < 0 || token >= vocabulary_.size || !grammar::allows(vocabulary_.with_text, token)) return false;
    Place next{.token = token};
    // Where a mask has the answer, reading is put off until it is known to be quick.
    const bool is_known = places_[here_].mask != nullptr;
    if (is_known ? !grammar::allows(*places_[here_].mask, token) : !read(catch_up(), next)) return false;
    if (here_ + 1 < places_.size() && places_[here_ + 1].token == token) {
      next.mask = std::move(places_[here_ + 1].mask);
    } else {
      places_.resize(here_ + 2);
    }
    places_[++here_] = std::move(next);
    if (!is_known) read_ = here_;
    return true;
  }

  void rollback(size_t tokens) {
    begin(grammar::kMostMaskSteps);
    if (tokens > here_) fail("expected at most {} tokens to be taken back, found {}", here_, tokens);
    here_ -= tokens;
    read_ = std::min(read_, here_);
  }

  bool may_end() {
    begin(grammar::kMostMaskSteps);
    if (places_[here_].mask) return grammar::allows(*places_[here_].mask, vocabulary_.end_tokens.at(0));
    return grammar::Machine::may_end(catch_up().threads);
  }

  void fill_mask(std::span<uint32_t> mask) {
    begin(grammar::kMostMaskSteps);
    mask = mask.first(vocabulary_.with_text.size());
    if (!places_[here_].mask) return writer_.write(catch_up().threads, mask);
    std::ranges::copy(*places_[here_].mask, mask.begin());
  }

  bool prepare_quickly() {
    begin(grammar::kQuickSteps);
    try {
      if (!places_[here_].mask && !is_light(catch_up())) keep_mask();
      return true;
    } catch (const grammar::TooMuchWork&) {
      return false;
    }
  }

  void prepare_in_background() {
    begin(grammar::kMostMaskSteps);
    effort_ = grammar::Effort(grammar::kMostMaskSteps, [this] {
      if (is_abandoned_) fail("the reply has ended");
    });
    background_ = std::async(std::launch::async, [this] {
      setpriority(PRIO_PROCESS, gettid(), getpriority(PRIO_PROCESS, 0) + grammar::kBackgroundNiceness);
      try {
        keep_mask();
      } catch (const grammar::TooMuchWork& error) {
        fail("the grammar cannot be followed any further: {}", error.what());
      }
    });
  }

  [[nodiscard]] bool is_preparing() const {
    return background_.valid() && background_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
  }

 private:
  // After a token.
  struct Place {
    Token token = 0;
    grammar::Threads threads;
    grammar::Machine::Mark mark;
    std::shared_ptr<const grammar::Mask> mask;  // if it was prepared
  };

  void begin(int64_t steps) {
    if (background_.valid()) background_.get();
    effort_ = grammar::Effort(steps);
  }

  bool read(const Place& before, Place& place) {
    const bool has_calls = grammar_->rules.program.reply.call_heads != grammar::kNone;
    if (!has_calls && vocabulary_.tokenizer.is_special(place.token)) return false;
    machine_.restore(before.mark);
    place.threads = before.threads;
    for (const char byte : vocabulary_.tokenizer.bytes(place.token)) {
      machine_.step(place.threads, byte, stepped_);
      place.threads.swap(stepped_);
    }
    place.mark = machine_.mark();
    return !place.threads.empty();
  }

  // Reads the tokens that were put off, and leaves the machine at the place that it returns.
  Place& catch_up() {
    for (; read_ < here_; ++read_) read(places_[read_], places_[read_ + 1]);
    for (; here_ > kMostRollback; --here_, --read_) places_.pop_front();
    machine_.restore(places_[here_].mark);
    return places_[here_];
  }

  // Whether its mask can be left until it is asked for, which is while the model runs.
  bool is_light(const Place& place) {
    return !grammar_->is_heavy && place.threads.size() <= grammar::kFewThreads &&
           machine_.members().most_in_one() <= grammar::kFewMembers && writer_.knows_texts(place.threads);
  }

  void keep_mask() {
    Place& place = catch_up();
    grammar::Mask mask(vocabulary_.with_text.size());
    writer_.write(place.threads, mask);
    place.mask = std::make_shared<const grammar::Mask>(std::move(mask));
  }

  std::shared_ptr<const Grammar> grammar_;
  const grammar::Vocabulary& vocabulary_;
  grammar::Effort effort_{grammar::kMostMaskSteps};
  grammar::Machine machine_;
  grammar::MaskWriter writer_;
  // Those past `here_` were taken back. They keep their masks, since drafts that are kept come again.
  std::deque<Place> places_;
  size_t here_ = 0;
  size_t read_ = 0;  // the last that has its threads
  grammar::Threads stepped_;
  std::atomic<bool> is_abandoned_ = false;
  std::future<void> background_;
};

GrammarMatcher::GrammarMatcher(std::shared_ptr<const Grammar> compiled)
    : parts_(std::make_unique<Parts>(std::move(compiled))) {}
GrammarMatcher::GrammarMatcher(GrammarMatcher&&) noexcept = default;
GrammarMatcher& GrammarMatcher::operator=(GrammarMatcher&&) noexcept = default;
GrammarMatcher::~GrammarMatcher() = default;

bool GrammarMatcher::accept(Token token) { return parts_->accept(token); }
void GrammarMatcher::rollback(int tokens) { parts_->rollback(tokens); }
bool GrammarMatcher::may_end() { return parts_->may_end(); }
void GrammarMatcher::fill_mask(std::span<uint32_t> mask) { parts_->fill_mask(mask); }
bool GrammarMatcher::prepare_quickly() { return parts_->prepare_quickly(); }
void GrammarMatcher::prepare_in_background() { parts_->prepare_in_background(); }
bool GrammarMatcher::is_preparing() const { return parts_->is_preparing(); }

}  // namespace lockstep
