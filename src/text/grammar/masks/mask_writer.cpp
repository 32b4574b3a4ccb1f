#include "text/grammar/masks/mask_writer.h"

#include <algorithm>

namespace lockstep::grammar {

MaskWriter::MaskWriter(Machine& machine, const Vocabulary& vocabulary, TextMasks& texts, Effort& effort)
    : machine_(machine), vocabulary_(vocabulary), texts_(texts), effort_(effort) {}

TextPlace MaskWriter::place_of(const Thread& thread) {
  const TextUse& text = machine_.program().texts[thread.rule];
  return {text, machine_.runner(*text.rule), thread};
}

bool MaskWriter::knows_texts(const Threads& threads) {
  return std::ranges::all_of(
      threads, [&](const Thread& thread) { return !Machine::is_in_text(thread) || texts_.has(place_of(thread)); });
}

// Empty unless the threads are in a text whose characters, and how many they are, do not bear on the mask.
MaskWriter::Situation MaskWriter::situation_of(const Threads& threads) {
  if (std::ranges::none_of(threads, Machine::is_in_text)) return {};
  Situation situation;
  for (Thread thread : threads) {
    if (Machine::is_in_text(thread) && !thread.is_compared) {
      const TextPlace place = place_of(thread);
      const TextRule& rule = *place.text.rule;
      const int reach = vocabulary_.trie.longest + rule.language().farthest;
      if (rule.length().most - thread.count > reach) thread.count = std::min(thread.count, rule.length().least);
    } else if (thread.kind != Thread::Kind::kTags && thread.phase != Thread::Phase::kEnded) {
      return {};
    }
    situation.emplace_back(thread, machine_.serial(thread.callers));
  }
  return situation;
}

void MaskWriter::write(const Threads& threads, std::span<uint32_t> mask) {
  Situation situation = situation_of(threads);
  if (!situation.empty() && situation == last_situation_) {
    std::ranges::copy(last_mask_, mask.begin());
    return;
  }
  std::ranges::fill(mask, 0);
  Threads others;
  for (const Thread& thread : threads) {
    if (Machine::is_in_text(thread) || Machine::is_in_prose(thread)) {
      add_text_or_prose(thread, mask);
    } else {
      others.push_back(thread);
    }
  }
  if (!others.empty()) walk(others, vocabulary_.trie, mask, false);
  if (machine_.program().reply.call_heads == kNone) {
    for (const Token token : vocabulary_.special_tags) forbid(mask, token);
  }
  if (Machine::may_end(threads)) {
    for (const Token token : vocabulary_.end_tokens) allow(mask, token);
  }
  if (situation.empty()) return;
  last_situation_ = std::move(situation);
  last_mask_.assign(mask.begin(), mask.end());
}

void MaskWriter::add_text_or_prose(const Thread& thread, std::span<uint32_t> mask) {
  const std::span alone(&thread, 1);
  const bool is_unsettled = machine_.is_unsettled(thread);
  if (Machine::is_in_prose(thread)) {
    own_ = vocabulary_.with_text;
    for (const TokenTrie::Node& node : vocabulary_.holding_tags.nodes) {
      if (node.token >= 0) forbid(own_, node.token);
    }
    walk(alone, vocabulary_.holding_tags, own_, false);
  } else {
    const TextPlace place = place_of(thread);
    const std::shared_ptr<const TextMask> known = texts_.get(place, effort_);
    walk(alone, known->exits, mask, false);
    if (!is_unsettled) return known->add_to(mask, place);
    own_.assign(mask.size(), 0);
    known->add_to(own_, place);
  }
  if (is_unsettled) walk(alone, vocabulary_.trie, own_, true);
  for (size_t word = 0; word < own_.size(); ++word) mask[word] |= own_[word];
}

void MaskWriter::walk(std::span<const Thread> threads, const TokenTrie& trie, std::span<uint32_t> mask, bool corrects) {
  path_.resize(std::max<size_t>(path_.size(), trie.longest + 1));
  marks_.resize(path_.size());
  path_[0].assign(threads.begin(), threads.end());
  marks_[0] = machine_.mark();
  const auto has_settled = [&](const Thread& thread) {
    const bool is_same = thread.kind == threads[0].kind && thread.start == threads[0].start;
    return is_same && (Machine::is_in_text(thread) || Machine::is_in_prose(thread)) && !machine_.is_unsettled(thread);
  };
  for (int index = 0; index < std::ssize(trie.nodes);) {
    const TokenTrie::Node& node = trie.nodes[index];
    Threads& next = path_[node.depth];
    machine_.restore(marks_[node.depth - 1]);
    machine_.step(path_[node.depth - 1], node.byte, next);
    if (next.empty()) {
      if (corrects) effort_.spend(node.end - index);
      for (; corrects && index < node.end; ++index) {
        if (trie.nodes[index].token >= 0) forbid(mask, trie.nodes[index].token);
      }
      index = node.end;
      continue;
    }
    marks_[node.depth] = machine_.mark();
    if (node.token >= 0) allow(mask, node.token);
    index = corrects && std::ranges::any_of(next, has_settled) ? node.end : index + 1;
  }
  machine_.restore(marks_[0]);
}

}  // namespace lockstep::grammar
