// Fields that would change a reply on some server and are not served here. Each is refused by name, unless its value
// asks for nothing. Fields that no server knows, or that change no reply, are ignored.
#pragma once

#include <initializer_list>
#include <string_view>

#include "server/json/field.h"

namespace lockstep {

// Refuses the first of these members of `object` that is not empty.
void refuse_features(const Field& object, std::initializer_list<std::string_view> fields,
                     std::string_view reason = "is not served");

// Those of every dialect.
void refuse_unserved_fields(const Field& body);
// Those that would change a conversation's prompt. `history` is the dialect's field for the turns.
void refuse_unserved_chat_fields(const Field& body, std::string_view history);
// In a raw completion: those that need a conversation.
void refuse_conversation_fields(const Field& body);
// In a dialect whose reply has no list of choices.
void refuse_several_choices(const Field& body);

}  // namespace lockstep
