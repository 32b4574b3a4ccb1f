// Who may use the server.
#pragma once

#include <string>
#include <vector>

#include "server/http/exchange.h"

namespace lockstep {

struct AccessRules {
  std::vector<std::string> key_digests;  // from sha256_hex; empty: no key is asked for
  bool on_loopback = false;
  std::vector<std::string> origins;  // of web pages that may call; "*" for any
  std::vector<std::string> hosts;    // more names that a server on loopback answers to; "*" for any
};

// Any web page can send requests to a port on its reader's machine, directly or under a name of its own that it points
// there. This throws an ApiError for both, and lets the browser show the answer to a page that is allowed.
void check_sender(const AccessRules& rules, const HttpRequest& request, Responder& responder);
// The digest of the request's key, or an empty text if none is asked for. Throws an ApiError if it is missing or wrong.
std::string check_key(const AccessRules& rules, const HttpRequest& request);
// Whether it would pass both checks.
bool is_welcome(const AccessRules& rules, const HttpRequest& request);

}  // namespace lockstep
