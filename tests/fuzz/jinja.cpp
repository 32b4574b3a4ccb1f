// Sections: a template, and its variables as a JSON object.
#include <nlohmann/json.hpp>

#include "fuzz/fuzz.h"
#include "text/jinja/json.h"
#include "text/jinja/template.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// A thousandth of the usual, so work that no step pays for shows as a timeout.
constexpr int64_t kFuzzedSteps = jinja::kMostSteps / 1000;

void check_json_round_trip(const jinja::Value& value, std::string_view text) {
  const nlohmann::json expected = nlohmann::json::parse(text);
  for (const jinja::JsonStyle& style : {jinja::JsonStyle(), {.ensure_ascii = true, .sort_keys = true, .indent = " "}}) {
    const std::string written = jinja::write_json(value, style);
    require(nlohmann::json::parse(written) == expected, "JSON that is read and written means the same", written);
  }
}

}  // namespace

void fuzz_jinja(std::string_view input) {
  const auto [bytes, json] = sections_of<2>(input);
  jinja::Dict variables;
  if (const std::optional<jinja::Value> value = jinja::read_json(json)) {
    check_json_round_trip(*value, json);
    if (value->is(jinja::Value::Kind::kDict)) variables = value->dict();
  }
  const std::string before = jinja::write_json(variables);

  const std::string source = valid_utf8(bytes);
  const auto compiled = unless_refused([&] { return jinja::Template(source); });
  if (!compiled) return;
  const auto render = [&] { return compiled->render(variables, kFuzzedSteps); };
  const std::optional<std::string> text = unless_refused(render);
  require(jinja::write_json(variables) == before, "a template leaves its variables as they were");
  if (!text || source.find("strftime_now") != std::string::npos) return;
  require(valid_utf8(*text) == *text, "a template writes UTF-8", *text);
  require(unless_refused(render) == text, "a template writes the same each time", *text);
}

}  // namespace lockstep
