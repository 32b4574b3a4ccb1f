// The machine's steps in arrays, in objects, and in the <parameter> tags of a call.
#include <algorithm>

#include "text/grammar/match/machine.h"
#include "text/grammar/schema/exact_json.h"
#include "text/tags.h"

namespace lockstep::grammar {

void Machine::step_container(Thread& thread, uint8_t byte) {
  if (thread.phase == Phase::kUnopened) {
    thread.phase = Phase::kOpen;
    if ((thread.kind == Kind::kArray ? byte == '[' : byte == '{') && thread.depth <= kDeepestValue) keep(thread);
    return;
  }
  if (thread.gap.take(byte, thread.depth)) return keep(thread);
  thread.gap = {};
  thread.kind == Kind::kArray ? step_array(thread, byte) : step_object(thread, byte);
}

void Machine::close(const Thread& thread) {
  if (thread.container != kNone && members_.has(thread.container, identity_of_json(since(thread.start)))) return;
  give_back(thread);
}

// Gives the node of each kind of item that may come next, and the array as it is while that is read.
template <typename Visit>
void Machine::each_item(const Thread& array, Visit visit) {
  const ArrayRule& rule = program_.arrays[array.rule];
  if (array.count >= rule.count.most) return;
  Thread next = array;
  next.phase = Phase::kInValue;
  next.member_start = static_cast<int>(text_.size()) - 1;
  ++next.count;
  if (array.count < std::ssize(rule.prefix)) return visit(rule.prefix[array.count], next);
  if (rule.item != kNone && rule.count.most - next.count >= rule.matches.least - next.marks) visit(rule.item, next);
  if (rule.match == kNone || next.marks == rule.matches.most) return;
  if (rule.matches.most != kUnbounded || next.marks < rule.matches.least) ++next.marks;
  visit(rule.match, next);
}

void Machine::step_array(Thread& thread, uint8_t byte) {
  const ArrayRule& rule = program_.arrays[thread.rule];
  const int container = rule.unique ? thread.start : kNone;
  if (byte == ']') {
    const bool is_enough = thread.count >= rule.count.least && thread.marks >= rule.matches.least;
    if (is_enough && thread.phase != Phase::kAfterComma) close(thread);
  } else if (thread.phase != Phase::kAfterValue) {
    each_item(thread, [&](int node, const Thread& caller) { call_json(caller, node, container, byte); });
  } else if (byte == ',') {
    const std::string_view item = since(thread.member_start);
    if (rule.unique) members_.add(container, identity_of_json(item.substr(0, item.size() - 1)));
    bool has_item = false;
    each_item(thread, [&](int node, const Thread& caller) {
      has_item = has_item || !rule.unique || std::ranges::any_of(program_.nodes[node].options, [&](Option option) {
                   Thread value = callee(caller, option, false);
                   value.container = container;
                   return lives(value);
                 });
    });
    thread.phase = Phase::kAfterComma;
    if (has_item) keep(thread);
  }
}

// Gives a thread for each kind of key that may come next, and the node of its value unless the key's entry has it.
template <typename Visit>
void Machine::each_key(const Thread& object, bool takes_byte, Visit visit) {
  const ObjectRule& rule = program_.objects[object.rule];
  if (object.count >= rule.count.most) return;
  const auto key_for = [&](Option option) {
    Thread key = callee(object, option, takes_byte);
    key.container = object.start;
    key.is_compared = true;
    return key;
  };
  Thread named = key_for({Option::Kind::kChoice, rule.names});
  named.only_required = rule.count.most - object.count <= rule.required - object.marks;
  visit(named, kNone);
  if (named.only_required) return;
  for (const auto& [text, node] : rule.others) {
    Thread other = key_for({Option::Kind::kText, text});
    other.object = object.rule;
    visit(other, node);
  }
}

bool Machine::has_key(const Thread& object) {
  bool found = false;
  each_key(object, false, [&](const Thread& key, int /*node*/) { found = found || lives(key); });
  return found;
}

void Machine::call_keys(Thread object, bool takes_byte) {
  object.phase = Phase::kInKey;
  object.member_start = static_cast<int>(text_.size()) - (takes_byte ? 1 : 0);
  each_key(object, takes_byte, [&](const Thread& key, int node) {
    calls_.push_back({key, takes_byte, object});
    calls_.back().caller.node = node;
  });
}

bool Machine::is_complete(const Thread& object) const {
  const ObjectRule& rule = program_.objects[object.rule];
  return object.marks == rule.required && object.count >= rule.count.least;
}

void Machine::step_object(Thread& thread, uint8_t byte) {
  const Phase phase = thread.phase;
  if (phase == Phase::kBeforeValue) {
    thread.phase = Phase::kInValue;
    const int node = std::exchange(thread.node, kNone);
    call_json(thread, node, kNone, byte);
  } else if (phase == Phase::kAfterKey) {
    if (byte != ':') return;
    const std::string_view key = since(thread.member_start);
    members_.add(thread.start, identity_of_json(key.substr(0, key.size() - 1)));
    thread.phase = Phase::kBeforeValue;
    keep(thread);
  } else if (byte == '}') {
    if (phase != Phase::kAfterComma && is_complete(thread)) close(thread);
  } else if (phase == Phase::kAfterValue) {
    thread.phase = Phase::kAfterComma;
    if (byte == ',' && has_key(thread)) keep(thread);
  } else if (byte == '"') {
    call_keys(thread, true);
  }
}

void Machine::await_tag(Thread thread) {
  thread.phase = Phase::kOpeningTag;
  if (has_key(thread)) keep(thread);
  thread.phase = Phase::kClosingTag;
  if (is_complete(thread)) keep(thread);
}

void Machine::step_tags(Thread& thread, uint8_t byte) {
  if (thread.phase == Phase::kOpeningTag) {
    if (ends_tag(thread, kParameterOpen, byte)) call_keys(thread, false);
  } else if (thread.phase == Phase::kClosingTag) {
    if (ends_tag(thread, kFunctionClose, byte)) give_back(thread);
  } else if (thread.phase == Phase::kAfterValue) {
    if (ends_tag(thread, kParameterEnd, byte)) await_tag(thread);
  } else if (byte == '\n') {
    const std::string_view key = since(thread.member_start);
    members_.add(thread.start, string_identity(key.substr(0, key.size() - 2)));
    thread.phase = Phase::kInValue;
    thread.member_start = static_cast<int>(text_.size());
    const int node = std::exchange(thread.node, kNone);
    call_bare(thread, node);
  }
}

void Machine::resume_container(Thread thread, const Choice::Entry* entry) {
  if (thread.phase == Phase::kInKey) {
    thread.phase = Phase::kAfterKey;
    ++thread.count;
    if (entry != nullptr) thread.node = entry->node;
    if (entry != nullptr && entry->required) ++thread.marks;
    return keep(thread);
  }
  thread.phase = Phase::kAfterValue;
  keep(thread);
  // An empty value may go without a line of its own.
  thread.state = 1;
  if (thread.kind == Kind::kTags && thread.member_start == std::ssize(text_)) keep(thread);
}

}  // namespace lockstep::grammar
