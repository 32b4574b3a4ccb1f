#include "text/grammar/grammar_schema.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "base/error.h"
#include "text/grammar/grammar_rules.h"

namespace lockstep::grammar {
namespace {

constexpr int kDeepestSchema = 100;
constexpr int kWidestSchema = 5000;            // entries of one list or object
constexpr size_t kMostOptional = 1000;         // properties of one object; a mask weighs each that may come next
constexpr size_t kMostCountedProperties = 64;  // minProperties and maxProperties make a rule for each count
constexpr std::string_view kDefinitions = "#/$defs/";

using Names = std::set<std::string, std::less<>>;

// The type that each keyword speaks of; none for those that speak of any value.
const std::map<std::string, std::string, std::less<>>& enforced_keywords() {
  static const auto keywords = [] {
    std::map<std::string, std::string, std::less<>> all;
    const auto add = [&](const char* type, const Names& names) {
      for (const std::string& name : names) all[name] = type;
    };
    add("", {"$ref", "allOf", "anyOf", "oneOf", "enum", "type"});
    add("string", {"minLength", "maxLength", "pattern", "format"});
    add("number", {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"});
    add("array", {"items", "prefixItems", "minItems", "maxItems"});
    add("object", {"properties", "required", "additionalProperties", "patternProperties", "propertyNames",
                   "minProperties", "maxProperties"});
    return all;
  }();
  return keywords;
}

bool is_refused(std::string_view keyword) {
  static const Names refused = {"not",
                                "if",
                                "dependentRequired",
                                "dependentSchemas",
                                "dependencies",
                                "contains",
                                "$dynamicRef",
                                "$recursiveRef",
                                "uniqueItems",
                                "unevaluatedItems",
                                "unevaluatedProperties"};
  return refused.contains(keyword);
}

bool is_known_format(std::string_view format) {
  static const Names known = {"date", "date-time", "duration",      "email",       "hostname",
                              "ipv4", "ipv6",      "json-pointer",  "time",        "relative-json-pointer",
                              "uri",  "uuid",      "uri-reference", "uri-template"};
  return known.contains(format);
}

const Names& all_types() {
  static const Names types = {"array", "boolean", "integer", "null", "number", "object", "string"};
  return types;
}

std::string type_of(const Json& value) {
  return value.is_number() && std::floor(value.get<double>()) == value.get<double>() ? "integer" : value.type_name();
}

bool speaks_of(const std::string& keyword, const std::string& type) {
  return enforced_keywords().at(keyword) == (type == "integer" ? "number" : type);
}

bool holds(const Json& list, const Json& value) { return std::find(list.begin(), list.end(), value) != list.end(); }

Json shared_values(const Json& a, const Json& b) {
  Json both = Json::array();
  std::copy_if(a.begin(), a.end(), std::back_inserter(both), [&](const Json& value) { return holds(b, value); });
  return both;
}

bool is_lower_bound(std::string_view keyword) { return keyword.starts_with("min") || keyword == "exclusiveMinimum"; }
bool is_upper_bound(std::string_view keyword) { return keyword.starts_with("max") || keyword == "exclusiveMaximum"; }

class SchemaWriter {
 public:
  SchemaWriter(Json root, std::string owner, SchemaAllowances& allowances)
      : root_(std::move(root)), owner_(std::move(owner)), allowances_(allowances) {}

  Json write() {
    Json result = plain(root_, {"#", 0});
    Json definitions = Json::object();
    for (size_t index = 0; index < references_.size(); ++index) {
      const Place place{references_[index], 0};
      definitions[fmt::format("d{}", index)] = plain(flattened(target(place.path, place), place), place);
    }
    if (!definitions.empty()) result["$defs"] = std::move(definitions);
    return result;
  }

 private:
  struct Place {
    std::string path;
    int depth;

    [[nodiscard]] Place in(const std::string& step) const { return {path + "/" + step, depth + 1}; }
  };

  [[noreturn]] void refuse(std::string_view keyword, const Place& place, std::string_view reason) const {
    fail("{}: `{}` at {} cannot be enforced: {}", owner_, keyword, place.path, reason);
  }

  [[nodiscard]] const Json& target(const std::string& reference, const Place& place) const {
    try {
      if (reference.starts_with('#')) return root_.at(Json::json_pointer(reference.substr(1)));
    } catch (const Json::exception&) {
      refuse("$ref", place, fmt::format("the schema has nothing at {}", reference));
    }
    refuse("$ref", place, fmt::format("expected a pointer into this schema, found {}", reference));
  }

  void check_value(const std::string& keyword, const Json& value, const Place& place) const {
    const auto expect = [&](bool fits, std::string_view what) {
      if (!fits) refuse(keyword, place, fmt::format("expected {}, found {}", what, value.dump().substr(0, 60)));
    };
    const auto all_strings = [&] { return std::ranges::all_of(value, [](const Json& v) { return v.is_string(); }); };
    if (keyword == "$ref" || keyword == "pattern" || keyword == "format") {
      expect(value.is_string(), "a string");
    } else if (keyword == "required") {
      expect(value.is_array() && all_strings(), "a list of names");
    } else if (keyword == "type") {
      const auto known = [](const Json& type) { return all_types().contains(type.get<std::string>()); };
      expect(all_strings() && std::ranges::all_of(value, known), "names of JSON types");
    } else if (Names{"enum", "prefixItems", "allOf", "anyOf", "oneOf"}.contains(keyword)) {
      expect(value.is_array(), "a list");
    } else if (keyword == "properties" || keyword == "patternProperties") {
      expect(value.is_object(), "an object");
    } else if (speaks_of(keyword, "number")) {
      expect(value.is_number(), "a number");
    } else if (is_lower_bound(keyword) || is_upper_bound(keyword)) {
      expect(value.is_number_unsigned(), "a whole number");
    }
  }

  // Only the keywords that constrain, each in one spelling. Unknown ones are annotations, as the standard has it.
  Json constraints(const Json& node, const Place& place) const {
    Json kept = Json::object();
    if (node.is_boolean()) return node == true ? kept : Json{{"enum", Json::array()}};
    if (!node.is_object()) fail("{}: expected a schema at {}, found a JSON {}", owner_, place.path, node.type_name());
    for (const auto& [keyword, value] : node.items()) {
      if (keyword == "uniqueItems" && value == false) continue;
      if (is_refused(keyword)) refuse(keyword, place, "it is not served");
      if (enforced_keywords().contains(keyword)) kept[keyword] = value;
    }
    if (kept.contains("items") && kept["items"].is_array()) {  // draft 7's tuple
      kept["prefixItems"] = Json(kept["items"]);
      kept["items"] = node.value("additionalItems", Json(true));
    }
    if (kept.contains("type") && !kept["type"].is_array()) kept["type"] = Json::array({kept["type"]});
    for (const auto& [keyword, value] : kept.items()) check_value(keyword, value, place);
    if (kept.contains("type") && holds(kept["type"], "number") && !holds(kept["type"], "integer")) {
      kept["type"].push_back("integer");
    }
    if (node.contains("const")) {
      const Json one = Json::array({node["const"]});
      kept["enum"] = shared_values(one, kept.value("enum", one));
    }
    return kept;
  }

  // Each side's additionalProperties also binds the properties that only the other side names.
  static void join_properties(Json& into, const Json& other) {
    const auto schema_for = [](const Json& side, const std::string& name) {
      const bool named = side.contains("properties") && side["properties"].contains(name);
      return named ? side["properties"][name] : side.value("additionalProperties", Json(true));
    };
    Json joined = Json::object();
    for (const Json* side : {static_cast<const Json*>(&into), &other}) {
      if (!side->contains("properties")) continue;
      for (const auto& [name, unused] : (*side)["properties"].items()) {
        joined[name] = both_schemas(schema_for(into, name), schema_for(other, name));
      }
    }
    into["properties"] = std::move(joined);
  }

  static Json both_schemas(const Json& a, const Json& b) {
    if (a == false || b == true) return a;
    return b == false || a == true ? b : Json{{"allOf", Json::array({a, b})}};
  }

  // Adds the constraints of `other`, which `via` brought in.
  void join(Json& into, const Json& other, std::string_view via, const Place& place) const {
    const auto clash = [&](const char* ours, const char* theirs) {
      if ((into.contains(ours) && other.contains(theirs)) || (into.contains(theirs) && other.contains(ours))) {
        refuse(via, place, fmt::format("it combines `{}` with `{}`", ours, theirs));
      }
    };
    clash("items", "prefixItems");
    clash("additionalProperties", "patternProperties");
    if (into.contains("properties") || other.contains("properties")) join_properties(into, other);
    for (const auto& [keyword, value] : other.items()) {
      if (keyword == "properties") continue;
      if (!into.contains(keyword)) into[keyword] = value;
      Json& own = into[keyword];
      if (own == value) continue;
      if (keyword == "type" || keyword == "enum") {
        own = shared_values(own, value);
      } else if (keyword == "required") {
        own.insert(own.end(), value.begin(), value.end());
      } else if (is_lower_bound(keyword) || is_upper_bound(keyword)) {
        if ((own < value) == is_lower_bound(keyword)) own = value;
      } else if (keyword == "items" || keyword == "additionalProperties" || keyword == "propertyNames") {
        own = both_schemas(own, value);
      } else {
        refuse(via, place, fmt::format("it combines two values of `{}`", keyword));
      }
    }
  }

  // The node's constraints with those of its $ref and allOf joined in.
  Json flattened(const Json& node, const Place& place) {
    if (place.depth > kDeepestSchema) refuse("$ref", {"#", 0}, "the schema expands without end");
    Json own = constraints(node, place);
    allowances_.steps.spend(1 + (own.contains("properties") ? own["properties"].size() : 0), owner_);
    const Json reference = own.value("$ref", Json());
    const Json parts = own.value("allOf", Json::array());
    own.erase("$ref");
    own.erase("allOf");
    if (!reference.is_null()) {
      join(own, flattened(target(reference, place), {reference, place.depth + 1}), "$ref", place);
    }
    for (const Json& part : parts) join(own, flattened(part, place.in("allOf")), "allOf", place);
    return own;
  }

  // Whether it is plain that no value fits both.
  bool disjoint(const Json& a, const Json& b, const Place& place) {
    const auto types = [](const Json& node) {
      if (!node.contains("enum")) return node.value("type", Json(all_types()));
      Json found = Json::array();
      for (const Json& value : node["enum"]) found.push_back(type_of(value));
      return found;
    };
    if (a.contains("enum") && b.contains("enum")) return shared_values(a["enum"], b["enum"]).empty();
    const Json common = shared_values(types(a), types(b));
    if (std::ranges::any_of(common, [](const Json& type) { return type != "object"; })) return false;
    if (common.empty()) return true;
    const auto property = [&](const Json& node, const std::string& name) {
      const Json rest =
          node.contains("patternProperties") ? Json(true) : node.value("additionalProperties", Json(true));
      return flattened(node.value("properties", Json::object()).value(name, rest), place.in(name));
    };
    const auto tells_apart = [&](const Json& name) {
      return place.depth < kDeepestSchema / 2 && disjoint(property(a, name), property(b, name), place.in(name));
    };
    return std::ranges::any_of(a.value("required", Json::array()), tells_apart) ||
           std::ranges::any_of(b.value("required", Json::array()), tells_apart);
  }

  Json plain_choice(Json rest, const std::string& keyword, const Place& place) {
    const Json options = rest[keyword];
    rest.erase(keyword);
    if (options.empty()) refuse(keyword, place, "it is empty");
    std::vector<Json> flat;
    Json result = Json::array();
    for (const Json& option : options) {
      const Place inner = place.in(fmt::format("{}/{}", keyword, result.size()));
      Json joined = rest;
      join(joined, flattened(option, inner), keyword, place);
      const auto overlaps = [&](const Json& earlier) { return !disjoint(earlier, joined, inner); };
      if (keyword == "oneOf" && std::ranges::any_of(flat, overlaps)) {
        refuse(keyword, place, "a value may fit two of its options; use anyOf, or a required tag with `const`");
      }
      result.push_back(plain(rest.empty() ? option : joined, inner));
      flat.push_back(std::move(joined));
    }
    return {{"anyOf", std::move(result)}};
  }

  [[nodiscard]] Json plain_enum(const Json& node, const Place& place) const {
    Json values = Json::array();
    for (const Json& value : node["enum"]) {
      if (node.contains("type") && !holds(node["type"], type_of(value))) continue;
      for (const auto& [keyword, unused] : node.items()) {
        if (speaks_of(keyword, type_of(value))) refuse(keyword, place, "it stands beside `enum` or `const`");
      }
      allowances_.values.spend(1, owner_);
      allowances_.spelled_bytes.spend(value.dump().size(), owner_);
      values.push_back(value);
    }
    if (values.empty()) refuse("enum", place, "no value fits");
    return {{"enum", std::move(values)}};
  }

  void check_width(const Json& object, size_t optional, size_t named, const Place& place) const {
    if (optional > kMostOptional) {
      refuse("properties", place, fmt::format("expected at most {} optional ones, found {}", kMostOptional, optional));
    }
    for (const char* keyword : {"minProperties", "maxProperties"}) {
      if (object.contains(keyword) && named > kMostCountedProperties) {
        refuse(keyword, place, fmt::format("it stands beside more than {} properties", kMostCountedProperties));
      }
    }
  }

  // An object that names properties gets no others unless it asks for them.
  void finish_object(Json& node, const Place& place) {
    const bool named = node.contains("properties");
    const Json rest = node.value("additionalProperties", Json(true));
    const bool open = named ? node.contains("additionalProperties") && rest != false : rest != false;
    Json properties = node.value("properties", Json::object());
    const Json required = node.value("required", Json::array());
    for (const Json& name : required) {
      if (!properties.contains(name)) properties[name.get<std::string>()] = rest;
    }
    check_width(node, properties.size() - required.get<Names>().size(), properties.size(), place);
    Json& kept = node["properties"] = Json::object();
    for (const auto& [name, schema] : properties.items()) {
      allowances_.spelled_bytes.spend(name.size(), owner_);
      if (schema != false || holds(required, name)) kept[name] = plain(schema, place.in("properties/" + name));
    }
    node["additionalProperties"] = open ? plain(rest, place.in("additionalProperties")) : Json(false);
    if (node.contains("propertyNames")) {
      node["propertyNames"] =
          plain(both_schemas({{"type", "string"}}, node["propertyNames"]), place.in("propertyNames"));
      if (node["propertyNames"].size() == 1 && node["propertyNames"].contains("type")) node.erase("propertyNames");
    }
    for (const char* keyword : {"propertyNames", "patternProperties"}) {
      if (node.contains(keyword) && !properties.empty()) refuse(keyword, place, "it stands beside named properties");
    }
    if (node.contains("patternProperties")) {
      const Json patterns = node["patternProperties"];
      if (patterns.size() != 1 || node.contains("propertyNames")) {
        refuse("patternProperties", place, "expected one pattern, and no `propertyNames`");
      }
      node.erase("patternProperties");
      node["propertyNames"] = plain({{"pattern", patterns.begin().key()}}, place.in("patternProperties"));
      node["additionalProperties"] = plain(patterns.front(), place.in("patternProperties"));
    }
    if (node["additionalProperties"] != false && node.value("minProperties", size_t{0}) > 1) {
      refuse("minProperties", place, "names that the schema leaves open could repeat");
    }
  }

  void finish_array(Json& node, const Place& place) {
    const Json items = node.value("items", Json(!node.contains("prefixItems")));
    node["items"] = items == false ? items : plain(items, place.in("items"));
    if (!node.contains("prefixItems")) return;
    for (Json& item : node["prefixItems"]) item = plain(item, place.in("prefixItems"));
  }

  void finish_string(const Json& node, const Place& place) const {
    const bool bounded = node.contains("minLength") || node.contains("maxLength");
    if (node.contains("format") && !is_known_format(node["format"].get<std::string>())) {
      refuse("format", place, fmt::format("{} is not known", node["format"].dump()));
    }
    if (node.contains("format") && (bounded || node.contains("pattern"))) {
      refuse("format", place, "it stands beside `pattern`, `minLength` or `maxLength`");
    }
    if (node.contains("pattern") && bounded) refuse("pattern", place, "it stands beside `minLength` or `maxLength`");
    if (node.value("minLength", size_t{0}) > node.value("maxLength", size_t{INT32_MAX})) {
      refuse("minLength", place, "no string fits");
    }
    if (!node.contains("pattern")) return;
    allowances_.patterns.spend(1, owner_);
    try_alone(node, "pattern", place);
  }

  void finish_number(Json& node, const Place& place) const {
    if (node.contains("multipleOf") && type_of(node["multipleOf"]) == "integer") node["type"] = "integer";
    for (const char* keyword : {"minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"}) {
      if (node["type"] != "integer" || !node.contains(keyword) || !node[keyword].is_number_float()) continue;
      const bool up = is_lower_bound(keyword) != std::string_view(keyword).starts_with("exclusive");
      node[keyword] = up ? std::ceil(node[keyword].get<double>()) : std::floor(node[keyword].get<double>());
    }
    if (node.size() > 1) try_alone(node, node.contains("multipleOf") ? "multipleOf" : (++node.begin()).key(), place);
  }

  // XGrammar has limits of its own, but does not say where in a schema it met them.
  void try_alone(const Json& leaf, std::string_view keyword, const Place& place) const {
    try {
      json_rules(leaf);
    } catch (const Error& error) {
      refuse(keyword, place, error.what());
    }
  }

  Json plain_type(const Json& flat, const std::string& type, const Place& place) {
    Json node = {{"type", type}};
    for (const auto& [keyword, value] : flat.items()) {
      if (speaks_of(keyword, type)) node[keyword] = value;
    }
    if (type == "object") finish_object(node, place);
    if (type == "array") finish_array(node, place);
    if (type == "string") finish_string(node, place);
    if (type == "integer" || type == "number") finish_number(node, place);
    return node;
  }

  Json plain(const Json& node, const Place& place) {
    allowances_.subschemas.spend(1, owner_);
    if (const Json own = constraints(node, place); own.size() == 1 && own.contains("$ref")) {
      const std::string reference = own["$ref"];
      const auto index = std::ranges::find(references_, reference) - references_.begin();
      if (index == std::ssize(references_)) {
        constraints(target(reference, place), place);  // so that a bad reference is refused where it stands
        references_.push_back(reference);
      }
      return {{"$ref", fmt::format("{}d{}", kDefinitions, index)}};
    }
    Json flat = flattened(node, place);
    if (flat.empty()) return flat;
    if (flat.contains("oneOf")) return plain_choice(flat, "oneOf", place);
    if (flat.contains("anyOf")) return plain_choice(flat, "anyOf", place);
    if (flat.contains("enum")) return plain_enum(flat, place);
    Names types = flat.value("type", Names{});
    if (!flat.contains("type")) {
      for (const auto& [keyword, unused] : flat.items()) types.insert(enforced_keywords().at(keyword));
    }
    if (types.contains("number")) types.erase("integer");
    if (types.empty()) refuse("type", place, "no value fits");
    Json options = Json::array();
    for (const std::string& type : types) options.push_back(plain_type(flat, type, place));
    return options.size() == 1 ? options[0] : Json{{"anyOf", std::move(options)}};
  }

  const Json root_;
  std::string owner_;
  SchemaAllowances& allowances_;
  std::vector<std::string> references_;
};

}  // namespace

void Allowance::spend(size_t amount, std::string_view owner) {
  used += amount;
  if (used > most) fail("{}: expected at most {} {} in a request", owner, most, what);
}

Json plain_schema(std::string_view schema, const std::string& owner, SchemaAllowances& allowances) {
  allowances.bytes.spend(schema.size(), owner);
  std::vector<int> entries(kDeepestSchema + 2);  // of the list or object that is open at each depth
  const auto limit_shape = [&](int depth, Json::parse_event_t event, const Json&) {
    using enum Json::parse_event_t;
    if (depth > kDeepestSchema) fail("{}: expected at most {} levels of nesting", owner, kDeepestSchema);
    if (event != value && event != object_start && event != array_start) return true;
    entries[depth + 1] = 0;
    if (++entries[depth] > kWidestSchema) {
      fail("{}: expected at most {} entries in a list or an object", owner, kWidestSchema);
    }
    return true;
  };
  Json root = Json::parse(schema, limit_shape, false);
  if (root.is_discarded()) fail("{}: expected a JSON schema, found text that is not JSON", owner);
  return SchemaWriter(std::move(root), owner, allowances).write();
}

Json followed(const Json& root, const Json& node) {
  if (!node.contains("$ref")) return node;
  return root.at("$defs").at(node["$ref"].get<std::string>().substr(kDefinitions.size()));
}

}  // namespace lockstep::grammar
