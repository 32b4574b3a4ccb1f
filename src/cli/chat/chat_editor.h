#pragma once

#include <histedit.h>

#include <memory>
#include <optional>
#include <string>

#include "cli/chat/chat_history.h"

namespace lockstep {

// Reads messages from the terminal, with libedit's keys and a history.
class LineEditor {
 public:
  // Sets the locale, so it is made before any thread starts.
  explicit LineEditor(ChatHistory stored);
  LineEditor(const LineEditor&) = delete;
  LineEditor& operator=(const LineEditor&) = delete;

  // Nothing at the end of input. Empty if the user dropped the line with Ctrl-C.
  std::optional<std::string> read();

 private:
  // Returns whether the message is new, and not the last one again.
  bool remember(const std::string& message);

  ChatHistory stored_;
  bool marks_pastes_;
  bool dropped_ = false;  // the editor points to it, so this object is never moved
  std::unique_ptr<History, void (*)(History*)> recent_{nullptr, history_end};
  std::unique_ptr<EditLine, void (*)(EditLine*)> editor_{nullptr, el_end};
};

}  // namespace lockstep
