// The part of Jinja that chat templates use, set up as transformers sets it up: an immutable sandbox with trim_blocks,
// lstrip_blocks and loop controls. There are no imports, no inheritance, no call blocks and no recursive loops.
#pragma once

#include <string>
#include <string_view>

#include "text/jinja/steps.h"
#include "text/jinja/syntax.h"
#include "text/jinja/value.h"

namespace lockstep::jinja {

class Template {
 public:
  // Throws an Error that names the line.
  explicit Template(std::string_view source) : root_(parse_template(source)) {}

  // Throws an Error that names the line if the template raises, or passes the limits on work, size and recursion.
  // May be called from any thread.
  [[nodiscard]] std::string render(const Dict& variables, int64_t most_steps = kMostSteps) const;

 private:
  Node root_;
};

}  // namespace lockstep::jinja
