#include "server/http/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <cctype>

#include "base/fingerprint.h"
#include "server/api/api_error.h"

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

}  // namespace

void check_sender(const AccessRules& rules, const HttpRequest& request, Responder& responder) {
  const std::string host = lower_case(request.host);
  if (rules.on_loopback && !is_own_host(rules, host)) {
    throw ApiError(403, fmt::format("the Host '{}' is not this server's: allow it with --allow-host", host));
  }
  const std::string origin = lower_case(request.origin);
  if (origin.empty() || origin == "http://" + host || origin == "https://" + host) return;
  if (!is_listed(rules.origins, origin)) {
    throw ApiError(403, fmt::format("the Origin '{}' is foreign: allow it with --allow-origin", origin));
  }
  responder.add_header("Access-Control-Allow-Origin", request.origin);
  responder.add_header("Access-Control-Allow-Headers", "*, Authorization");
  responder.add_header("Vary", "Origin");
}

// Digests have one length and are compared to their ends, so the time taken says nothing of the key.
bool has_key(const AccessRules& rules, const HttpRequest& request) {
  if (rules.api_key.empty()) return true;
  const std::string digest = sha256_hex(rules.api_key);
  const auto matches = [&](const std::string& key) {
    return CRYPTO_memcmp(sha256_hex(key).data(), digest.data(), digest.size()) == 0;
  };
  return matches(request.bearer) || matches(request.api_key);
}

void check_key(const AccessRules& rules, const HttpRequest& request) {
  if (has_key(rules, request)) return;
  throw ApiError(401, "the API key is missing or wrong: send it as a bearer token or in x-api-key", "",
                 "invalid_api_key");
}

}  // namespace lockstep
