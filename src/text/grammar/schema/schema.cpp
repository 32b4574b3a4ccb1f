#include "text/grammar/schema/schema.h"

#include <charconv>
#include <cmath>

#include "text/grammar/automata/pattern.h"
#include "text/grammar/schema/formats.h"
#include "text/utf8.h"

namespace lockstep::grammar {
namespace {

constexpr int kDeepestSchema = 100;
constexpr int kLongestChain = 300;  // of subschemas that speak of one value
constexpr int kSmallestStepOrder = -330;

std::string without_percent_escapes(std::string_view text) {
  std::string plain;
  for (size_t at = 0; at < text.size(); ++at) {
    unsigned char byte = text[at];
    const char* digits = text.data() + at + 1;
    unsigned char escaped = 0;
    if (byte == '%' && at + 2 < text.size() && std::from_chars(digits, digits + 2, escaped, 16).ptr == digits + 2) {
      byte = escaped;
      at += 2;
    }
    plain += static_cast<char>(byte);
  }
  return plain;
}

unsigned types_spoken_of(const Subschema& own) {
  const Count any;
  unsigned types = own.other_values != nullptr || !own.refusal.empty() ? kAnyType : 0U;
  if (!own.bounds.empty() || own.step || own.other_step) types |= kNumber;
  if (own.length != any || !own.patterns.empty() || own.other_pattern != nullptr) types |= kString;
  if (own.item_count != any || !own.prefix.empty() || own.items != nullptr || own.contains != nullptr || own.unique ||
      own.unevaluated_items != nullptr) {
    types |= kArray;
  }
  if (own.property_count != any || !own.properties.empty() || !own.required.empty() || own.names != nullptr ||
      !own.pattern_properties.empty() || own.additional != nullptr || own.unevaluated_properties != nullptr) {
    types |= kObject;
  }
  return types;
}

}  // namespace

void Subschema::settle() {
  constrained = types_spoken_of(*this);
  possible = types;
  certain = types & ~constrained;
  if (values) {
    unsigned listed = 0;
    for (const auto& [identity, value] : *values) listed |= type_of(*value);
    possible &= listed;
    certain &= listed & kNull;
  }
  for (const Subschema* part : all_of) {
    possible &= part->possible;
    certain &= part->certain;
  }
  for (const auto* options : {&any_of, &one_of}) {
    if (!*options) continue;
    unsigned some = 0;
    unsigned several = 0;
    unsigned surely = 0;
    for (const Subschema* option : **options) {
      several |= some & option->possible;
      some |= option->possible;
      surely |= option->certain;
    }
    possible &= some;
    certain &= options == &one_of ? surely & ~several : surely;
  }
  if (negated != nullptr) {
    possible &= ~negated->certain;
    certain &= ~negated->possible;
  }
}

// Reads the subschemas that the root leads to, each once.
class Schema::Reader {
 public:
  Reader(Schema& schema, Effort& effort) : schema_(schema), effort_(effort) {}

  void read() {
    find_names(schema_.json_);
    subschema(schema_.json_, "#");
    for (; !unread_.empty(); unread_.pop_front()) {
      std::tie(node_, own_) = unread_.front();
      read_keywords();
    }
    heights_.resize(schema_.subschemas_.size());
    for (const Subschema& each : schema_.subschemas_) settle(each, 0);
  }

 private:
  void find_names(const Json& node) {
    effort_.spend(20);
    if (!node.is_structured()) return;
    for (const Json& child : node) find_names(child);
    for (const std::string_view keyword : {"$id", "id", "$anchor"}) {
      const auto name = node.find(keyword);
      if (name == node.end() || !name->is_string()) continue;
      named_.emplace((keyword == "$anchor" ? "#" : "") + name->get<std::string>(), &node);
    }
  }

  const Subschema* subschema(const Json& node, std::string path) {
    const auto [entry, added] = known_.try_emplace(&node);
    if (!added) return entry->second;
    if (!node.is_object() && !node.is_boolean()) {
      fail("{}: expected a schema at {}, found {}", schema_.owner_, path, shown(node));
    }
    Subschema& made = schema_.add(std::move(path), effort_);
    if (node.is_object()) unread_.emplace_back(&node, &made);
    if (node == false) made.types = 0;
    return entry->second = &made;
  }

  Subschema& helper() { return schema_.add(own_->path, effort_); }

  static std::string shown(const Json& value) {
    if (value.is_structured()) return value.is_array() ? "a list" : "an object";
    return valid_utf8((value.is_binary() ? number_text(value) : value.dump()).substr(0, 60));
  }

  void expect(bool fits, std::string_view keyword, std::string_view what) const {
    if (fits) return;
    throw Error(schema_.refusal(keyword, *own_, fmt::format("expected {}, found {}", what, shown(*find(keyword)))));
  }

  [[nodiscard]] const Json* find(std::string_view keyword) const {
    const auto found = node_->find(keyword);
    return found == node_->end() ? nullptr : &*found;
  }

  [[nodiscard]] const Json* find(std::string_view keyword, unsigned types, std::string_view what) const {
    const Json* value = find(keyword);
    expect(value == nullptr || (type_of(*value) & types) != 0, keyword, what);
    return value;
  }

  const Subschema* child(std::string_view keyword) {
    const Json* value = find(keyword);
    return value == nullptr ? nullptr : subschema(*value, fmt::format("{}/{}", own_->path, keyword));
  }

  std::optional<Subschemas> children(std::string_view keyword) {
    const Json* list = find(keyword, kArray, "a list");
    if (list == nullptr) return std::nullopt;
    Subschemas all;
    for (const Json& item : *list)
      all.push_back(subschema(item, fmt::format("{}/{}/{}", own_->path, keyword, all.size())));
    return all;
  }

  template <typename Take>
  void each_member(std::string_view keyword, Take take) {
    const Json* object = find(keyword, kObject, "an object");
    if (object == nullptr) return;
    for (auto member = object->begin(); member != object->end(); ++member) {
      take(member.key(), *member, fmt::format("{}/{}/{}", own_->path, keyword, member.key()));
    }
  }

  Count count(std::string_view least, std::string_view most, Count unless_given = {}) const {
    const auto number = [&](std::string_view keyword, int otherwise) {
      const Json* value = find(keyword, kInteger, "a whole number");
      if (value == nullptr) return otherwise;
      const Decimal exact = decimal_of(*value);
      expect(!exact.is_negative(), keyword, "a whole number");
      return exact.order() >= 9 ? kUnbounded - (keyword == least ? 1 : 0) : std::stoi(exact.whole_text());
    };
    return {number(least, unless_given.least), number(most, unless_given.most)};
  }

  void read_keywords() {
    read_types();
    read_values();
    read_combinations();
    read_condition();
    read_number();
    read_string();
    read_array();
    read_object();
    for (const char* keyword : {"dependencies", "dependentRequired", "dependentSchemas"}) read_dependencies(keyword);
    for (const char* keyword : {"$dynamicRef", "$recursiveRef"}) {
      if (find(keyword) != nullptr) own_->refusal = schema_.refusal(keyword, *own_, "it is not served");
    }
  }

  void read_types() {
    static const std::map<std::string, unsigned> kNamed = {
        {"null", kNull},     {"boolean", kBoolean}, {"integer", kInteger}, {"number", kNumber},
        {"string", kString}, {"array", kArray},     {"object", kObject}};
    const Json* names = find("type", kString | kArray, "names of JSON types");
    if (names == nullptr) return;
    own_->types = 0;
    for (const Json& name : *names) {  // a string counts as a list of one
      expect(name.is_string() && kNamed.contains(name.get<std::string>()), "type", "names of JSON types");
      own_->types |= kNamed.at(name.get<std::string>());
    }
  }

  void read_values() {
    if (const Json* list = find("enum", kArray, "a list")) {
      expect(!list->empty(), "enum", "at least one value");
      effort_.spend(200 * list->size());
      own_->values.emplace();
      for (const Json& value : *list) own_->values->emplace(identity_of(value), &value);
    }
    if (const Json* value = find("const")) {
      Subschema& one = helper();
      one.values = Values{{identity_of(*value), value}};
      own_->all_of.push_back(&one);
    }
  }

  void read_combinations() {
    for (const Subschema* part : children("allOf").value_or(Subschemas())) own_->all_of.push_back(part);
    own_->any_of = children("anyOf");
    own_->one_of = children("oneOf");
    own_->negated = child("not");
    if (const Json* reference = find("$ref", kString, "a string")) {
      const auto& name = reference->get_ref<const std::string&>();
      own_->all_of.push_back(subschema(target(name), name));
    }
  }

  [[nodiscard]] const Json& target(const std::string& reference) const {
    if (reference != "#" && named_.contains(reference)) return *named_.at(reference);
    const size_t mark = std::min(reference.find('#'), reference.size());
    const std::string document = reference.substr(0, mark);
    expect(document.empty() || named_.contains(document), "$ref", "a pointer into this schema");
    try {
      const Json& base = document.empty() ? schema_.json_ : *named_.at(document);
      return base.at(
          Json::json_pointer(without_percent_escapes(reference.substr(std::min(mark + 1, reference.size())))));
    } catch (const Json::exception&) {
      throw Error(schema_.refusal("$ref", *own_, fmt::format("the schema has nothing at {}", reference)));
    }
  }

  void require_either(const Subschema& one, const Subschema& other) {
    Subschema& either = helper();
    either.any_of = {&one, &other};
    own_->all_of.push_back(&either);
  }

  void read_condition() {
    const Subschema* condition = child("if");
    if (condition == nullptr) return;
    Subschema& met = helper();
    Subschema& unmet = helper();
    met.all_of = {condition};
    unmet.negated = condition;
    if (const Subschema* then = child("then")) met.all_of.push_back(then);
    if (const Subschema* otherwise = child("else")) unmet.all_of.push_back(otherwise);
    require_either(met, unmet);
  }

  void read_dependencies(std::string_view keyword) {
    each_member(keyword, [&](const std::string& name, const Json& value, const std::string& path) {
      Subschema& never = helper();
      Subschema& absent = helper();
      Subschema& present = helper();
      never.types = 0;
      absent.properties[name] = &never;
      present.types = kObject;
      present.required = value.is_array() ? names_in(value, keyword) : std::set<std::string>();
      present.required.insert(name);
      if (!value.is_array()) present.all_of = {subschema(value, path)};
      require_either(absent, present);
    });
  }

  [[nodiscard]] std::set<std::string> names_in(const Json& list, std::string_view keyword) const {
    expect(std::ranges::all_of(list, [](const Json& name) { return name.is_string(); }), keyword, "a list of names");
    effort_.spend(50 * list.size());
    return list.get<std::set<std::string>>();
  }

  void read_number() {
    for (const bool lower : {true, false}) {
      // In draft 4 the exclusive keywords are flags on the others.
      const Json* exclusive = find(lower ? "exclusiveMinimum" : "exclusiveMaximum", kNumber | kBoolean, "a number");
      if (exclusive != nullptr && !exclusive->is_boolean())
        own_->bounds.push_back({decimal_of(*exclusive), lower, true});
      if (const Json* bound = find(lower ? "minimum" : "maximum", kNumber, "a number")) {
        own_->bounds.push_back({decimal_of(*bound), lower, exclusive != nullptr && *exclusive == true});
      }
    }
    if (const Json* step = find("multipleOf", kNumber, "a number")) {
      const Decimal exact = decimal_of(*step);
      expect(exact > Decimal() && exact.digits() <= Decimal::kMostStepDigits && exact.order() >= kSmallestStepOrder,
             "multipleOf", "a number above 0 with at most 18 digits");
      own_->step = exact;
    }
  }

  void read_string() {
    own_->length = count("minLength", "maxLength");
    if (const Json* source = find("pattern", kString, "a string")) {
      own_->patterns.push_back(pattern(source->get<std::string>(), "pattern"));
    }
    const Json* name = find("format", kString, "a string");
    if (const Format* format = name != nullptr ? find_format(name->get<std::string>()) : nullptr) {
      const Pattern known{name->get<std::string>(), format->language, "", true, format->is_complete, format->longest};
      own_->patterns.push_back(&schema_.patterns_.try_emplace("format " + known.source, known).first->second);
    }
  }

  const Pattern* pattern(const std::string& source, std::string_view keyword) {
    const auto [entry, added] = schema_.patterns_.try_emplace("pattern " + source, Pattern{source});
    Pattern& made = entry->second;
    if (!added) return &made;
    try {
      made.language = std::make_shared<Language>(searched_matches(source, Reading::kNarrow, effort_), effort_);
      schema_.size_bytes_ += made.language->size_bytes();
    } catch (const TooMuchWork& error) {
      throw Error(schema_.refusal(keyword, *own_, error.what()));
    } catch (const Error& error) {
      made.refusal = schema_.refusal(keyword, *own_, error.what());
    }
    return &made;
  }

  void read_array() {
    own_->item_count = count("minItems", "maxItems");
    const bool is_old_tuple = find("items") != nullptr && find("items")->is_array();
    own_->prefix = children(is_old_tuple ? "items" : "prefixItems").value_or(Subschemas());
    own_->items = child(is_old_tuple ? "additionalItems" : "items");
    own_->contains = child("contains");
    own_->contained = count("minContains", "maxContains", own_->contained);
    const Json* unique = find("uniqueItems", kBoolean, "true or false");
    own_->unique = unique != nullptr && *unique == true;
    own_->unevaluated_items = child("unevaluatedItems");
  }

  void read_object() {
    own_->property_count = count("minProperties", "maxProperties");
    const Json* required = find("required", kArray | kBoolean, "a list of names");
    if (required != nullptr && required->is_array()) own_->required = names_in(*required, "required");
    each_member("properties", [&](const std::string& name, const Json& value, const std::string& path) {
      own_->properties[name] = subschema(value, path);
      if (value.contains("required") && value["required"] == true) own_->required.insert(name);  // as in draft 3
    });
    each_member("patternProperties", [&](const std::string& source, const Json& value, const std::string& path) {
      own_->pattern_properties.emplace_back(pattern(source, "patternProperties"), subschema(value, path));
    });
    own_->additional = child("additionalProperties");
    own_->names = child("propertyNames");
    own_->unevaluated_properties = child("unevaluatedProperties");
  }

  // Returns the longest chain below it.
  int settle(const Subschema& own, int depth) {
    int& height = heights_[own.serial];
    if (depth + height > kLongestChain) throw Error(schema_.refusal("$ref", own, "the schema expands without end"));
    if (height > 0) return height;
    Subschemas parts = own.all_of;
    for (const auto* options : {&own.any_of, &own.one_of}) {
      if (*options) parts.insert(parts.end(), (*options)->begin(), (*options)->end());
    }
    if (own.negated != nullptr) parts.push_back(own.negated);
    int below = 0;
    for (const Subschema* part : parts) below = std::max(below, settle(*part, depth + 1));
    schema_.subschemas_[own.serial].settle();
    return height = below + 1;
  }

  Schema& schema_;
  Effort& effort_;
  std::map<std::string, const Json*> named_;
  std::map<const Json*, const Subschema*> known_;
  std::deque<std::pair<const Json*, Subschema*>> unread_;
  const Json* node_ = nullptr;  // what is being read
  Subschema* own_ = nullptr;    // and into what
  std::vector<int> heights_;
};

Schema::Schema(std::string_view text, std::string owner, Effort& effort)
    : owner_(std::move(owner)), size_bytes_(8 * text.size()) {
  effort.spend(10 * text.size());
  try {
    json_ = parse_exact(text, kDeepestSchema);
  } catch (const Error& error) {
    fail("{}: {}", owner_, error.what());
  }
  Reader(*this, effort).read();
}

std::string Schema::refusal(std::string_view keyword, const Subschema& at, std::string_view reason) const {
  return fmt::format("{}: `{}` at {} cannot be enforced: {}", owner_, keyword, at.path, reason);
}

Subschema& Schema::add(std::string path, Effort& effort) {
  effort.spend(2000 + 4 * path.size());
  size_bytes_ += sizeof(Subschema) + path.size();
  return subschemas_.emplace_back(Subschema{.serial = static_cast<int>(subschemas_.size()), .path = std::move(path)});
}

}  // namespace lockstep::grammar
