#include "checkpoint/hub/hub_settings.h"

#include <pwd.h>
#include <strings.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>

#include "base/error.h"
#include "checkpoint/files.h"

namespace lockstep {
namespace {

bool is_switched_on(const char* variable) {
  const std::string value = environment(variable);
  constexpr std::array kYes = {"1", "on", "yes", "true"};
  return std::ranges::any_of(kYes, [&](const char* yes) { return strcasecmp(value.c_str(), yes) == 0; });
}

// ~ and ~USER at the start.
std::string with_home_expanded(const std::string& path) {
  if (!path.starts_with('~')) return path;
  const size_t end = std::min(path.find('/'), path.size());
  if (end == 1 && !environment("HOME").empty()) return environment("HOME") + path.substr(end);
  const passwd* user = end == 1 ? getpwuid(getuid()) : getpwnam(path.substr(1, end - 1).c_str());
  return user == nullptr ? path : user->pw_dir + path.substr(end);
}

// $NAME and ${NAME}. One that is not set stays as it is.
std::string with_variables_expanded(std::string path) {
  constexpr std::string_view kLetters = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_";
  for (size_t at = path.find('$'); at != std::string::npos; at = path.find('$', at)) {
    const bool braced = path[at + 1] == '{';
    const size_t start = at + (braced ? 2 : 1);
    const size_t end = braced ? path.find('}', start) : std::min(path.find_first_not_of(kLetters, start), path.size());
    const char* value = end == std::string::npos ? nullptr : std::getenv(path.substr(start, end - start).c_str());
    if (value != nullptr) path.replace(at, end + (braced ? 1 : 0) - at, value);
    at += value != nullptr ? std::string_view(value).size() : 1;
  }
  return path;
}

std::filesystem::path path_setting(const char* variable, const std::filesystem::path& otherwise) {
  const std::string value = environment(variable);
  return value.empty() ? otherwise : std::filesystem::path(with_variables_expanded(with_home_expanded(value)));
}

std::string cleaned_token(std::string text) {
  std::erase_if(text, [](char letter) { return letter == '\r' || letter == '\n'; });
  return std::string(trim_space(text));
}

}  // namespace

std::filesystem::path hub_home() {
  return path_setting("HF_HOME", path_setting("XDG_CACHE_HOME", with_home_expanded("~/.cache")) / "huggingface");
}

bool hub_is_offline() { return is_switched_on("HF_HUB_OFFLINE"); }

std::string hub_endpoint() {
  const std::string endpoint = environment("HF_ENDPOINT");
  if (endpoint.empty()) return "https://huggingface.co";
  if (!endpoint.starts_with("http://") && !endpoint.starts_with("https://")) {
    fail("HF_ENDPOINT: expected a URL that starts with http:// or https://, found {}", endpoint);
  }
  return endpoint.substr(0, endpoint.find_last_not_of('/') + 1);
}

std::string hub_token() {
  if (is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return "";
  for (const char* variable : {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}) {
    if (std::string token = cleaned_token(environment(variable)); !token.empty()) return token;
  }
  return cleaned_token(read_text_if_present(path_setting("HF_TOKEN_PATH", hub_home() / "token")).value_or(""));
}

std::filesystem::path hub_cache_folder() {
  return path_setting("HF_HUB_CACHE", path_setting("HUGGINGFACE_HUB_CACHE", hub_home() / "hub"));
}

}  // namespace lockstep
