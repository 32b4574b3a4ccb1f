#pragma once

#include <compare>
#include <cstdint>
#include <vector>

#include "text/grammar/match/char_reader.h"
#include "text/grammar/program.h"

namespace lockstep::grammar {

// White space between the parts of JSON: a space, two line breaks and an indent, at most. With no bound, a model that
// may not say what it would like to fills the reply with spaces.
class Gap {
 public:
  bool take(uint8_t byte, int depth) {
    constexpr int kMostIndentPerLevel = 8;
    const bool is_break = byte == '\n' || byte == '\r';
    if (is_break && breaks_ < 2 && !(after_return_ && byte == '\r')) {
      after_return_ = byte == '\r';
      breaks_ += after_return_ ? 0 : 1;
      spaces_ = 0;
      return true;
    }
    const int most = breaks_ == 0 ? 1 : kMostIndentPerLevel * depth;
    if ((byte != ' ' && byte != '\t') || after_return_ || spaces_ >= most) return false;
    ++spaces_;
    return true;
  }

  auto operator<=>(const Gap&) const = default;

 private:
  uint16_t spaces_ = 0;
  uint8_t breaks_ = 0;
  bool after_return_ = false;
};

// One way to read the text so far: a place in the innermost rule, and the rules that wait for its end.
struct Thread {
  enum class Kind : uint8_t { kChoice, kText, kNumber, kArray, kObject, kTags, kReply };
  enum class Phase : uint8_t {
    kUnopened,  // before a quote or a bracket
    kOpen,
    // Containers and the reply
    kAfterComma,
    kInKey,
    kAfterKey,
    kBeforeValue,
    kInValue,
    kAfterValue,
    kOpeningTag,
    kClosingTag,
    // The reply alone
    kProse,
    kAfterMention,  // of a tag that opens a call if the line ends here
    kBeforeArguments,
    kInArguments,
    kAfterCall,
    kEnded,
  };

  Kind kind = Kind::kReply;
  Phase phase = Phase::kOpen;
  bool only_required = false;  // a key, when no optional property has room
  bool is_compared = false;    // it is, or is inside, a key or an item that must differ from the others
  int rule = 0;
  int callers = kNone;    // a list of frames
  int start = 0;          // in the text
  int depth = 0;          // the containers around it, and itself
  int container = kNone;  // the start of the one from whose members it must differ
  int object = kNone;     // a key that the rule does not name: that rule
  int count = 0;          // characters, or members
  int state = 0;          // of a text's runner; or the first entry of a choice that is left; or the place in a tag
  int end = 0;            // of the entries that are left
  int marks = 0;          // required keys, or items that `contains` counts; or 1 in a call that has no <tool_call>
  int node = kNone;       // of the value that follows a key
  int member_start = 0;
  CharReader reader;
  Gap gap;

  auto operator<=>(const Thread&) const = default;
};

using Threads = std::vector<Thread>;

}  // namespace lockstep::grammar
