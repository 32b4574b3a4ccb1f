// Mends histories as agents leave them: cut short, compacted, reordered, or written by another model.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "text/chat/conversation.h"

namespace lockstep {

// What a template takes.
struct TemplateHabits {
  bool takes_system = true;
  bool takes_later_system = false;  // and shows it in its place
  bool takes_reasoning = true;
  bool takes_calls = true;  // if not, they are written into their turn's text
  bool takes_parallel_calls = true;
  bool takes_results = true;                // if not, they become a user's text
  std::optional<OwnCallFormat> own_format;  // for calls as text
  bool needs_result_names = false;
  bool needs_short_ids = false;
  bool needs_user = false;         // it raises unless a user has spoken
  bool needs_alternation = false;  // it raises unless a user starts, and user and assistant take turns
};

// Each result follows its call, in the order of the calls, since templates show no ids. As far as the template needs
// it, there is one system turn at most, and reasoning written inside an answer is moved to `reasoning`.
std::vector<Message> ordered_history(const std::vector<Message>& messages, const TemplateHabits& habits);

// Gives an ordered history the shape that a template takes, in place.
void fit_history(std::vector<Message>& messages, const TemplateHabits& habits);

// A JSON object that holds as much of a call's arguments as can be read.
std::string arguments_object(std::string_view arguments);

// Adds `paragraph` to `text`, with a blank line between them if neither is empty.
void append_paragraph(std::string& text, std::string_view paragraph);

}  // namespace lockstep
