#include "server/api/responses/response_settings.h"

#include <algorithm>

#include "server/api/common_fields.h"
#include "server/api/conversation/tool_set.h"

namespace lockstep {
namespace {

Json repeated(const Field& field, const Json& fallback = {}) { return field ? Json::verbatim(field.json()) : fallback; }

// The members of `object` but those that are null, and each of `defaults` that it lacks.
Json with_defaults(const Field& object, Json::Members defaults, std::string_view left_out = {}) {
  Json result = Json::object();
  for (const auto& [key, value] : object.members()) {
    if (value && key != left_out) result.set(key, repeated(value));
  }
  for (const auto& [key, value] : defaults) {
    if (!object[key] || key == left_out) result.set(key, value);
  }
  return result;
}

// Hosted ones are not offered to the model, and the client can see that here.
Json offered_tools(const Field& tools) {
  Json offered = Json::list();
  for (const Field& tool : tools.items()) {
    if (tool["type"].text_or("function") == "function") {
      offered.push(
          with_defaults(tool["function"].otherwise(tool),
                        {{"type", "function"}, {"description", Json()}, {"parameters", Json()}, {"strict", false}}));
    } else if (!is_hosted_tool(tool, ToolStyle::kResponses)) {
      offered.push(repeated(tool));
    }
  }
  return offered;
}

Json text_settings(const Field& text) {
  const Field format = text["format"];
  const Json shown = format["type"].any_text() == "json_schema"
                         ? with_defaults(format, {{"name", "response"}, {"description", Json()}, {"strict", true}})
                         : repeated(format, typed_json("text"));
  return with_defaults(text, {{"format", shown}}, "format");
}

}  // namespace

Json response_settings(const Field& body, const Job& job) {
  const SamplingSettings& sampling = job.settings.sampling;
  const std::optional<Field> limit = token_limit_of(body);
  const Field choice = body["tool_choice"];
  const Field reasoning = body["reasoning"];
  const bool allows_some = choice.is_object() && choice["type"].any_text() == "allowed_tools";
  Json settings = Json::object(
      {{"model", job.model},
       {"temperature", sampling.temperature},
       {"top_p", sampling.top_p},
       {"presence_penalty", sampling.presence_penalty},
       {"frequency_penalty", sampling.frequency_penalty},
       {"top_logprobs", job.settings.top_logprobs},
       {"max_output_tokens", limit ? Json(limit->integer(0)) : Json()},
       {"tools", offered_tools(body["tools"])},
       {"tool_choice", allows_some ? with_defaults(choice, {{"mode", "auto"}}) : repeated(choice, "auto")},
       {"parallel_tool_calls", body["parallel_tool_calls"].boolean_or(true)},
       {"text", text_settings(body["text"])},
       {"reasoning",
        reasoning.is_object() ? with_defaults(reasoning, {{"effort", Json()}, {"summary", Json()}}) : Json()},
       {"metadata", repeated(body["metadata"], Json::object())},
       {"truncation", job.unserved_cut.empty() ? "disabled" : "auto"},
       {"previous_response_id", Json()},
       {"store", false},
       {"background", false},
       {"service_tier", "default"}});
  for (const char* key : {"instructions", "max_tool_calls", "safety_identifier", "prompt_cache_key"}) {
    settings.set(key, repeated(body[key]));
  }
  return settings;
}

}  // namespace lockstep
