// Readers of what follows <tool_call>, one for each form, a character at a time.
#pragma once

#include <memory>
#include <string_view>

#include "text/reply/argument_writer.h"

namespace lockstep {

class CallReader {
 public:
  enum class Progress {
    kReading,
    kWhole,      // only </tool_call> is still to come
    kClosed,     // and that has been read too
    kBrokenOff,  // as kWhole, but the call ended before this character
    kNotACall,   // the writer was given nothing
  };

  CallReader() = default;
  CallReader(const CallReader&) = delete;
  CallReader& operator=(const CallReader&) = delete;
  virtual ~CallReader() = default;

  virtual Progress push(std::string_view character) = 0;
  // The model has ended its reply. True if that left no value unfinished, so that the call can be closed.
  virtual bool finish() = 0;
};

// Each starts at the first character that is not a space. The caller ends the writer's call.
std::unique_ptr<CallReader> make_xml_call_reader(ArgumentWriter& writer);
std::unique_ptr<CallReader> make_json_call_reader(ArgumentWriter& writer);

}  // namespace lockstep
