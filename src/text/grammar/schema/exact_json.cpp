#include "text/grammar/schema/exact_json.h"

#include <vector>

#include "base/error.h"

namespace lockstep::grammar {
namespace {

class ExactReader final : public Json::json_sax_t {
 public:
  ExactReader(Json& root, int most_depth) : member_(&root), most_depth_(most_depth) {}

  bool null() override { return put(nullptr); }
  bool boolean(bool value) override { return put(value); }
  bool number_integer(int64_t value) override { return put(value); }
  bool number_unsigned(uint64_t value) override { return put(value); }
  bool number_float(double /*rounded*/, const std::string& text) override {
    return put(Json::binary(std::vector<uint8_t>(text.begin(), text.end())));
  }
  bool string(std::string& value) override { return put(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) override { return false; }
  bool start_object(size_t /*size*/) override { return open(Json::object()); }
  bool start_array(size_t /*size*/) override { return open(Json::array()); }
  bool end_object() override { return end_array(); }
  bool end_array() override {
    open_.pop_back();
    return true;
  }
  bool key(std::string& name) override {
    member_ = &(*open_.back())[name];
    return true;
  }
  bool parse_error(size_t /*at*/, const std::string& /*token*/, const Json::exception& /*error*/) override {
    return false;
  }

 private:
  bool put(Json value) {
    if (!open_.empty() && open_.back()->is_array()) member_ = &open_.back()->emplace_back();
    *member_ = std::move(value);
    return true;
  }

  bool open(Json empty) {
    if (std::ssize(open_) == most_depth_) fail("expected at most {} levels of nesting", most_depth_);
    put(std::move(empty));
    open_.push_back(member_);
    return true;
  }

  Json* member_;
  int most_depth_;
  std::vector<Json*> open_;
};

}  // namespace

Json parse_exact(std::string_view text, int most_depth) {
  Json root;
  ExactReader reader(root, most_depth);
  if (!Json::sax_parse(text, &reader)) fail("found text that is not JSON");
  return root;
}

unsigned type_of(const Json& value) {
  if (value.is_binary()) return decimal_of(value).is_whole() ? kInteger : kFraction;
  if (value.is_number()) return kInteger;
  if (value.is_structured()) return value.is_array() ? kArray : kObject;
  return value.is_string() ? kString : value.is_boolean() ? kBoolean : kNull;
}

std::string number_text(const Json& number) {
  return number.is_binary() ? std::string(number.get_binary().begin(), number.get_binary().end()) : number.dump();
}

std::string identity_of(const Json& value) {
  if (value.is_string()) return string_identity(value.get_ref<const std::string&>());
  if (value.is_binary() || value.is_number()) return decimal_of(value).text();
  if (!value.is_structured()) return value.dump();
  std::string text = value.is_array() ? "[" : "{";
  for (auto member = value.begin(); member != value.end(); ++member) {
    if (value.is_object()) text += fmt::format("{}:{}", member.key().size(), member.key());
    const std::string inner = identity_of(*member);
    text += fmt::format("{}:{}", inner.size(), inner);
  }
  return text;
}

}  // namespace lockstep::grammar
