#pragma once

#include "server/http.h"

namespace lockstep {

// Answers the requests of one non-blocking socket until either side closes it. Once `drain` rings it takes no new
// request, and once `abandon` rings it leaves the one that it has.
void serve_connection(int socket, const HttpServer::Handler& handler, const Bell& drain, const Bell& abandon);

// Tells a client for which there is no thread to come back, without waiting for it.
void turn_away(int socket);

}  // namespace lockstep
