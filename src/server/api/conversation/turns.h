// Reads the turns of a history and their parts. Clients mix the dialects' shapes, so each is read in every dialect.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "server/api/chat_input.h"

namespace lockstep {

// The history: a list that is not empty.
std::vector<Field> read_turns(const Field& history);
// Refuses a role that no dialect knows.
Role read_role(const Field& turn);

void read_system_prompt(const Field& system, ChatInput& chat);
// A history whose items are all turns.
void read_messages(const Field& history, ChatInput& chat);
// Adds the messages of a turn that is not the assistant's.
void read_client_turn(const Field& turn, Role role, ChatInput& chat);
// Adds to the last message, which is the assistant's.
void read_assistant_turn(const Field& turn, ChatInput& chat);
// Tools that a turn brings. Before anyone has spoken, they go to the top.
void add_later_tools(const Field& definitions, ChatInput& chat);
// The text of a string or of a list of parts, in a message of `role`. Other parts leave a mark or a note.
std::string read_content(const Field& content, Role role, ChatInput& chat);

// The member `key`. If it is missing and its text stands under another key, it is refused.
Field text_member(const Field& object, std::string_view key);
// With a line break between them if neither side has white space, or their words would run together.
void append_part(std::string& text, std::string_view part);

}  // namespace lockstep
