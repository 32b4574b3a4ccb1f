#include "text/chat/history.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <deque>
#include <map>
#include <utility>

#include "base/fingerprint.h"
#include "text/jinja/json.h"
#include "text/json_text.h"
#include "text/tags.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr std::string_view kMissingResult = "(no result)";

// Other servers leave reasoning in the answer.
void move_inline_reasoning(Message& message) {
  std::string_view rest = trim_start(message.content);
  if (!message.reasoning.empty() || !rest.starts_with(kThinkOpen)) return;
  rest.remove_prefix(kThinkOpen.size());
  const size_t end = rest.find(kThinkClose);
  if (end == std::string_view::npos) {
    message.reasoning = trim_start(rest);
    message.content.clear();
  } else {
    message.reasoning = trim(rest.substr(0, end));
    message.content = std::string(trim_start(rest.substr(end + kThinkClose.size())));
  }
}

// For each message, the results of its calls: null where there is none.
class ResultMatcher {
 public:
  explicit ResultMatcher(const std::vector<Message>& messages)
      : messages_(messages), results_(messages.size()), matched_(messages.size()) {
    for (size_t i = 0; i < messages.size(); ++i) {
      if (messages[i].role == Role::kAssistant) results_[i].resize(messages[i].tool_calls.size());
    }
    // Ids may repeat from turn to turn, so a result answers the nearest call before it; failing that, one after it.
    match_by_id(false);
    match_by_id(true);
    match_by_position();
  }

  [[nodiscard]] const std::vector<const Message*>& results(size_t message) const { return results_[message]; }
  [[nodiscard]] bool is_matched(size_t message) const { return matched_[message]; }

 private:
  void match_by_id(bool backwards) {
    std::map<std::string_view, std::deque<const Message**>> waiting;
    for (size_t step = 0; step < messages_.size(); ++step) {
      const size_t i = backwards ? messages_.size() - 1 - step : step;
      const Message& message = messages_[i];
      for (size_t call = results_[i].size(); call-- > 0;) {
        if (results_[i][call] == nullptr) waiting[message.tool_calls[call].id].push_front(&results_[i][call]);
      }
      if (message.role != Role::kTool || matched_[i] || message.tool_call_id.empty()) continue;
      if (auto& calls = waiting[message.tool_call_id]; !calls.empty()) {
        *calls.front() = &message;
        calls.pop_front();
        matched_[i] = true;
      }
    }
  }

  // A result whose id names no call takes the first free place of the assistant's turn before it.
  void match_by_position() {
    size_t turn = 0;
    size_t call = 0;
    for (size_t i = 0; i < messages_.size(); ++i) {
      if (messages_[i].role == Role::kAssistant) {
        turn = i;
        call = 0;
      }
      if (messages_[i].role != Role::kTool || matched_[i]) continue;
      while (call < results_[turn].size() && results_[turn][call] != nullptr) ++call;
      if (call == results_[turn].size()) continue;
      results_[turn][call] = &messages_[i];
      matched_[i] = true;
    }
  }

  const std::vector<Message>& messages_;
  std::vector<std::vector<const Message*>> results_;
  std::vector<bool> matched_;
};

// A gap before a later result is filled, or that result would seem to answer the wrong call.
void append_results(std::vector<Message>& history, const Message& turn, std::vector<const Message*> results,
                    bool needs_names) {
  while (!results.empty() && results.back() == nullptr) results.pop_back();
  for (size_t call = 0; call < results.size(); ++call) {
    history.push_back(results[call] != nullptr ? *results[call]
                                               : Message{.role = Role::kTool, .content = std::string(kMissingResult)});
    history.back().tool_call_id = turn.tool_calls[call].id;
    if (needs_names && history.back().name.empty()) history.back().name = turn.tool_calls[call].name;
  }
}

// An id's short form follows from that id alone, so a longer history starts with the same prompt.
void shorten_ids(std::vector<Message>& messages) {
  const auto shorten = [](std::string& id) {
    constexpr size_t kLetters = 9;
    const bool fits = id.size() == kLetters && std::ranges::all_of(id, [](unsigned char c) { return std::isalnum(c); });
    if (!fits) id = sha256_hex(id).substr(0, kLetters);
  };
  for (Message& message : messages) {
    if (message.role == Role::kTool) shorten(message.tool_call_id);
    for (ToolCall& call : message.tool_calls) shorten(call.id);
  }
}

void write_calls_as_text(std::vector<Message>& messages, const std::optional<OwnCallFormat>& own_format) {
  const OwnCallFormat format = own_format.value_or(OwnCallFormat{"<tool_call>\n", "\n</tool_call>", "arguments"});
  for (Message& message : messages) {
    for (const ToolCall& call : message.tool_calls) {
      if (!message.content.empty()) message.content += '\n';
      message.content += fmt::format(R"({}{{"name": {}, "{}": {}}}{})", format.open, json_quoted(call.name),
                                     format.arguments_key, call.arguments, format.close);
    }
    message.tool_calls.clear();
  }
}

void write_results_as_text(std::vector<Message>& messages) {
  std::vector<Message> plain;
  bool after_result = false;
  for (Message& message : messages) {
    const bool is_result = message.role == Role::kTool;
    if (is_result) {
      if (!after_result) plain.push_back({.role = Role::kUser});
      plain.back().content += (after_result ? "\n<tool_response>\n" : "<tool_response>\n") + message.content;
      plain.back().content += "\n</tool_response>";
    } else {
      plain.push_back(std::move(message));
    }
    after_result = is_result;
  }
  messages = std::move(plain);
}

// Each call gets a turn of its own, which its result follows.
void take_calls_one_by_one(std::vector<Message>& messages) {
  std::vector<Message> spread;
  for (size_t next = 0; next < messages.size();) {
    std::vector<ToolCall> calls = std::exchange(messages[next].tool_calls, {});
    spread.push_back(std::move(messages[next++]));
    for (size_t call = 0; call < calls.size(); ++call) {
      if (call > 0) spread.push_back({.role = Role::kAssistant});
      spread.back().tool_calls.push_back(std::move(calls[call]));
      if (next < messages.size() && messages[next].role == Role::kTool) spread.push_back(std::move(messages[next++]));
    }
  }
  messages = std::move(spread);
}

void join_turns_of_one_role(std::vector<Message>& messages) {
  std::vector<Message> joined;
  for (Message& message : messages) {
    if (joined.empty() || joined.back().role != message.role || message.role == Role::kTool) {
      joined.push_back(std::move(message));
      continue;
    }
    Message& last = joined.back();
    append_paragraph(last.content, message.content);
    append_paragraph(last.reasoning, message.reasoning);
    last.tool_calls.insert(last.tool_calls.end(), message.tool_calls.begin(), message.tool_calls.end());
  }
  messages = std::move(joined);
}

}  // namespace

std::vector<Message> ordered_history(const std::vector<Message>& messages, const TemplateHabits& habits) {
  const ResultMatcher matcher(messages);
  std::vector<Message> history;
  for (size_t i = 0; i < messages.size(); ++i) {
    const Message& message = messages[i];
    if (matcher.is_matched(i)) continue;
    if (message.role == Role::kAssistant) {
      history.push_back(message);
      if (habits.takes_reasoning) move_inline_reasoning(history.back());
      append_results(history, message, matcher.results(i), habits.needs_result_names);
    } else if (message.role != Role::kSystem || history.empty() || habits.takes_later_system) {
      history.push_back(message);
      history.back().reasoning.clear();
      history.back().tool_calls.clear();
    } else if (history.back().role == Role::kSystem) {
      append_paragraph(history.back().content, message.content);
    } else {
      // Moving it to the top would void the cached prefix.
      history.push_back({.role = Role::kUser, .content = message.content});
    }
  }
  return history;
}

void fit_history(std::vector<Message>& messages, const TemplateHabits& habits) {
  if (habits.needs_short_ids) shorten_ids(messages);
  if (!habits.takes_calls) write_calls_as_text(messages, habits.own_format);
  if (!habits.takes_results) write_results_as_text(messages);
  if (!habits.takes_system && messages.front().role == Role::kSystem) {
    messages.front().role = Role::kUser;
    if (messages.size() > 1 && messages[1].role == Role::kUser) {
      append_paragraph(messages.front().content, messages[1].content);
      messages.erase(messages.begin() + 1);
    }
  }

  const auto first = messages.begin() + (messages.front().role == Role::kSystem ? 1 : 0);
  const Role opener = first == messages.end() ? Role::kSystem : first->role;
  const bool has_user = std::ranges::find(messages, Role::kUser, &Message::role) != messages.end();
  // Templates open a turn for results only after another turn.
  if ((habits.needs_user && !has_user) || (habits.needs_alternation && opener != Role::kUser) ||
      opener == Role::kTool) {
    messages.insert(first, Message{.role = Role::kUser});
  }
  if (habits.needs_alternation) join_turns_of_one_role(messages);
  if (!habits.takes_parallel_calls) take_calls_one_by_one(messages);
}

std::string arguments_object(std::string_view arguments) {
  const std::string text = valid_utf8(trim(arguments));
  auto json = as_json(text);
  if (!json && text.starts_with('{')) json = completed_json(text);
  const auto value = json ? jinja::read_json(*json) : std::nullopt;
  if (text.empty() || (value && value->is_nothing())) return "{}";
  if (!value) return "{\"arguments\": " + json_quoted(text) + "}";
  if (value->is_string()) return arguments_object(value->string());  // encoded twice
  return value->is(jinja::Value::Kind::kDict) ? *json : "{\"arguments\": " + *json + "}";
}

void append_paragraph(std::string& text, std::string_view paragraph) {
  if (!text.empty() && !paragraph.empty()) text += "\n\n";
  text += paragraph;
}

}  // namespace lockstep
