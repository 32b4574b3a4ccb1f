// Mends histories as agents leave them: cut short, compacted, reordered, or written by another model.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"

namespace lockstep {

// What a template takes.
struct TemplateHabits {
  bool takes_system = true;
  bool takes_tools = true;         // tools, calls and results; if not, they are written into other turns' text
  bool needs_user = false;         // it raises unless a user has spoken
  bool needs_alternation = false;  // it raises unless a user starts, and user and assistant take turns
};

// At most one system turn, and that first. Each result follows its call, in the order of the calls, since templates
// show no ids. Reasoning written inside an answer is moved to `reasoning`.
std::vector<Message> ordered_history(const std::vector<Message>& messages);

// Gives an ordered history the shape that a template takes, in place.
void fit_history(std::vector<Message>& messages, const TemplateHabits& habits);

// A JSON object that holds as much of a call's arguments as can be read.
std::string arguments_object(std::string_view arguments);

// Adds `paragraph` to `text`, with a blank line between them if neither is empty.
void append_paragraph(std::string& text, std::string_view paragraph);

}  // namespace lockstep
