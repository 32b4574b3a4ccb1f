// The routes of the page at /.
#pragma once

#include "server/api/dialect.h"

namespace lockstep {

// / or /page/NAME
void send_web_ui_file(const Call& call, Responder& responder);
// What the page shows of the server. It ships with its only reader, so its fields may change.
void report_web_ui_state(const Call& call, Responder& responder);

}  // namespace lockstep
