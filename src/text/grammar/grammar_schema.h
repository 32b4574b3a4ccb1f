// Rewrites a JSON schema into the few forms that a grammar enforces in full, or refuses it by keyword.
#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

namespace lockstep::grammar {

using Json = nlohmann::ordered_json;

// An amount of something that the schemas of one request may hold between them. Compiling cannot be interrupted, so
// these are what bound it.
struct Allowance {
  std::string_view what;
  size_t most;
  size_t used = 0;

  // Throws an Error past the most.
  void spend(size_t amount, std::string_view owner);
};

struct SchemaAllowances {
  Allowance bytes{"bytes of schemas", 4 << 20};
  Allowance subschemas{"subschemas", 10'000};
  Allowance values{"values of `enum`, `const` or `choices`", 5'000};
  Allowance spelled_bytes{"bytes of names and values", 128 << 10};
  Allowance patterns{"patterns", 256};
  // allOf and $ref can make a short schema stand for a huge one, and oneOf compares all pairs.
  Allowance steps{"steps through `$ref`, `allOf` and `oneOf`", 200'000};
};

// Every value that the result allows is valid under `schema`. Each of its nodes is {} for any value, or has one of
// `$ref` (into the root's `$defs`), `enum`, `anyOf`, or a single `type` with that type's keywords.
// `owner` names the schema in errors.
Json plain_schema(std::string_view schema, const std::string& owner, SchemaAllowances& allowances);

// The node of a plain schema that `node` stands for.
Json followed(const Json& root, const Json& node);

}  // namespace lockstep::grammar
