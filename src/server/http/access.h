// Who may use the server.
#pragma once

#include <string>
#include <vector>

#include "server/http/exchange.h"

namespace lockstep {

struct AccessRules {
  std::string api_key;  // empty: none is asked for
  bool on_loopback = false;
  std::vector<std::string> origins;  // of web pages that may call; "*" for any
  std::vector<std::string> hosts;    // more names that a server on loopback answers to; "*" for any
};

// Any web page can send requests to a port on its reader's machine, directly or under a name of its own that it points
// there. This throws an ApiError for both, and lets the browser show the answer to a page that is allowed.
void check_sender(const AccessRules& rules, const HttpRequest& request, Responder& responder);
bool has_key(const AccessRules& rules, const HttpRequest& request);
void check_key(const AccessRules& rules, const HttpRequest& request);

}  // namespace lockstep
