// Python's operators and subscripts, with Jinja's leniency: what is not there is undefined.
#pragma once

#include <string>
#include <string_view>

#include "text/jinja/value.h"

namespace lockstep::jinja {

// One of + - * / // % ** ~
Value apply_operator(std::string_view symbol, const Value& left, const Value& right);
// One of == != < <= > >= in, and "not in".
bool compare(std::string_view symbol, const Value& left, const Value& right);
bool is_less(const Value& left, const Value& right);

Value get_attribute(const Value& object, const std::string& name);  // a method first, then an item
Value get_item(const Value& object, const Value& key);              // an item first, then a method
Value get_slice(const Value& object, const Value& start, const Value& stop, const Value& step);

std::string repeated(std::string_view text, int64_t times);

}  // namespace lockstep::jinja
