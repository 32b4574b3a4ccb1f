#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>

#include "base/descriptor.h"

namespace lockstep {

// What a later run needs to know of a record.
struct BatchRecord {
  // Throws an Error if `text` is not one.
  explicit BatchRecord(std::string_view text);

  std::string id;
  std::string custom_id;
  bool failed = false;
  std::string error_digest;    // of the whole record, if it has failed
  std::string request_digest;  // BatchLine::digest; this and `settings` are empty in the files of release 0.1
  std::string settings;        // a JSON object

  // These are from the answer, and empty or 0 on routes that generate nothing.
  std::string model;
  std::string fingerprint;
  std::string token_sha256;  // of the first choice
  int choices = 0;
  int64_t prompt_tokens = 0;
  int64_t reply_tokens = 0;
  int64_t reasoning_tokens = 0;
  bool cut = false;  // a choice ended at a limit

  bool dropped = false;  // the next BatchOutput::compact takes it out
};

// The file of records. A kill at any moment leaves one that can be opened again.
class BatchOutput {
 public:
  // The path "-" is standard output. A file is locked and read; one that holds anything but records is refused and left
  // as it is.
  explicit BatchOutput(const std::string& path);

  // In the file's order. They keep their addresses.
  [[nodiscard]] std::deque<BatchRecord>& records() { return records_; }
  [[nodiscard]] const std::deque<BatchRecord>& records() const { return records_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  // `text` is the line that `record` was read from, less its end.
  void append(const std::string& text, BatchRecord record);
  // Replaces the file by one without the dropped records, if there are any, and waits for the disk.
  void compact();

 private:
  void read_records();

  std::string name_;
  Descriptor file_;
  Descriptor replaced_;  // stays locked against a run that opened it just before it was replaced
  std::deque<BatchRecord> records_;
  std::deque<const BatchRecord*> lines_;  // the records that the file holds now; none if it cannot be read back
  bool regular_ = false;
};

}  // namespace lockstep
