// Steps, calls and returns.
#include "text/grammar/match/machine.h"

#include <algorithm>
#include <tuple>

#include "text/grammar/schema/exact_json.h"

namespace lockstep::grammar {
namespace {

constexpr size_t kMostFrames = 1 << 20;

bool may_start_json(const Program& program, Option option, uint8_t byte) {
  const bool starts_number = byte == '-' || (byte >= '0' && byte <= '9');
  switch (option.kind) {
    case Option::Kind::kChoice:
      if (!program.choices[option.rule].quoted) return starts_number || byte == 't' || byte == 'f' || byte == 'n';
      [[fallthrough]];
    case Option::Kind::kText:
      return byte == '"';
    case Option::Kind::kNumber:
      return starts_number;
    case Option::Kind::kArray:
      return byte == '[';
    case Option::Kind::kObject:
      break;
  }
  return byte == '{';
}

}  // namespace

Threads Machine::start() {
  Threads threads;
  to_ = &threads;
  start_reply();
  finish_step();
  to_ = nullptr;
  return threads;
}

void Machine::step(std::span<const Thread> from, uint8_t byte, Threads& to) {
  effort_.spend(5 + 10 * from.size());
  text_ += static_cast<char>(byte);
  to.clear();
  to_ = &to;
  calls_.clear();
  for (const Thread& thread : from) step_thread(thread, byte);
  finish_step();
}

void Machine::finish_step() {
  while (!calls_.empty()) make_calls();
  if (to_->size() < 2) return;
  effort_.spend(20 * to_->size());
  std::ranges::sort(*to_);
  to_->erase(std::ranges::unique(*to_).begin(), to_->end());
}

void Machine::step_thread(Thread thread, uint8_t byte) {
  switch (thread.kind) {
    case Kind::kChoice:
      return step_choice(thread, byte);
    case Kind::kText:
      return step_text(thread, byte);
    case Kind::kNumber:
      return step_number(thread, byte);
    case Kind::kArray:
    case Kind::kObject:
      return step_container(thread, byte);
    case Kind::kTags:
      return step_tags(thread, byte);
    case Kind::kReply:
      return step_reply(thread, byte);
  }
}

Runner& Machine::runner(const TextRule& rule) {
  return runners_.try_emplace(&rule.language(), rule.language(), effort_).first->second;
}

Thread Machine::callee(const Thread& caller, Option option, bool takes_byte) {
  Thread thread{.is_compared = caller.is_compared,
                .rule = option.rule,
                .start = static_cast<int>(text_.size()) - (takes_byte ? 1 : 0),
                .depth = caller.depth + 1};
  bool has_opener = true;
  switch (option.kind) {
    case Option::Kind::kChoice:
      thread.kind = Kind::kChoice;
      thread.end = static_cast<int>(program_.choices[option.rule].entries.size());
      has_opener = program_.choices[option.rule].quoted;
      break;
    case Option::Kind::kText:
      thread.kind = Kind::kText;
      thread.state = runner(*program_.texts[option.rule].rule).start();
      has_opener = program_.texts[option.rule].spelling == Spelling::kJson;
      break;
    case Option::Kind::kNumber:
      thread.kind = Kind::kNumber;
      has_opener = false;
      break;
    case Option::Kind::kArray:
      thread.kind = Kind::kArray;
      break;
    case Option::Kind::kObject:
      has_opener = !program_.objects[option.rule].in_tags;
      thread.kind = has_opener ? Kind::kObject : Kind::kTags;
      break;
  }
  thread.phase = has_opener ? Phase::kUnopened : Phase::kOpen;
  return thread;
}

void Machine::call_json(const Thread& caller, int node, int container, uint8_t byte) {
  effort_.spend(program_.nodes[node].options.size());
  for (const Option option : program_.nodes[node].options) {
    if (!may_start_json(program_, option, byte)) continue;
    Thread value = callee(caller, option, true);
    value.container = container;
    value.is_compared = value.is_compared || container != kNone;
    calls_.push_back({value, true, caller});
  }
}

void Machine::call_bare(const Thread& caller, int node) {
  for (const Option option : program_.nodes[node].options) {
    calls_.push_back({callee(caller, option, false), false, caller});
  }
}

void Machine::make_calls() {
  std::vector<Call>& calls = calls_in_hand_;
  calls.swap(calls_);
  calls_.clear();
  effort_.spend(50 * calls.size());
  if (frames_.size() + calls.size() > kMostFrames) throw TooMuchWork("it has too many ways to read the reply");
  std::ranges::sort(calls, {}, [](const Call& call) { return std::tie(call.callee, call.caller); });
  int callers = kNone;
  for (size_t index = 0; index < calls.size(); ++index) {
    const Call& call = calls[index];
    const bool is_last = index + 1 == calls.size() || calls[index + 1].callee != call.callee;
    if (!is_last && calls[index + 1].caller == call.caller) continue;
    frames_.push_back({call.caller, callers, ++frames_made_});
    callers = static_cast<int>(frames_.size()) - 1;
    if (!is_last) continue;
    Thread thread = call.callee;
    thread.callers = std::exchange(callers, kNone);
    if (call.takes_byte) {
      step_thread(thread, text_.back());
    } else if (thread.kind == Kind::kTags) {
      await_tag(thread);
    } else if (thread.phase == Phase::kUnopened) {
      keep(thread);
    } else {
      settle_scalar(thread);
    }
  }
}

void Machine::give_back(const Thread& thread, const Choice::Entry* entry) {
  for (int frame = thread.callers; frame != kNone; frame = frames_[frame].next) {
    effort_.spend(10);
    const Thread& caller = frames_[frame].caller;
    if (caller.kind == Kind::kReply) {
      resume_reply(caller, entry);
    } else {
      resume_container(caller, entry);
    }
  }
}

bool Machine::ends_tag(Thread& thread, std::string_view tag, uint8_t byte) {
  if (static_cast<uint8_t>(tag[thread.state]) != byte) return false;
  if (++thread.state < std::ssize(tag)) {
    keep(thread);
    return false;
  }
  thread.state = 0;
  return true;
}

std::string Machine::identity_of_json(std::string_view json) {
  effort_.spend(200 + 10 * json.size());
  return identity_of(parse_exact(json, kDeepestValue));
}

bool Machine::is_unsettled(const Thread& thread) {
  if (is_in_prose(thread)) return may_be_in_tag(thread);
  if (thread.container == kNone || program_.texts[thread.rule].rule->is_endless()) return false;
  return members_.has_one_starting(thread.container, identity_so_far(thread));
}

}  // namespace lockstep::grammar
