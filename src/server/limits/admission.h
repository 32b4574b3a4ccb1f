#pragma once

#include <cstddef>

#include "server/api/dialect.h"

namespace lockstep {

// A job's claim on the queue and on memory, from its arrival until it has been answered. Its replies go to the engine
// a few at a time, so that what each holds there is multiplied by the lanes and not by their number, and later
// requests queue behind those few only.
class Admission {
 public:
  // Throws an ApiError: 429 if there is no room now, 400 if there never will be.
  Admission(const Call& call, const Job& job);
  Admission(const Admission&) = delete;
  Admission& operator=(const Admission&) = delete;
  ~Admission();

  // How many more replies are to be given to the engine now.
  size_t release_replies();
  // Counts what a reply has gained. Throws an ApiError once the job holds more than a request may.
  void count_tokens(size_t tokens);
  // The choice has been told in full. If it is one of a stream's many, what is no longer needed is dropped.
  void finish(Choice& choice);

 private:
  [[nodiscard]] size_t route_bytes() const;
  [[nodiscard]] size_t score_bytes() const;
  [[nodiscard]] size_t echo_bytes(const Call& call, const ChatPrompt& prompt) const;
  void check_size() const;
  void join_queue();

  Service& service_;
  const Job& job_;
  const size_t replies_;
  size_t window_ = 1;  // the most that are in the engine at once
  size_t released_ = 0;
  size_t finished_ = 0;
  size_t held_bytes_ = 0;
  MemoryBudget::Share memory_;
};

}  // namespace lockstep
