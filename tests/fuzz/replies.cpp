// Sections: what the model wrote; the letters of options (see options_of); the schema of a tool `f`, if there are
// tools; and stop strings between bars.
#include <nlohmann/json.hpp>
#include <sstream>

#include "fuzz/fuzz.h"
#include "text/reply/reply_parser.h"
#include "text/tags.h"
#include "text/toy_text.h"

namespace lockstep {
namespace {

bool has_letter(std::string_view letters, char letter) { return letters.find(letter) != std::string_view::npos; }

ReplyOptions options_of(std::string_view letters, std::string_view schema, std::string_view stops) {
  ReplyOptions options{.in_reasoning = has_letter(letters, 'r'),
                       .may_open_reasoning = has_letter(letters, 'o'),
                       .single_call = has_letter(letters, '1'),
                       .skip_special_tokens = !has_letter(letters, 's')};
  if (!schema.empty()) options.tools.push_back({.name = "f", .parameters = std::string(schema)});
  if (has_letter(letters, 'b')) options.own_calls.emplace();
  if (has_letter(letters, 'u')) options.own_calls = {.open = "<use>[", .close = "]</use>"};
  std::vector<std::string> strings;
  std::istringstream list{std::string(stops)};
  for (std::string stop; std::getline(list, stop, '|');) strings.push_back(stop);
  options.stop = strings;
  return options;
}

// The longest token that fits, up to `most_bytes`. Special tokens and the tags of the reasoning count only as tokens,
// so they are always whole.
std::vector<Token> tokens_of(std::string_view text, size_t most_bytes) {
  const Tokenizer& toy = toy_tokenizer();
  std::vector<Token> tokens;
  while (!text.empty()) {
    std::optional<Token> next;
    for (const Token added : text[0] == '<' ? std::span(toy.added_tokens()) : std::span<const Token>()) {
      const std::string_view tag = toy.bytes(added);
      const bool stays_whole = most_bytes > 1 || toy.is_special(added) || tag == kThinkOpen || tag == kThinkClose;
      if (stays_whole && text.starts_with(tag)) next = added;
    }
    for (size_t size = most_bytes; !next; --size) next = toy.find(text.substr(0, size));
    tokens.push_back(*next);
    text.remove_prefix(toy.bytes(*next).size());
  }
  return tokens;
}

// Two replies that give the same are the same to a client.
std::string spelled_out(const Reply& reply) {
  std::string text = fmt::format("reasoning <{}>\ncontent <{}>\n", reply.reasoning, reply.content);
  for (const ToolCall& call : reply.tool_calls) text += fmt::format("call <{}> <{}>\n", call.name, call.arguments);
  return text + (reply.call_cut ? "cut\n" : "");
}

void add_events(Reply& told, const std::vector<ReplyEvent>& events) {
  using Kind = ReplyEvent::Kind;
  for (const ReplyEvent& event : events) {
    require(valid_utf8(event.text) == event.text, "each event is UTF-8", event.text);
    require(event.text.empty() == (event.kind == Kind::kCallEnd), "only a call's end has no text");
    const bool inside_call = event.kind == Kind::kCallArguments || event.kind == Kind::kCallEnd;
    require(inside_call == told.call_cut, "arguments come inside a call, and all else outside", event.text);
    if (event.kind == Kind::kReasoning) told.reasoning += event.text;
    if (event.kind == Kind::kContent) told.content += event.text;
    if (event.kind == Kind::kCallStart) told.tool_calls.push_back({.name = event.text});
    if (event.kind == Kind::kCallArguments) told.tool_calls.back().arguments += event.text;
    told.call_cut = event.kind == Kind::kCallStart || event.kind == Kind::kCallArguments;
  }
}

Reply parsed(const std::vector<Token>& tokens, const ReplyOptions& options, bool cut, bool streamed) {
  ReplyParser parser(toy_tokenizer(), options);
  Reply told;
  for (const Token token : tokens) {
    const bool goes_on = parser.push(token);
    if (streamed) add_events(told, parser.take_events());
    if (!goes_on) break;
  }
  parser.finish(cut);
  add_events(told, parser.take_events());
  require(spelled_out(told) == spelled_out(parser.reply()), "the events add up to the reply", spelled_out(told));
  return parser.reply();
}

// With no tools and no reasoning, the answer is the text before the stop string that ends first.
void check_plain_text(const Reply& reply, std::string_view text, const std::vector<std::string>& stops) {
  const std::string upto = reply.content + reply.stop.value_or("");
  require(reply.stop ? text.starts_with(upto) : text == upto, "plain text comes through unchanged", upto);
  const std::string_view before = std::string_view(upto).substr(0, upto.size() - (reply.stop ? 1 : 0));
  for (const std::string& stop : stops) {
    require(before.find(stop) == std::string_view::npos, "no stop string is passed over", stop);
  }
}

// However the text ends, a call at the margin after it is read: as a call, or at the least with its words kept.
void check_next_call(std::string_view text, const ReplyOptions& options) {
  constexpr std::string_view kCall = "\n<tool_call>\n<function=f>\n<parameter=k>\nlast word\n</parameter>\n</function>";
  const Reply reply = parsed(tokens_of(std::string(text).append(kCall), 4),
                             {.tools = options.tools, .own_calls = options.own_calls}, false, false);
  const bool is_called = !reply.tool_calls.empty() && reply.tool_calls.back().arguments == R"({"k": "last word"})";
  const bool may_be_code = text.find("```") != std::string_view::npos || text.find("~~~") != std::string_view::npos;
  const bool mentions_tags = text.find("<parameter=") != std::string_view::npos;
  require(is_called || may_be_code || (mentions_tags && spelled_out(reply).find("last word") != std::string::npos),
          "a broken call does not take the next with it", spelled_out(reply));
}

}  // namespace

void fuzz_replies(std::string_view input) {
  const auto [text, letters, schema, stops] = sections_of<4>(input);
  const ReplyOptions options = options_of(letters, schema, stops);
  const bool cut = has_letter(letters, 'c');
  const std::vector<Token> tokens = tokens_of(text, 4);

  const Reply whole = parsed(tokens, options, cut, false);
  const Reply bytewise = parsed(tokens_of(text, 1), options, cut, true);
  require(spelled_out(bytewise) == spelled_out(whole) && bytewise.stop == whole.stop,
          "a reply streamed a byte at a time equals the whole", spelled_out(bytewise) + spelled_out(whole));

  require(!options.single_call || whole.tool_calls.size() <= 1, "a single call is single");
  for (const ToolCall& call : std::span(whole.tool_calls).first(whole.tool_calls.size() - (whole.call_cut ? 1 : 0))) {
    require(nlohmann::json::parse(call.arguments, nullptr, false).is_object(), "a call that ends has a JSON object",
            call.arguments);
  }
  if (!options.tools.empty()) check_next_call(text, options);
  if (options.tools.empty() && !options.in_reasoning && !options.may_open_reasoning) {
    check_plain_text(whole, toy_tokenizer().decode(tokens, options.skip_special_tokens), options.stop.strings());
  }
}

}  // namespace lockstep
