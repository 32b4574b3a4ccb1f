// Rewrites a JSON schema into the few forms that a grammar enforces in full, or refuses it by keyword.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace lockstep::grammar {

using Json = nlohmann::ordered_json;

// Every value that the result allows is valid under `schema`. Each of its nodes is {} for any value, or has one of
// `$ref` (into the root's `$defs`), `enum`, `anyOf`, or a single `type` with that type's keywords.
// `owner` names the schema in errors.
Json plain_schema(std::string_view schema, const std::string& owner);

// The node of a plain schema that `node` stands for.
Json followed(const Json& root, const Json& node);

}  // namespace lockstep::grammar
