// OpenAI's batch format, run offline.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "server/batch/staleness.h"

namespace lockstep {

struct BatchCounts {
  size_t lines = 0;     // that are not blank
  size_t earlier = 0;   // that keep the reply of an earlier run
  size_t answered = 0;  // in this run, with an error or not
  size_t failed = 0;    // of those

  [[nodiscard]] size_t left() const { return lines - earlier - answered; }
};

class BatchRun {
 public:
  // Reads the input and what earlier runs wrote, so that a bad path or a changed line fails before a model is loaded.
  // Without `redo`, a reply that this run would not give is an Error, here or in `run`, and the output is left alone.
  BatchRun(const std::string& input_path, const std::string& output_path, bool redo);

  // Answers the lines that have no reply, `workers` at a time, and appends each record as it is finished. It returns
  // early if `stop` rings, and rings it to stop after an error. `on_record` is called by one thread at a time.
  void run(Service& service, int workers, const Bell& stop, const std::function<void(const BatchCounts&)>& on_record);

  [[nodiscard]] const BatchCounts& counts() const { return counts_; }
  [[nodiscard]] const BatchOutput& output() const { return output_; }

 private:
  void match_records();
  void check_stale() const;
  // Drops the replies that are to be made again, and returns the lines that then have none.
  std::vector<size_t> settle_replies(Service& service, const Bell& stop);
  void keep(size_t line, const std::string& text, BatchRecord record);

  bool redo_;
  std::vector<BatchLine> lines_;
  BatchOutput output_;
  std::vector<EarlierReply> replies_;
  std::vector<BatchRecord*> errors_;  // by line: the record of its last failure, or null
  BatchCounts counts_;
};

}  // namespace lockstep
