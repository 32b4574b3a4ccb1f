// Follows a program through a text, a byte at a time and along every reading at once. Threads that start one rule at
// one byte are one thread with a list of callers, so nested unions do not multiply. A value that may end, such as a
// number, returns to its callers at once and also goes on. Every thread that is kept can be led to an end.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "text/grammar/match/members.h"
#include "text/grammar/match/thread.h"

namespace lockstep::grammar {

inline constexpr int kDeepestValue = 256;

class Machine {
 public:
  // How far the text and what follows from it have come. Threads are valid at the mark that was taken with them.
  struct Mark {
    size_t text = 0;
    size_t frames = 0;
    size_t members = 0;
  };

  // Both must outlive the machine.
  Machine(const Program& program, Effort& effort) : program_(program), effort_(effort) {}

  Threads start();
  // Adds a byte to the text, and overwrites `to`.
  void step(std::span<const Thread> from, uint8_t byte, Threads& to);
  [[nodiscard]] Mark mark() const { return {text_.size(), frames_.size(), members_.size()}; }
  // To an earlier mark. After an exception, too.
  void restore(const Mark& mark) {
    text_.resize(mark.text);
    frames_.resize(mark.frames);
    members_.shrink(mark.members);
  }

  static bool may_end(std::span<const Thread> threads);
  static bool is_in_text(const Thread& thread) { return thread.kind == Kind::kText && thread.phase == Phase::kOpen; }
  static bool is_in_prose(const Thread& thread) {
    return thread.phase == Phase::kProse || thread.phase == Phase::kAfterMention;
  }
  // In a text or in prose: whether what has been written forbids some bytes that the rule alone would allow.
  bool is_unsettled(const Thread& thread);

  [[nodiscard]] const Program& program() const { return program_; }
  [[nodiscard]] const Members& members() const { return members_; }
  // No other frame has had this number, though it may have had the same index.
  [[nodiscard]] uint64_t serial(int frame) const { return frame == kNone ? 0 : frames_[frame].serial; }
  Runner& runner(const TextRule& rule);

 private:
  using Kind = Thread::Kind;
  using Phase = Thread::Phase;

  struct Frame {
    Thread caller;
    int next;
    uint64_t serial;
  };
  struct Call {
    Thread callee;
    bool takes_byte;  // the last of the text
    Thread caller;
  };

  // machine.cpp
  void step_thread(Thread thread, uint8_t byte);
  void keep(const Thread& thread) { to_->push_back(thread); }
  Thread callee(const Thread& caller, Option option, bool takes_byte);
  void call_json(const Thread& caller, int node, int container, uint8_t byte);
  void call_bare(const Thread& caller, int node);
  void make_calls();
  void finish_step();
  void give_back(const Thread& thread, const Choice::Entry* entry = nullptr);
  // Takes the next byte of a tag. True at its end; until then the thread is kept.
  bool ends_tag(Thread& thread, std::string_view tag, uint8_t byte);
  [[nodiscard]] std::string_view since(int start) const { return std::string_view(text_).substr(start); }
  std::string identity_of_json(std::string_view json);

  // scalars.cpp
  bool lives(const Thread& thread);
  void settle_scalar(const Thread& thread);
  void step_choice(Thread& thread, uint8_t byte);
  bool is_free(const Thread& thread, const Choice::Entry& entry);
  bool narrow(Thread& thread, CharRange next);
  bool choice_lives(const Thread& thread);
  void step_text(Thread& thread, uint8_t byte);
  std::string identity_so_far(const Thread& thread);
  bool text_lives(const Thread& thread);
  bool has_new_end(const Thread& thread, std::string& identity, int state, int count, CharRange next);
  NumberRule::Progress number_progress(const Thread& thread);
  void step_number(const Thread& thread, uint8_t byte);

  // containers.cpp
  void step_container(Thread& thread, uint8_t byte);
  void close(const Thread& thread);
  template <typename Visit>
  void each_item(const Thread& array, Visit visit);
  void step_array(Thread& thread, uint8_t byte);
  template <typename Visit>
  void each_key(const Thread& object, bool takes_byte, Visit visit);
  bool has_key(const Thread& object);
  void call_keys(Thread object, bool takes_byte);
  [[nodiscard]] bool is_complete(const Thread& object) const;
  void step_object(Thread& thread, uint8_t byte);
  void await_tag(Thread thread);
  void step_tags(Thread& thread, uint8_t byte);
  void resume_container(Thread thread, const Choice::Entry* entry);

  // reply.cpp
  void start_reply();
  void step_reply(Thread& thread, uint8_t byte);
  void resume_reply(Thread thread, const Choice::Entry* entry);
  void call_head(Thread thread, bool takes_byte);
  void call_arguments(Thread thread);
  void end_call();
  void step_prose(Thread& thread, uint8_t byte);
  [[nodiscard]] std::string_view last_tag(const Thread& prose) const;
  bool may_be_in_tag(const Thread& prose);

  const Program& program_;
  Effort& effort_;
  std::string text_;
  std::vector<Frame> frames_;
  uint64_t frames_made_ = 0;
  Members members_;
  std::unordered_map<const Language*, Runner> runners_;

  // During a step
  Threads* to_ = nullptr;
  std::vector<Call> calls_;
  std::vector<Call> calls_in_hand_;
};

}  // namespace lockstep::grammar
