#pragma once

#include <span>
#include <utility>
#include <vector>

#include "text/grammar/masks/text_masks.h"
#include "text/grammar/match/machine.h"

namespace lockstep::grammar {

// Finds the tokens that threads can take. Outside texts and prose few can be, and the machine is led down the trie of
// all tokens until it dies. Inside them it starts from a mask that is known, and tries only the tokens that leave.
class MaskWriter {
 public:
  // All must outlive the writer.
  MaskWriter(Machine& machine, const Vocabulary& vocabulary, TextMasks& texts, Effort& effort);

  // The machine must be at the threads' mark, and is left there unless this throws.
  void write(const Threads& threads, std::span<uint32_t> mask);
  // Whether `write` would find every text's mask ready.
  [[nodiscard]] bool knows_texts(const Threads& threads);

 private:
  // Threads with the serial numbers of their callers.
  using Situation = std::vector<std::pair<Thread, uint64_t>>;

  TextPlace place_of(const Thread& thread);
  Situation situation_of(const Threads& threads);
  void add_text_or_prose(const Thread& thread, std::span<uint32_t> mask);
  // Allows the tokens that the threads can take. If `corrects`, it also forbids the others, and stops where the one
  // thread has settled.
  void walk(std::span<const Thread> threads, const TokenTrie& trie, std::span<uint32_t> mask, bool corrects);

  Machine& machine_;
  const Vocabulary& vocabulary_;
  TextMasks& texts_;
  Effort& effort_;
  std::vector<Threads> path_;  // by depth
  std::vector<Machine::Mark> marks_;
  Mask own_;  // of one thread
  // In a long text, token after token has the same mask.
  Situation last_situation_;
  Mask last_mask_;
};

}  // namespace lockstep::grammar
