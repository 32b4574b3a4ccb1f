// The machine's steps outside values: in prose, and in the markup of calls. A tag in prose opens a call where the
// reader of replies would take it for one.
#include <algorithm>

#include "text/grammar/match/machine.h"
#include "text/reply/call_scanner.h"
#include "text/tags.h"

namespace lockstep::grammar {

void Machine::start_reply() {
  const ReplyRule& reply = program_.reply;
  if (reply.has_prose) return keep({.phase = Phase::kProse});
  if (reply.json_answer != kNone) keep({.phase = Phase::kBeforeValue});
  if (reply.plain_answer != kNone) call_bare({.phase = Phase::kInValue}, reply.plain_answer);
  if (reply.call_heads != kNone) keep({.phase = Phase::kOpeningTag});
}

bool Machine::may_end(std::span<const Thread> threads) {
  return std::ranges::any_of(threads, [](const Thread& thread) {
    return thread.kind == Kind::kReply && (is_in_prose(thread) || thread.phase == Phase::kAfterValue ||
                                           thread.phase == Phase::kAfterCall || thread.phase == Phase::kEnded);
  });
}

void Machine::step_reply(Thread& thread, uint8_t byte) {
  const ReplyRule& reply = program_.reply;
  if (is_in_prose(thread)) return step_prose(thread, byte);
  if (thread.phase == Phase::kOpeningTag) {
    if (ends_tag(thread, kToolCallOpen, byte)) call_head({}, false);
  } else if (thread.phase == Phase::kClosingTag) {
    if (ends_tag(thread, reply.call_form == CallForm::kXml ? "\n</tool_call>" : "}\n</tool_call>", byte)) end_call();
  } else if (thread.phase == Phase::kBeforeArguments) {
    call_json({.phase = Phase::kInArguments}, thread.node, kNone, byte);
  } else if (thread.phase != Phase::kEnded && thread.gap.take(byte, 0)) {
    keep(thread);
  } else if (thread.phase == Phase::kBeforeValue) {
    call_json({.phase = Phase::kInValue}, reply.json_answer, kNone, byte);
  } else if (thread.phase == Phase::kAfterCall) {
    step_thread({.phase = Phase::kOpeningTag}, byte);
  }
}

void Machine::resume_reply(Thread thread, const Choice::Entry* entry) {
  if (thread.phase == Phase::kInValue) {
    keep({.phase = program_.reply.json_answer != kNone ? Phase::kAfterValue : Phase::kEnded});
  } else if (thread.phase == Phase::kInKey) {
    thread.node = entry->node;
    call_arguments(thread);
  } else if (thread.marks == 0) {
    keep({.phase = Phase::kClosingTag});
  } else {
    end_call();
  }
}

void Machine::call_head(Thread thread, bool takes_byte) {
  thread.phase = Phase::kInKey;
  calls_.push_back(
      {callee(thread, {Option::Kind::kChoice, program_.reply.call_heads}, takes_byte), takes_byte, thread});
}

void Machine::call_arguments(Thread thread) {
  const bool in_tags = program_.reply.call_form == CallForm::kXml;
  thread.phase = in_tags ? Phase::kInArguments : Phase::kBeforeArguments;
  in_tags ? call_bare(thread, thread.node) : keep(thread);
}

void Machine::end_call() {
  const ReplyRule& reply = program_.reply;
  if (reply.single_call) return keep({.phase = Phase::kEnded});
  keep({.phase = reply.has_prose ? Phase::kProse : Phase::kAfterCall, .start = static_cast<int>(text_.size())});
}

// From the last bracket that is near enough to start a tag, or nothing.
std::string_view Machine::last_tag(const Thread& prose) const {
  constexpr int kLongestTag = 300;
  const std::string_view tail = since(std::max(prose.start, static_cast<int>(text_.size()) - kLongestTag));
  return tail.substr(std::min(tail.rfind('<'), tail.size()));
}

bool Machine::may_be_in_tag(const Thread& prose) {
  if (prose.phase == Phase::kAfterMention) return true;
  effort_.spend(30);
  const std::string_view tag = last_tag(prose);
  const auto function = program_.reply.function_tags.lower_bound(tag);
  const bool starts_function = function != program_.reply.function_tags.end() && function->first.starts_with(tag);
  return !tag.empty() && (starts_function || kToolCallOpen.starts_with(tag));
}

void Machine::step_prose(Thread& thread, uint8_t byte) {
  if (thread.phase == Phase::kAfterMention) {
    if (byte == '\n' && thread.node == kNone) return call_head({}, true);
    if (byte == '\n') return call_arguments({.marks = 1, .node = thread.node});
    if (byte == '<' || byte == '{') return;
    if (byte > ' ') thread = {.phase = Phase::kProse, .start = thread.start};
    return keep(thread);
  }
  if (byte != '>' || program_.reply.call_heads == kNone) return keep(thread);
  const std::string_view tag = last_tag(thread);
  const auto function = program_.reply.function_tags.find(tag);
  if (tag != kToolCallOpen && function == program_.reply.function_tags.end()) return keep(thread);

  const std::string_view before = since(thread.start).substr(0, since(thread.start).size() - tag.size());
  effort_.spend(3 * before.size());
  CodeTracker code;
  code.push(before);
  const bool starts_line = !code.in_code() && (before.empty() || before.ends_with('\n'));
  if (tag == kToolCallOpen ? code.in_code() : !starts_line) return keep(thread);
  if (tag == kToolCallOpen && starts_line) return call_head({}, false);
  thread.phase = Phase::kAfterMention;
  if (tag != kToolCallOpen) thread.node = function->second;
  keep(thread);
}

}  // namespace lockstep::grammar
