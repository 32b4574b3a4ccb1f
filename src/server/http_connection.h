#pragma once

#include "server/http.h"

namespace lockstep {

// Answers the requests of one non-blocking socket until either side closes it or `stop` rings.
void serve_connection(int socket, const HttpServer::Handler& handler, const Bell& stop);

}  // namespace lockstep
