// A request's tools: which the model is shown and where, and which it may call.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "server/json/field.h"
#include "text/chat/conversation.h"
#include "text/grammar/grammar.h"

namespace lockstep {

// The dialect decides which types of tool there are.
enum class ToolStyle { kChat, kResponses, kMessages };
enum class ToolUse { kAuto, kNever, kRequired };

// What the model knows as a plain function, and a client of Responses as something else.
struct ToolOrigin {
  std::string name;
  std::string space;                             // its namespace, or empty
  std::string_view call_type = "function_call";  // of the item that calls it
};

// A tool that comes later, as those that a search finds do, is written where it comes. At the top of the prompt it
// would void the cached history.
class ToolSet {
 public:
  ToolSet() = default;
  ToolSet(const Field& definitions, ToolStyle style);

  // Each of these returns the text that tells the model. A definition is written once.
  std::string load(const Field& definitions, bool at_top);
  std::string load_one(const Field& definition);
  std::string load_named(const std::string& name);  // a deferred one
  std::string withdraw(const std::string& name);

  // After the history: tool_choice, and how many calls may be made.
  void read_choice(const Field& body);

  [[nodiscard]] const std::vector<Tool>& at_top() const { return at_top_; }
  [[nodiscard]] std::vector<Tool> known() const;  // deferred ones too
  [[nodiscard]] std::vector<CallRule> callable() const;
  [[nodiscard]] bool is_narrowed() const;  // some that the model has seen may not be called
  [[nodiscard]] ToolUse use() const { return use_; }
  [[nodiscard]] std::optional<int> max_calls() const { return max_calls_; }
  [[nodiscard]] ToolOrigin origin_of(const std::string& name) const;

 private:
  struct Entry {
    CallRule rule;
    ToolOrigin origin;
    bool deferred = false;
    bool shown = false;
    bool withdrawn = false;
  };

  // They add the places in `entries_` of the tools that they read.
  void read(const Field& definition, std::vector<size_t>& places);
  void read_leaf(const Field& definition, const std::optional<Field>& space, std::vector<size_t>& places);
  std::string show(const std::vector<size_t>& places, bool at_top);
  void allow(const Field& named);
  void read_named_choice(const Field& choice);

  ToolStyle style_ = ToolStyle::kChat;
  bool declared_ = false;  // the request's own list has been read
  std::vector<Entry> entries_;
  std::map<std::string, size_t> places_;  // by the name that the model sees
  std::vector<Tool> at_top_;
  std::optional<Field> first_hosted_;
  bool hosted_search_ = false;
  std::set<std::string> allowed_;  // empty for all
  ToolUse use_ = ToolUse::kAuto;
  std::optional<int> max_calls_;
};

// The name that the model sees, from an object with `name` and perhaps `namespace`.
std::string flat_tool_name(const Field& named);
// Whether a tool of this type is run by the maker of another model, and so by nobody here.
bool is_hosted_tool(const Field& definition, ToolStyle style);

}  // namespace lockstep
