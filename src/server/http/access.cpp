#include "server/http/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <cctype>
#include <optional>

#include "base/fingerprint.h"
#include "server/api/api_error.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

std::string lower_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  return text;
}

bool is_listed(const std::vector<std::string>& list, const std::string& value) {
  return std::ranges::any_of(list,
                             [&](const std::string& entry) { return entry == "*" || lower_case(entry) == value; });
}

// An address cannot be pointed elsewhere, so only other people's names are foreign.
bool is_own_host(const AccessRules& rules, const std::string& host) {
  const std::string name = host.substr(0, host.find(':'));
  in_addr address{};
  return name.empty() || name.starts_with('[') || inet_pton(AF_INET, name.c_str(), &address) == 1 ||
         name == "localhost" || name.ends_with(".localhost") || is_listed(rules.hosts, name);
}

bool is_foreign_host(const AccessRules& rules, const HttpRequest& request) {
  return rules.on_loopback && !is_own_host(rules, lower_case(request.host));
}

bool is_cross_origin(const HttpRequest& request) {
  const std::string host = lower_case(request.host);
  const std::string origin = lower_case(request.origin);
  return !origin.empty() && origin != "http://" + host && origin != "https://" + host;
}

bool is_foreign_origin(const AccessRules& rules, const HttpRequest& request) {
  return is_cross_origin(request) && !is_listed(rules.origins, lower_case(request.origin));
}

// Digests have one length and are compared to their ends, so the time taken says nothing of any key.
std::optional<std::string> caller_of(const AccessRules& rules, const HttpRequest& request) {
  if (rules.key_digests.empty()) return "";
  for (const std::string* key : {&request.bearer, &request.api_key}) {
    const std::string digest = sha256_hex(trim(*key));
    for (const std::string& known : rules.key_digests) {
      if (CRYPTO_memcmp(digest.data(), known.data(), digest.size()) == 0) return known;
    }
  }
  return std::nullopt;
}

}  // namespace

void check_sender(const AccessRules& rules, const HttpRequest& request, Responder& responder) {
  if (is_foreign_host(rules, request)) {
    throw ApiError(403, fmt::format("the Host '{}' is not this server's: allow it with --allow-host", request.host));
  }
  if (is_foreign_origin(rules, request)) {
    throw ApiError(403, fmt::format("the Origin '{}' is foreign: allow it with --allow-origin", request.origin));
  }
  if (!is_cross_origin(request)) return;
  responder.add_header("Access-Control-Allow-Origin", request.origin);
  responder.add_header("Access-Control-Allow-Headers", "*, Authorization");
  responder.add_header("Vary", "Origin");
}

bool is_welcome(const AccessRules& rules, const HttpRequest& request) {
  return !is_foreign_host(rules, request) && !is_foreign_origin(rules, request) && caller_of(rules, request);
}

std::string check_key(const AccessRules& rules, const HttpRequest& request) {
  if (const std::optional<std::string> caller = caller_of(rules, request)) return *caller;
  throw ApiError(401, "the API key is missing or wrong: send it as a bearer token or in x-api-key", "",
                 "invalid_api_key");
}

}  // namespace lockstep
