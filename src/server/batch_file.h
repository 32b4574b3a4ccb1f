// OpenAI's batch format, run offline.
#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <vector>

#include "server/http/bell.h"
#include "server/http/descriptor.h"
#include "server/service.h"

namespace lockstep {

struct BatchCounts {
  size_t lines = 0;    // that are not blank
  size_t earlier = 0;  // that an earlier run answered
  size_t answered = 0;
  size_t failed = 0;  // of those answered now

  [[nodiscard]] size_t left() const { return lines - earlier - answered; }
};

class BatchFile {
 public:
  // Reads the input and what earlier runs wrote, so that a bad path fails before a model is loaded. An output that
  // holds anything but records is refused and left as it is.
  BatchFile(const std::string& input_path, std::string output_path);

  // Answers the lines that are left, `workers` at a time, and appends each record as it is finished. It returns early
  // if `stop` rings, and rings it to stop after an error. `on_record` is called by one thread at a time.
  void run(Service& service, int workers, const Bell& stop, const std::function<void(const BatchCounts&)>& on_record);

  [[nodiscard]] const BatchCounts& counts() const { return counts_; }

 private:
  struct Line {
    size_t number = 0;
    std::string text;
    std::string id;  // of its record
    std::string custom_id;
    std::string problem;  // why it is not a request; empty if it is one
  };
  struct Record {
    std::string text;
    bool failed = false;
  };

  static std::vector<Line> read_lines(const std::string& path);
  void drop_answered();
  static Record answer_line(Service& service, const Line& line, const Bell& stop);
  void append(const Record& record);

  std::string output_path_;
  Descriptor output_;
  std::vector<Line> lines_;  // that are left
  BatchCounts counts_;
};

}  // namespace lockstep
