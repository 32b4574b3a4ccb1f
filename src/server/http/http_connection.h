#pragma once

#include "server/http/http.h"

namespace lockstep {

// What a server's connections share.
struct ConnectionRules {
  HttpHandler& handler;
  const HttpLimits& limits;
  MemoryBudget& memory;
  const Bell& drain;    // no further request is read
  const Bell& abandon;  // the open one is ended with an error
};

// Answers the requests of a non-blocking socket until either side closes it.
void serve_connection(int socket, const ConnectionRules& rules);

// Answers 429 without reading or waiting.
void turn_away(int socket, const ConnectionRules& rules);

std::chrono::milliseconds as_milliseconds(double seconds);

}  // namespace lockstep
