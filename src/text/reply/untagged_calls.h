#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/json_text.h"
#include "text/reply/argument_writer.h"

namespace lockstep {

// Decides whether text that starts a line is calls in JSON, though no <tool_call> opens them. Each object must name an
// offered tool and hold nothing but what a call holds. They are calls if </tool_call> follows; and in a template's own
// format, if they are the whole reply or the format's opening words stand before them.
class UntaggedCalls {
 public:
  enum class Verdict { kUndecided, kText, kCalls };

  // `format` may be null. Both must outlive it.
  UntaggedCalls(const ParameterTypes& types, const OwnCallFormat* format, bool starts_reply);

  Verdict push(std::string_view character);
  // The text has ended. Never kUndecided.
  Verdict finish();
  // After kCalls: all that was pushed, with the calls between tags.
  [[nodiscard]] std::string tagged() const { return tagged_ + gap_; }

 private:
  Verdict read_gap(std::string_view character);
  Verdict read_object(std::string_view character);
  bool take_key();
  bool take_value();
  [[nodiscard]] bool is_opener(std::string_view marks, bool or_its_start) const;

  const ParameterTypes& types_;
  const OwnCallFormat* format_;
  bool starts_reply_;
  bool was_opened_ = false;  // by the format's words

  std::string tagged_;
  std::string gap_;    // since the last object
  std::string marks_;  // the same without spaces and separators

  std::string object_;
  JsonNesting nesting_;
  size_t part_start_ = 0;  // of the key or the value that is being read
  std::string key_;
  bool has_name_ = false;
  bool has_arguments_ = false;
  bool has_id_ = false;
};

}  // namespace lockstep
