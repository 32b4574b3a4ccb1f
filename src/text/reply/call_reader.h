// Readers of what follows <tool_call>, one for each form, a character at a time.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "text/reply/argument_writer.h"

namespace lockstep {

class CallReader {
 public:
  enum class Progress {
    kReading,
    kEnded,     // whole or broken off; </tool_call> may follow
    kNotACall,  // the writer was given nothing
  };

  CallReader() = default;
  CallReader(const CallReader&) = delete;
  CallReader& operator=(const CallReader&) = delete;
  virtual ~CallReader() = default;

  virtual Progress push(std::string_view character) = 0;
  // The model has ended its reply. True if that left no text unfinished, so that the call has ended.
  virtual bool finish() = 0;
  // Once the call has ended: what was pushed and is no part of it.
  [[nodiscard]] virtual std::string unread() const = 0;
};

// Each starts at the first character that is not a space. The caller ends the writer's call.
std::unique_ptr<CallReader> make_xml_call_reader(ArgumentWriter& writer);
std::unique_ptr<CallReader> make_json_call_reader(ArgumentWriter& writer);
// For an object of arguments alone, once the writer's call has started.
std::unique_ptr<CallReader> make_json_arguments_reader(ArgumentWriter& writer);

inline constexpr size_t kMostNameBytes = 512;

// The NAME of <function=NAME> or <parameter=NAME>, less the spaces or quotes that some models put around it.
std::string_view bare_name(std::string_view name);

}  // namespace lockstep
