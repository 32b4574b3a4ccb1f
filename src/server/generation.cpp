#include "server/generation.h"

#include <algorithm>

#include "base/fingerprint.h"
#include "server/limits/admission.h"
#include "server/reply_watcher.h"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kBeatInterval(10);
constexpr size_t kCallIdDigits = 24;

Ending ending_of(const Choice& choice, bool at_stop_string) {
  if (at_stop_string) return Ending::kStopString;
  if (choice.outcome.finish == Finish::kLength) return Ending::kLength;
  if (choice.outcome.finish == Finish::kAborted) return Ending::kAborted;
  // A call that the model itself left unfinished is nothing to act on.
  const bool called =
      std::ranges::any_of(choice.parts, [](const Part& part) { return part.kind == Part::Kind::kCall && !part.cut; });
  return called ? Ending::kToolCalls : Ending::kEndToken;
}

// The masks should have made this impossible, but the reader of replies has a say in what a client gets.
void check_against_schemas(const Grammar& grammar, const Choice& choice) {
  if (choice.ending != Ending::kEndToken && choice.ending != Ending::kToolCalls) return;
  std::string answer;
  std::vector<ToolCall> calls;
  for (const Part& part : choice.parts) {
    if (part.kind == Part::Kind::kContent) answer += part.text;
    if (part.kind == Part::Kind::kCall && !part.cut) calls.push_back({.name = part.name, .arguments = part.text});
  }
  if (const std::optional<std::string> fault = misfit(grammar, answer, calls))
    throw ApiError(500, *fault).logged_as("a reply did not fit its schema");
}

// A job from its submission to its end.
class Generation {
 public:
  Generation(const Call& call, Dialect& dialect)
      : call_(call), dialect_(dialect), job_(dialect.job()), mailbox_(std::make_shared<Mailbox>(call.service.ringer)) {}
  Generation(const Generation&) = delete;
  Generation& operator=(const Generation&) = delete;
  ~Generation() { *cancelled_ = true; }

  void submit() {
    admission_.emplace(call_, job_);
    // Each key has a prompt cache of its own. A digest is also short, however long the salt that the cache must keep.
    cache_salt_ = sha256_hex(call_.caller + job_.cache_epoch + job_.settings.cache_salt);
    for (size_t prompt = 0; prompt < job_.prompts.size(); ++prompt) {
      for (int i = 0; i < job_.choices; ++i) {
        choices_.push_back({.index = choices_.size(),
                            .prompt = prompt,
                            .seed = job_.settings.sampling.seed + static_cast<uint64_t>(i)});
      }
    }
    part_open_.resize(choices_.size());
    is_started_.resize(choices_.size());
    unfinished_ = choices_.size();
    if (choices_.size() > 1) family_ = ++call_.service.families;
    feed_engine();
  }

  // Throws an ApiError if the engine fails a choice.
  void follow(Responder& responder) {
    Clock::time_point beat_at = Clock::now() + kBeatInterval;
    while (unfinished_ > 0) {
      const auto left = std::chrono::ceil<std::chrono::milliseconds>(beat_at - Clock::now());
      responder.wait(mailbox_->bell(), std::max(left, std::chrono::milliseconds(0)));
      for (Update& update : mailbox_->take()) apply(update);
      feed_engine();
      if (job_.stream && unfinished_ == 0) dialect_.close(choices_);
      std::string events = dialect_.take_events();
      if (events.empty() && Clock::now() < beat_at) continue;
      if (events.empty() && job_.stream) {
        dialect_.beat();
        events = dialect_.take_events();
      }
      if (job_.stream) responder.write(events);
      beat_at = Clock::now() + kBeatInterval;
    }
  }

  [[nodiscard]] const std::vector<Choice>& choices() const { return choices_; }

  void log(int status, std::string_view note = {}) const {
    log_request(call_.service.options.log, call_.request, status, usage_of(job_, choices_), note);
  }

 private:
  void feed_engine() {
    std::vector<Request> requests;
    for (size_t count = admission_->release_replies(); count > 0; --count) {
      requests.push_back(request_for(choices_[submitted_++]));
    }
    if (!requests.empty()) call_.service.engine.submit(std::move(requests));
  }

  [[nodiscard]] Request request_for(const Choice& choice) const {
    auto watcher = std::make_shared<ReplyWatcher>(call_.service, job_, choice.index, call_.request.arrival, mailbox_);
    Request request = job_.settings;
    request.prompt = job_.prompts[choice.prompt].tokens;
    request.pictures = job_.prompts[choice.prompt].pictures;
    request.boundaries = job_.prompts[choice.prompt].boundaries;
    request.sampling.seed = choice.seed;
    request.cache_salt = cache_salt_;
    request.family = family_;
    request.is_aborted = is_aborted_;
    request.logprobs = job_.logprobs;
    request.constrained = watcher->guided();
    if (job_.grammar) request.min_tokens = 0;  // the guide keeps it, and knows when the answer cannot go on
    request.watcher = std::move(watcher);
    request.cancelled = cancelled_;
    return request;
  }

  void apply(Update& update) {
    Choice& choice = choices_[update.choice];
    // One that is aborted in the queue never had a lane, and its stream must still open.
    if (update.outcome && update.outcome->finish == Finish::kAborted && !is_started_[choice.index])
      update.cached_tokens = update.cached_tokens.value_or(0);
    if (update.cached_tokens) {
      is_started_[choice.index] = true;
      choice.cached_tokens = *update.cached_tokens;
      if (job_.stream) dialect_.start(choice);
    }
    if (update.outcome && update.outcome->finish == Finish::kError) throw ApiError(500, update.outcome->error);
    if (update.outcome && update.outcome->finish == Finish::kCancelled) throw ApiError(503, "the server is stopping");
    admission_->count_tokens(update.tokens.size());
    std::ranges::move(update.prompt_scores, std::back_inserter(choice.prompt_scores));
    std::ranges::move(update.tokens, std::back_inserter(choice.tokens));
    apply(choice, update.events);
    if (job_.stream && !update.tokens.empty()) dialect_.end_round(choice);
    if (!update.outcome) return;

    choice.outcome = std::move(*update.outcome);
    const Finish finish = choice.outcome.finish;
    is_aborted_ = is_aborted_ || finish == Finish::kAborted;
    if (part_open_[choice.index] && (finish == Finish::kLength || finish == Finish::kAborted))
      choice.parts.back().cut = true;
    close_part(choice);
    if (choice.outcome.weights.empty()) choice.outcome.weights.push_back({0, job_.weights});
    dialect_.note_weights(*choice.outcome.weights.back().version);
    choice.ending = ending_of(choice, update.stop_string.has_value());
    if (job_.grammar) check_against_schemas(*job_.grammar, choice);
    choice.stop_string = update.stop_string.value_or("");
    choice.reasoning_tokens = update.reasoning_tokens;
    choice.first_token_seconds = update.first_token_seconds;
    --unfinished_;
    if (job_.stream) dialect_.finish(choice);
    admission_->finish(choice);
  }

  // Text that was held back, such as the first bytes of a character, counts with the token that released it.
  [[nodiscard]] bool is_marked(const Choice& choice, const TokenEvent& event) const {
    return job_.mark_drafts && event.end_token > 0 && choice.tokens[event.end_token - 1].from_draft;
  }

  // Neighbours of one kind and one mark make one delta.
  void apply(Choice& choice, std::span<const TokenEvent> events) {
    using Kind = ReplyEvent::Kind;
    for (size_t i = 0; i < events.size(); ++i) {
      const ReplyEvent& event = events[i].event;
      if (event.kind == Kind::kReasoning && job_.hides_reasoning) continue;
      if (event.kind == Kind::kCallStart) {
        open_part(choice, {.kind = Part::Kind::kCall,
                           .cut = true,
                           .name = event.text,
                           .id = call_id(choice, event.call),
                           .call = event.call});
      } else if (event.kind == Kind::kCallEnd) {
        choice.parts.back().cut = false;
        close_part(choice);
      } else {
        if (event.kind != Kind::kCallArguments) {
          const Part::Kind kind = event.kind == Kind::kReasoning ? Part::Kind::kReasoning : Part::Kind::kContent;
          if (choice.parts.empty() || choice.parts.back().kind != kind) {
            open_part(choice, {.kind = kind, .first_token = events[i].first_token});
          }
        }
        std::string text = event.text;
        const bool marked = is_marked(choice, events[i]);
        const auto joins = [&](const TokenEvent& next) {
          return next.event.kind == event.kind && is_marked(choice, next) == marked;
        };
        while (i + 1 < events.size() && joins(events[i + 1])) text += events[++i].event.text;
        choice.parts.back().from_draft = marked;
        choice.parts.back().text += text;
        choice.parts.back().end_token = events[i].end_token;
        if (job_.stream) dialect_.extend_part(choice, text);
      }
    }
  }

  void open_part(Choice& choice, Part part) {
    close_part(choice);
    choice.parts.push_back(std::move(part));
    part_open_[choice.index] = true;
    if (job_.stream) dialect_.open_part(choice);
  }

  void close_part(const Choice& choice) {
    if (job_.stream && part_open_[choice.index]) dialect_.close_part(choice);
    part_open_[choice.index] = false;
  }

  // Like the rest of a reply it follows from the prompt and the seed, and no two turns of a chat share a prompt.
  [[nodiscard]] std::string call_id(const Choice& choice, int call) const {
    const std::vector<Token>& prompt = job_.prompts[choice.prompt].tokens;
    const std::string digest =
        sha256_hex({reinterpret_cast<const char*>(prompt.data()), prompt.size() * sizeof(Token)});
    return sha256_hex(fmt::format("{} {} {}", digest, choice.seed, call)).substr(0, kCallIdDigits);
  }

  const Call& call_;
  Dialect& dialect_;
  const Job& job_;
  std::shared_ptr<Mailbox> mailbox_;
  std::shared_ptr<std::atomic<bool>> cancelled_ = std::make_shared<std::atomic<bool>>(false);
  std::optional<Admission> admission_;
  std::string cache_salt_;
  uint64_t family_ = 0;
  std::vector<Choice> choices_;
  size_t submitted_ = 0;
  std::vector<bool> part_open_;
  std::vector<bool> is_started_;
  size_t unfinished_ = 0;
  bool is_aborted_ = false;  // and so are the replies that the engine has yet to be given
};

}  // namespace

void generate(const Call& call, Dialect& dialect, Responder& responder) {
  bool streaming = false;
  const auto open_stream = [&] {
    responder.open_stream();
    streaming = true;
    dialect.open();
    responder.write(dialect.take_events());
  };

  Generation generation(call, dialect);
  try {
    if (dialect.job().stream && !responder.can_stream()) call.body["stream"].refuse("is not served in a batch");
    generation.submit();
    if (dialect.job().stream) open_stream();
    generation.follow(responder);
    if (!streaming) responder.respond(200, kJsonType, dialect.whole(generation.choices()).text());
    generation.log(200);
  } catch (const ClientGone&) {
    generation.log(kClientGoneStatus);
    throw;
  } catch (const ApiError& error) {
    if (!streaming && dialect.job().stream && dialect.streams(error)) open_stream();
    if (!streaming) throw;
    dialect.abort(error);
    responder.write(dialect.take_events());
    generation.log(error.status(), error.reason());
  }
}

}  // namespace lockstep
