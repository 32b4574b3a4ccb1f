#include "server/api/conversation/tool_set.h"

#include <algorithm>
#include <utility>

#include "server/api/api_error.h"
#include "server/api/conversation/builtin_tools.h"
#include "server/json/json_writer.h"
#include "text/chat/history.h"
#include "text/jinja/json.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMaxTools = 4096;
constexpr const char* kCustomToolSchema =
    R"({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"], )"
    R"("additionalProperties": false})";

std::string name_in_space(const std::string& space, const std::string& name) {
  if (space.empty()) return name;
  return space.ends_with("__") ? space + name : space + "__" + name;
}

Field schema_of_tool(const Field& definition) {
  return definition["parameters"].otherwise(definition["input_schema"]).otherwise(definition["inputSchema"]);
}

// Chat nests a function in its tool, and the other dialects do not.
Field function_of_tool(const Field& definition) { return definition["function"].otherwise(definition); }

// Spaced as templates space it, whatever the client wrote.
std::string json_for_model(const std::string& json) {
  const std::optional<jinja::Value> value = jinja::read_json(json);
  return value ? jinja::write_json(*value) : json;
}

// With what templates have no place for.
std::string description_of_tool(const Field& function, std::string_view fallback) {
  std::string text = function["description"].text_or(fallback);
  if (const Field grammar = function["format"]["definition"]) {
    append_paragraph(text, "The input follows this grammar:\n" + grammar.text());
  }
  for (const Field& example : function["input_examples"].items()) {
    append_paragraph(text, "Example of the arguments: " + json_for_model(example.json()));
  }
  if (const Field output = function["output_schema"]) {
    append_paragraph(text, "The result fits this schema: " + json_for_model(output.json()));
  }
  return text;
}

std::string definition_for_model(const Tool& tool) {
  Json function = Json::object({{"name", tool.name}});
  if (!tool.description.empty()) function.set("description", tool.description);
  if (!tool.parameters.empty()) function.set("parameters", Json::verbatim(tool.parameters));
  return json_for_model(Json::object({{"type", "function"}, {"function", function}}).text());
}

void require_direct_caller(const Field& callers) {
  const auto is_direct = [](const Field& caller) { return caller.any_text() == "direct"; };
  if (callers && std::ranges::none_of(callers.items(), is_direct)) {
    callers.refuse("must hold direct: no hosted code calls tools here");
  }
}

ToolUse read_tool_use(const Field& mode) {
  const std::string name = mode.text_or("auto");
  if (name == "auto") return ToolUse::kAuto;
  if (name == "none") return ToolUse::kNever;
  if (name == "required" || name == "any") return ToolUse::kRequired;
  mode.expected("auto, none, required or a tool");
}

[[noreturn]] void refuse_hosted_tool(const Field& where) {
  where.refuse(fmt::format("is the hosted tool {}, and hosted tools are not served: nobody here would run it",
                           valid_utf8(where["name"].otherwise(where["type"]).any_text().substr(0, 60))));
}

}  // namespace

std::string flat_tool_name(const Field& named) {
  return name_in_space(named["namespace"].any_text(), named["name"].any_text());
}

bool is_hosted_tool(const Field& definition, ToolStyle style) {
  const std::string type = definition.require_object()["type"].text_or("function");
  if (style == ToolStyle::kChat || type == "function" || type == "custom" || type == "namespace") return false;
  if (type == "tool_search") return definition["execution"].any_text() != "client";
  if (type == "shell") return definition["environment"]["type"].text_or("local") != "local";
  return find_builtin_tool(type, style) == nullptr && !(definition["name"] && schema_of_tool(definition));
}

ToolSet::ToolSet(const Field& definitions, ToolStyle style) : style_(style) {
  std::vector<size_t> places;
  for (const Field& definition : definitions.items()) read(definition, places);
  const auto is_deferred = [&](size_t place) { return entries_[place].deferred; };
  // Where no search can run, nothing would ever load them.
  if (!hosted_search_ && !std::ranges::all_of(places, is_deferred)) std::erase_if(places, is_deferred);
  show(places, true);
  declared_ = true;
}

void ToolSet::read(const Field& definition, std::vector<size_t>& places) {
  if (is_hosted_tool(definition, style_)) {
    if (!first_hosted_) first_hosted_ = definition;
    hosted_search_ = hosted_search_ || definition["type"].text().starts_with("tool_search");
    return;
  }
  const bool is_namespace = style_ == ToolStyle::kResponses && definition["type"].any_text() == "namespace";
  if (!is_namespace) return read_leaf(definition, std::nullopt, places);
  for (const Field& inner : definition["tools"].items()) read_leaf(inner.require_object(), definition, places);
}

void ToolSet::read_leaf(const Field& definition, const std::optional<Field>& space, std::vector<size_t>& places) {
  const std::string type = definition["type"].text_or("function");
  if (style_ == ToolStyle::kChat && type != "function") definition["type"].expected("function");
  const BuiltinTool* builtin = find_builtin_tool(type, style_);
  if (builtin != nullptr && builtin->parameters.empty()) {
    definition["type"].refuse(fmt::format("is {}, which is not served: offer it as a function", type));
  }
  const Field function = function_of_tool(definition).require_object();
  require_direct_caller(function["allowed_callers"]);

  Entry entry{.deferred = function["defer_loading"].otherwise(definition["defer_loading"]).boolean_or(false)};
  entry.origin.name = builtin != nullptr ? function["name"].text_or(type) : function["name"].text();
  if (space) entry.origin.space = (*space)["name"].text();
  Tool& tool = entry.rule.tool;
  tool.name = name_in_space(entry.origin.space, entry.origin.name);
  // A call spells the name between a tag's brackets, on one line.
  if (tool.name.empty() || tool.name.find_first_of("<>\n") != std::string::npos) {
    function["name"].expected("a name without angle brackets or line breaks");
  }
  // A namespace describes itself once, in its first tool.
  if (space && (*space)["tools"].first_item()->spelling().data() == definition.spelling().data()) {
    tool.description = (*space)["description"].text_or("");
  }
  append_paragraph(tool.description, description_of_tool(function, builtin != nullptr ? builtin->description : ""));
  if (builtin != nullptr) {
    tool.parameters = builtin->parameters;
    entry.origin.call_type = builtin->call_type;
  }
  if (const Field schema = schema_of_tool(function)) tool.parameters = schema.require_object().json();
  if (style_ == ToolStyle::kResponses && type == "custom") {
    tool.parameters = kCustomToolSchema;
    entry.origin.call_type = "custom_tool_call";
  }
  entry.rule.strict = function["strict"].otherwise(definition["strict"]).boolean_or(false);

  // A later definition replaces an earlier one. The request's own list is shown as it is.
  const auto [named, is_new] = places_.emplace(tool.name, entries_.size());
  if (is_new || !declared_) {
    if (entries_.size() == kMaxTools) definition.refuse(fmt::format("is past the limit of {} tools", kMaxTools));
    named->second = entries_.size();
    entries_.emplace_back();
  }
  Entry& kept = entries_[named->second];
  entry.shown = kept.shown && definition_for_model(kept.rule.tool) == definition_for_model(tool);
  kept = std::move(entry);
  places.push_back(named->second);
}

std::string ToolSet::show(const std::vector<size_t>& places, bool at_top) {
  // Only with a tool at the top does a template say how to call one.
  at_top = at_top || at_top_.empty();
  std::string names;
  std::string definitions;
  for (const size_t place : places) {
    Entry& entry = entries_[place];
    names += (names.empty() ? "" : ", ") + entry.rule.tool.name;
    entry.withdrawn = false;
    if (std::exchange(entry.shown, true)) continue;
    if (at_top) {
      at_top_.push_back(entry.rule.tool);
    } else {
      definitions += definition_for_model(entry.rule.tool) + "\n";
    }
  }
  if (names.empty()) return "No tools were found.";
  return fmt::format("You can now call {}.{}", names,
                     definitions.empty() ? "" : "\n<tools>\n" + definitions + "</tools>");
}

std::string ToolSet::load(const Field& definitions, bool at_top) {
  std::vector<size_t> places;
  for (const Field& definition : definitions.items()) read(definition, places);
  return show(places, at_top);
}

std::string ToolSet::load_one(const Field& definition) {
  std::vector<size_t> places;
  read(definition, places);
  return show(places, false);
}

std::string ToolSet::load_named(const std::string& name) {
  const auto named = places_.find(name);
  return named == places_.end() ? withdraw(name) : show({named->second}, false);
}

std::string ToolSet::withdraw(const std::string& name) {
  if (const auto named = places_.find(name); named != places_.end()) entries_[named->second].withdrawn = true;
  return fmt::format("You can no longer call {}.", name);
}

void ToolSet::allow(const Field& named) {
  const Field function = function_of_tool(named.require_object());
  const BuiltinTool* builtin = find_builtin_tool(named["type"].any_text(), style_);
  const auto place = places_.find(builtin != nullptr ? std::string(builtin->type) : flat_tool_name(function));
  if (place == places_.end()) {
    const bool by_type = !function["name"] && is_hosted_tool(named, style_);
    const bool by_name =
        first_hosted_ && function["name"] && (*first_hosted_)["name"].any_text() == function["name"].any_text();
    if (by_type || by_name) refuse_hosted_tool(named);
    function["name"].expected("the name of one of the tools");
  }
  show({place->second}, true);
  allowed_.insert(place->first);
}

void ToolSet::read_named_choice(const Field& choice) {
  const std::string type = choice["type"].any_text();
  if (type == "auto" || type == "none" || type == "any" || type == "required" ||
      (style_ == ToolStyle::kMessages && type.empty() && !choice["name"])) {
    use_ = read_tool_use(choice["type"]);
  } else if (type == "allowed_tools" || choice["allowed_tools"]) {
    const Field allowed = choice["allowed_tools"].otherwise(choice);
    use_ = read_tool_use(allowed["mode"]);
    for (const Field& tool : allowed["tools"].items()) {
      if (!is_hosted_tool(tool, style_) || find_builtin_tool(tool["type"].any_text(), style_) != nullptr) allow(tool);
    }
    if (allowed_.empty() && allowed["tools"].first_item()) refuse_hosted_tool(*allowed["tools"].first_item());
    if (allowed_.empty()) use_ = ToolUse::kNever;
  } else {
    allow(choice);
    use_ = ToolUse::kRequired;
    max_calls_ = 1;
  }
}

void ToolSet::read_choice(const Field& body) {
  const Field choice = body["tool_choice"];
  if (choice.is_object()) {
    read_named_choice(choice);
    if (choice["disable_parallel_tool_use"].boolean_or(false)) max_calls_ = 1;
  } else {
    use_ = read_tool_use(choice);
  }
  if (!body["parallel_tool_calls"].boolean_or(true)) max_calls_ = 1;
  if (const Field most = body["max_tool_calls"]) {
    max_calls_ = std::min(most.integer(use_ == ToolUse::kRequired ? 1 : 0), max_calls_.value_or(most.integer(0)));
    if (max_calls_ == 0) use_ = ToolUse::kNever;
  }

  // Alone, it is what the request is for, and the model would make up its result.
  if (first_hosted_ && entries_.empty() && use_ != ToolUse::kNever) refuse_hosted_tool(*first_hosted_);
  if (entries_.empty() && use_ != ToolUse::kRequired) return;
  if (std::ranges::any_of(entries_, [](const Entry& entry) { return entry.shown && !entry.withdrawn; })) return;
  if (use_ == ToolUse::kRequired) {
    throw ApiError(400, "tool_choice asks for a call, but tools holds no function", "tool_choice");
  }
  use_ = ToolUse::kNever;
}

std::vector<Tool> ToolSet::known() const {
  std::vector<Tool> tools;
  tools.reserve(entries_.size());
  for (const Entry& entry : entries_) tools.push_back(entry.rule.tool);
  return tools;
}

std::vector<CallRule> ToolSet::callable() const {
  std::vector<CallRule> rules;
  for (const Entry& entry : entries_) {
    const bool allowed = allowed_.empty() || allowed_.contains(entry.rule.tool.name);
    if (entry.shown && !entry.withdrawn && allowed) rules.push_back(entry.rule);
  }
  return rules;
}

bool ToolSet::is_narrowed() const { return !allowed_.empty() || std::ranges::any_of(entries_, &Entry::withdrawn); }

ToolOrigin ToolSet::origin_of(const std::string& name) const {
  const auto named = places_.find(name);
  return named == places_.end() ? ToolOrigin{.name = name} : entries_[named->second].origin;
}

}  // namespace lockstep
