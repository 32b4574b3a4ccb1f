// The short forms of `lockstep contract` and `lockstep bench`. Each tells `print` of its results, a line at a time.
#pragma once

#include <functional>
#include <string>

#include "models/model.h"
#include "ops/backend.h"

namespace lockstep {

using LinePrinter = std::function<void(const std::string&)>;

// The cases that need no model, at small widths and few rows. Prints what failed, and the count. True if nothing did.
bool run_quick_contract(Backend& backend, const LinePrinter& print);

// One sequence's round, plain and with drafts, against the time that reading its bytes takes.
void time_rounds(const Backend& backend, Model& model, double bytes_per_second, const LinePrinter& print);

}  // namespace lockstep
