// The filters, tests, methods and global functions that chat templates use.
#pragma once

#include <optional>
#include <string_view>

#include "text/jinja/value.h"

namespace lockstep::jinja {

// Each throws an Error if there is none of that name.
Value apply_filter(std::string_view name, const Value& value, const Arguments& arguments);
bool apply_test(std::string_view name, const Value& value, const Arguments& arguments);

// A function bound to `object`, a string, a list or a mapping.
std::optional<Value> find_method(const Value& object, std::string_view name);

// dict and range, and transformers' raise_exception and strftime_now.
const Dict& global_functions();
// What dict(...) and namespace(...) hold.
Dict dict_of(const Arguments& arguments);

}  // namespace lockstep::jinja
