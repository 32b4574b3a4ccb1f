// A template's tree. The comment on each kind lists its children.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/value.h"

namespace lockstep::jinja {

struct Node {
  enum class Kind {
    // Expressions.
    kLiteral,    // none; an undefined `value` stands for a part that was left out
    kVariable,   // none
    kList,       // items
    kTuple,      // items
    kDict,       // keys and values in turn
    kAttribute,  // object
    kItem,       // object, key
    kSlice,      // object, start, stop, step
    kCall,       // function, arguments...
    kFilter,     // value, arguments...
    kTest,       // value, arguments...
    kNamed,      // an argument's value, or a parameter's default
    kNot,        // operand
    kAnd,        // left, right
    kOr,         // left, right
    kOperator,   // left, right
    kCompare,    // the first operand, then each other one as a kNamed for the operator before it
    kChoice,     // condition, then, else
    kCapture,    // a block, whose output is the value
    // Statements.
    kBlock,   // statements
    kScope,   // statements, whose variables end with it
    kOutput,  // value
    kIf,      // condition, block, block for else
    kFor,     // target, items, condition, block, block for else
    kSet,     // target, value
    kMacro,   // block, kNamed parameters...
    kBreak,
    kContinue,
  };

  Kind kind = Kind::kLiteral;
  std::string name;  // of a variable, attribute, filter, test, argument, operator or macro
  Value value;
  std::vector<Node> children;
  int line = 0;
  int height = 0;
};

// Throws an Error that names the line.
Node parse_template(std::string_view source);

}  // namespace lockstep::jinja
