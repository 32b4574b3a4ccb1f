#include "text/reply/reply_parser.h"

#include <array>
#include <random>

#include "text/jinja/json.h"
#include "text/json_text.h"
#include "text/toy_text.h"

namespace lockstep {
namespace {

ReplyOptions with_tools(bool in_reasoning = false) {
  return {.in_reasoning = in_reasoning, .tools = {{"now", "", ""}, {"f", "", R"({
      "properties": {
        "text": {"type": "string", "maxLength": 300000},
        "depth": {"type": ["integer", "null"]},
        "box": {"$ref": "#/$defs/Box"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "either": {"oneOf": [{"type": "string"}, {"type": "integer"}]},
        "flag": {"allOf": [{"type": "boolean"}]},
        "level": {"enum": ["1", "2"]},
        "loop": {"$ref": "#/$defs/Loop"}},
      "$defs": {"Box": {"type": "object"}, "Loop": {"anyOf": [{"$ref": "#/$defs/Loop"}, {"$ref": "#/$defs/Loop"}]}}})"}}};
}

std::string xml_call(const std::vector<std::pair<std::string, std::string>>& arguments, const std::string& name = "f") {
  std::string text = "<tool_call>\n<function=" + name + ">\n";
  for (const auto& [key, value] : arguments) text += fmt::format("<parameter={}>\n{}\n</parameter>\n", key, value);
  return text + "</function>\n</tool_call>";
}

std::string json_call(const std::string& object) { return "<tool_call>\n" + object + "\n</tool_call>"; }

// reasoning|content|name(arguments)..., where a call that was cut has no closing parenthesis.
std::string summary(const Reply& reply) {
  std::string text = reply.reasoning + "|" + reply.content + "|";
  for (const ToolCall& call : reply.tool_calls) text += call.name + "(" + call.arguments + ")";
  if (reply.call_cut) text.pop_back();
  return text;
}

void join_events(const std::vector<ReplyEvent>& events, Reply& joined) {
  for (const ReplyEvent& event : events) {
    EXPECT_EQ(valid_utf8(event.text), event.text);
    EXPECT_EQ(event.text.empty(), event.kind == ReplyEvent::Kind::kCallEnd);
    if (event.kind == ReplyEvent::Kind::kReasoning) {
      joined.reasoning += event.text;
    } else if (event.kind == ReplyEvent::Kind::kContent) {
      joined.content += event.text;
    } else {
      EXPECT_EQ(joined.call_cut, event.kind != ReplyEvent::Kind::kCallStart);
      if (event.kind == ReplyEvent::Kind::kCallStart) joined.tool_calls.push_back({.name = event.text});
      if (event.kind == ReplyEvent::Kind::kCallArguments) joined.tool_calls.at(event.call).arguments += event.text;
      joined.call_cut = event.kind != ReplyEvent::Kind::kCallEnd;
    }
  }
}

// Takes events after the tokens that `takes` picks, and checks that they join to the reply.
Reply parse_tokens(
    const std::vector<Token>& tokens, const ReplyOptions& options, bool cut,
    const std::function<bool()>& takes = [] { return true; }) {
  ReplyParser parser(toy_tokenizer(), options);
  Reply joined;
  for (const Token token : tokens) {
    if (!parser.push(token)) break;
    if (takes()) join_events(parser.take_events(), joined);
  }
  parser.finish(cut);
  join_events(parser.take_events(), joined);
  EXPECT_EQ(summary(joined), summary(parser.reply()));
  return parser.reply();
}

std::string parsed(const std::string& text, const ReplyOptions& options = with_tools(), bool cut = false) {
  return summary(parse_tokens(toy_tokenizer().encode(text), options, cut));
}

// What has been passed on before the reply ends.
std::string parsed_so_far(const std::string& text, const ReplyOptions& options = with_tools()) {
  ReplyParser parser(toy_tokenizer(), options);
  for (const Token token : toy_tokenizer().encode(text)) parser.push(token);
  return summary(parser.reply());
}

std::vector<Token> byte_tokens(std::string_view text) {
  std::vector<Token> tokens;
  for (const char byte : text) tokens.push_back(*toy_tokenizer().find({&byte, 1}));
  return tokens;
}

TEST(ReplyParser, LeavesARawCompletionAsItIs) {
  const std::string text = "\n<think>a</think>\n\n" + xml_call({}) + " ";
  EXPECT_EQ(parsed(text + "<|im_start|>", {}), "|" + text + "|");
  EXPECT_EQ(parsed("<|im_start|>", {.skip_special_tokens = false}), "|<|im_start|>|");
}

TEST(ReplyParser, SplitsReasoningFromTheAnswer) {
  EXPECT_EQ(parsed("a\n\nb\n</think>\n\n  c</think>\n", {.in_reasoning = true}), "a\n\nb|  c</think>\n|");
  EXPECT_EQ(parsed("a<think>b", {.may_open_reasoning = true}), "|a<think>b|");
  EXPECT_EQ(parsed("a\n", {.in_reasoning = true}, true), "a\n||");
  const Reply reply = parse_tokens(toy_tokenizer().encode("<think>\nq</think>b"), {.may_open_reasoning = true}, false);
  EXPECT_EQ(summary(reply), "q|b|");
  EXPECT_EQ(reply.reasoning_tokens, 4);
  // Spelled out, as when the model copies what a user typed, the tag is text.
  EXPECT_EQ(summary(parse_tokens(byte_tokens("a</think>b"), {.in_reasoning = true}, false)), "a</think>b||");
}

TEST(ReplyParser, GivesValidUtf8) {
  EXPECT_EQ(parse_tokens(byte_tokens("go 猫z🦊\x9C.\xF0\x9F"), {}, true).content, "go 猫z🦊\uFFFD.\uFFFD");
}

TEST(ReplyParser, StopsOnlyInTheAnswer) {
  ReplyOptions options = with_tools(true);
  options.stop = {"Total", "", "aab", "al"};
  EXPECT_EQ(parsed("Total\n</think>\n\nThe Total is", options), "Total|The |");
  EXPECT_EQ(parsed("</think>aaaab", options), "|aa|");
  EXPECT_EQ(parsed("</think>Tot", options), "|Tot|");
  EXPECT_EQ(parsed_so_far("</think>a Tot", options), "|a|");
  EXPECT_EQ(parsed("</think>To" + xml_call({{"text", "Total"}}), options), R"(|To|f({"text": "Total"}))");

  ReplyParser parser(toy_tokenizer(), {.stop = {"bc"}});
  const std::vector<Token> tokens = byte_tokens("abc");
  EXPECT_TRUE(parser.push(tokens[0]) && parser.push(tokens[1]));
  EXPECT_FALSE(parser.push(tokens[2]));
  EXPECT_EQ(parser.reply().stop, "bc");
}

TEST(ReplyParser, TypesValuesFromTheSchema) {
  const std::vector<std::array<std::string, 3>> cases = {
      {"text", "\t\tcount += 2\n", R"("\t\tcount += 2\n")"},
      {"text", "0042", R"("0042")"},
      {"text", "None", R"("None")"},
      {"text", "{\"a\": 1}", R"("{\"a\": 1}")"},
      {"text", "", R"("")"},
      {"text", "a\n</parameter>\nb</tool_call>", R"("a\n</parameter>\nb</tool_call>")"},
      {"depth", "4", "4"},
      {"depth", " 0042 ", "42"},
      {"depth", "None", "null"},
      {"depth", "deep", R"("deep")"},
      {"box", R"({"w":2})", R"({"w":2})"},
      {"box", "{'w': None}", R"({"w": null})"},
      {"note", "null", "null"},
      {"note", "nullable", R"("nullable")"},
      {"note", "7", R"("7")"},
      {"either", "7", "7"},
      {"either", "007", R"("007")"},
      {"either", "7.5", R"("7.5")"},
      {"flag", "True", "true"},
      {"level", "1", R"("1")"},
      {"loop", "[1]", "[1]"},
      {"unknown", "1.50", "1.50"},
      {"unknown", "1 apple", R"("1 apple")"},
  };
  for (const auto& [key, value, json] : cases) {
    EXPECT_EQ(parsed(xml_call({{key, value}})), fmt::format("||f({{\"{}\": {}}})", key, json));
  }
}

TEST(ReplyParser, ReadsTheJsonForm) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {R"({"name":"f","arguments":{"depth":"4","text":42,"box":{"a":"}"}}})",
       R"({"depth": 4, "text": "42", "box": {"a":"}"}})"},
      {R"({"arguments": {"either": "7", "flag": true}, "name": "f"})", R"({"either": "7", "flag": true})"},
      {R"({"name": "f", "parameters": "{\"depth\": 1}"}})", R"({"depth": 1})"},
      {R"({"name": "f"})", "{}"},
      {R"({"name": "f", "arguments": {"depth": 1})", R"({"depth": 1})"},
      {"{\"name\": \"f\", \"arguments\": {\"text\": \"\\ud83e\\udd8a\\ud83e \\d\\\"\n\\u12x</tool_call>\"}}",
       "{\"text\": \"🦊\uFFFD \\\\d\\\"\\n\\\\u12x</tool_call>\"}"},
  };
  for (const auto& [object, arguments] : cases) EXPECT_EQ(parsed(json_call(object)), "||f(" + arguments + ")");
}

TEST(ReplyParser, ReadsParallelCallsAmongText) {
  const std::string text = "Well.\n\n" + xml_call({}, "now") + "\n" + xml_call({{"depth", "1"}}) + "\nDone.";
  EXPECT_EQ(parsed(text), R"(|Well.

Done.|now({})f({"depth": 1}))");
  ReplyOptions options = with_tools();
  options.single_call = true;
  EXPECT_EQ(parsed(text, options), "|Well.|now({})");
}

TEST(ReplyParser, ForgivesMissingTags) {
  const std::string start = "<tool_call><function=f><parameter=text>a";
  for (const char* end :
       {"\n</function>\n</tool_call>", "</parameter></tool_call>", "</parameter>", "</parameter></function>"}) {
    EXPECT_EQ(parsed(start + end), R"(||f({"text": "a"}))");
  }
  EXPECT_EQ(parsed("<tool_call><function=f></function>\n<function=now></function></tool_call>"), "||f({})now({})");
  EXPECT_EQ(parsed(start), R"(||f({"text": "a)");
}

std::string function_body(const std::string& name = "f") {
  return "<function=" + name + ">\n<parameter=depth>\n1\n</parameter>\n</function>";
}

TEST(ReplyParser, ReadsACallThatLacksItsOpeningTag) {
  const std::string object = R"({"name": "f", "arguments": {"depth": 1}})";
  for (const std::string& call :
       {function_body(), function_body() + "\n</tool_call>", " " + function_body(), object + "\n</tool_call>",
        std::string("<function=f>{\"depth\": 1}</function>"), object.substr(0, object.size() - 1) + "</tool_call>"}) {
    EXPECT_EQ(parsed("Ok.\n" + call), R"(|Ok.|f({"depth": 1}))") << call;
  }
  EXPECT_EQ(parsed(function_body() + "\n" + function_body() + "\nDone."), "|Done.|f({\"depth\": 1})f({\"depth\": 1})");
  EXPECT_EQ(parsed(json_call(object + "\n" + object)), R"(||f({"depth": 1})f({"depth": 1}))");
  for (const std::string& text :
       {"Ok. " + function_body(), function_body("g"), "```\n" + function_body(), "So:\n\n    " + function_body(),
        std::string("<function=f> opens a call."), std::string("<function=f>\n"), object, object + " is one."}) {
    EXPECT_EQ(parsed(text), "|" + text + "|");
  }
  EXPECT_EQ(parsed("`\n" + function_body() + "\n`"), "|`\n" + function_body() + "\n`|");
  EXPECT_EQ(parsed("A ` and\n\n" + function_body()), R"(|A ` and|f({"depth": 1}))");
  EXPECT_EQ(parsed_so_far("{\"a\": 1"), "|{\"a\": 1|");
}

TEST(ReplyParser, EndsAnIndentedFenceAtALineIndentedLess) {
  const std::string call = json_call(R"({"name": "now"})");
  const std::string line = R"(<tool_call>{"name": "now"}</tool_call>)";
  for (const std::string text : {"So:\n\n    ~~~", "So:\n\n\t```", "1. So:\n\n    ```\n    a", "- ```\n  a\n  ```",
                                 "> ```\n> a", "```\n> ```\n```"}) {
    EXPECT_EQ(parsed(fmt::format("{}\n\n{}", text, call)), "|" + text + "|now({})");
  }
  for (const std::string text : {"1. So:\n\n    ~~~\n\n    ", "1. So:\n    ```\n   ", "- ```\n  ", "  ```\n",
                                 "- a\n  - b\n    ```\n    ", "```\n    ```\n", "> ```\n> "}) {
    EXPECT_EQ(parsed(text + line), fmt::format("|{}{}|", text, line));
  }
}

TEST(ReplyParser, KeepsMarkupOutOfKeysAndValues) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"<parameter=text\nOslo\n</parameter>\n", R"("text": "Oslo", )"},
      {"<parameter=text\n>\nOslo\n</parameter>\n", R"("text": "Oslo", )"},
      {"<parameter=text Oslo</parameter>\n", ""},
      {"<parameter=text Oslo\n</parameter>\n", ""},
      {"<parameter=text>\nOslo\n", R"("text": "Oslo", )"},
      {"<parameter=text>\n", R"("text": "", )"},
      {"<parameter=text>\nOslo\n</parameter\n", R"("text": "Oslo", )"},
      {"<parameter=text>\na\n<parameter=other>\n</parameter>\n", R"("text": "a\n<parameter=other>", )"},
  };
  for (const auto& [first, member] : cases) {
    EXPECT_EQ(parsed("<tool_call>\n<function=f>\n" + first + "<parameter=depth>\n3\n</parameter>\n</function>"),
              "||f({" + member + "\"depth\": 3})");
  }
  EXPECT_EQ(parsed("<tool_call>\n<function=now\n</function>"), "||now({})");
  EXPECT_EQ(parsed("<tool_call><function=f<parameter=depth>3</parameter></function>"), R"(||f({"depth": 3}))");
}

TEST(ReplyParser, ReadsNamesThatAreWrittenAsAttributes) {
  const std::string tags = "<parameter name=\"text\">a</parameter>\n<parameter name=\"depth\">3</parameter>";
  EXPECT_EQ(parsed("<tool_call>\n<function name=\"f\">\n" + tags + "\n</function>\n</tool_call>"),
            R"(||f({"text": "a", "depth": 3}))");
  EXPECT_EQ(parsed(xml_call({{"text", tags}})), "||f({\"text\": " + json_quoted(tags) + "})");
}

TEST(ReplyParser, ReadsCallsInAFenceOrAListBetweenTheTags) {
  const std::string object = R"({"name": "f", "arguments": {"depth": 1}})";
  const std::string call = R"(f({"depth": 1}))";
  const std::string list = "[" + object + ", " + object + "]";
  EXPECT_EQ(parsed(json_call("```json\n" + object + "\n```") + "\nDone."), "|Done.|" + call);
  EXPECT_EQ(parsed(json_call("```xml\n" + function_body() + "\n```")), "||" + call);
  EXPECT_EQ(parsed(json_call(list) + json_call("```\n" + list + "\n```")), "||" + call + call + call + call);
  EXPECT_EQ(parsed(json_call("[1, 2]")), "|" + json_call("[1, 2]") + "|");
}

TEST(ReplyParser, LetsNoBrokenCallTakeTheNext) {
  const std::string json = "<tool_call>\n{\"name\": \"f\", \"arguments\": {";
  const std::string xml = "<tool_call>\n<function=f>\n<parameter=text>\na";
  const std::vector<std::pair<std::string, std::string>> cases = {
      {json + "\"loop\": [1, 2]\n</tool_call>", R"("loop": [1, 2])"},
      {json + "\"loop\": [1, 2]</tool_call>", R"("loop": [1, 2])"},
      {json + "\"loop\": [1, 2]", R"("loop": [1, 2])"},
      {json + "\"loop\": [1, 2\n</tool_call>", R"("loop": "[1, 2")"},
      {json + "\"text\": \"a\n</tool_call>", R"("text": "a")"},
      {json + "\"depth\": 1, \"text\":\n</tool_call>", R"("depth": 1)"},
      {xml + "\n</tool_call>", R"("text": "a")"},
      {xml + "\n</parameter>", R"("text": "a")"},
      {xml + "\n</parameter>\n</function>", R"("text": "a")"},
      {xml + "\n</function>", R"("text": "a")"},
      {xml, R"("text": "a")"},
  };
  for (const auto& [broken, members] : cases) {
    for (const std::string& next : {xml_call({{"depth", "2"}}), json_call(R"({"name":"f","arguments":{"depth":2}})")}) {
      EXPECT_EQ(parsed(fmt::format("{0}\n{1}\n{1}", broken, next)),
                "||f({" + members + R"(})f({"depth": 2})f({"depth": 2}))")
          << broken;
    }
  }
  EXPECT_EQ(parsed(json + "\"loop\": [1, 2]"), R"(||f({"loop": [1, 2]}))");
  EXPECT_EQ(parsed("<tool_call><function=f><parameter=depth>\n3\n"), R"(||f({"depth": 3}))");
  EXPECT_EQ(parsed(xml + "\n</tool_call>\nDone."), "|Done.|f({\"text\": \"a\"})");
  EXPECT_EQ(parsed(xml + " <tool_call> b"), R"(||f({"text": "a <tool_call> b)");
}

TEST(ReplyParser, KeepsTextAboutCallsInAValue) {
  for (const std::string& text :
       {"So:\n" + xml_call({{"depth", "1"}}) + "\nand so on.", json_call("{}") + "\n" + json_call("{}"),
        std::string("<tool_call>\n<function=f>\n"), std::string("Use <tool_call> with <parameter=x> tags")}) {
    EXPECT_EQ(parsed(xml_call({{"text", text}, {"depth", "2"}})),
              "||f({\"text\": " + json_quoted(text) + ", \"depth\": 2})");
  }
}

TEST(ReplyParser, ReadsATemplatesOwnFormat) {
  ReplyOptions options = with_tools();
  options.own_calls.emplace();
  const std::string object = R"({"name": "f", "parameters": {"depth": 1}})";
  const std::string call = R"(f({"depth": 1}))";
  for (const std::string& text :
       {object, "\n" + object + "\n", "<|python_tag|>" + object, "[" + object + "]",
        object.substr(0, object.size() - 1),
        std::string(R"({"type": "function", "arguments": {"depth": "1"}, "name": "f"})"), json_call(object)}) {
    EXPECT_EQ(parsed(text, options), "||" + call) << text;
  }
  EXPECT_EQ(parsed(object + "; " + object, options), "||" + call + call);
  EXPECT_EQ(parsed(R"({"name": "f", "parameters": {"text": "a)", options, true), R"(||f({"text": "a)");
  for (const std::string& text :
       {object + " is a call.", "Like:\n" + object, "```\n" + object, std::string(R"({"name": "g", "parameters": {}})"),
        std::string(R"({"name": "f", "age": 3})"), std::string("[1, 2]"), std::string("{"), std::string("猫")}) {
    EXPECT_EQ(parsed(text, options), "|" + text + "|");
  }
  options.own_calls = {.open = "<use>[", .close = "]</use>"};
  EXPECT_EQ(parsed("So.\n<use>[" + object + ", " + object + "]</use>\nDone.", options), "|So.\nDone.|" + call + call);
}

TEST(ReplyParser, StreamsLongStringsAsTheyAreWritten) {
  EXPECT_EQ(parsed_so_far("<tool_call>\n<function=f>\n<parameter=note>\nOnce\nupon"), R"(||f({"note": "Once\nupon)");
  EXPECT_EQ(parsed_so_far(R"(<tool_call>{"name": "f", "arguments": {"text": "Once)"), R"(||f({"text": "Once)");
}

TEST(ReplyParser, TakesQuotedCallsAsText) {
  const std::string call = xml_call({{"depth", "1"}});
  for (const std::string& text : {"```xml\n" + call + "\n```", "````\n```\n" + call, "~~~\n" + call, "Write `" + call,
                                  std::string("The <tool_call> tag <tool_"), json_call(R"({"a": 1})")}) {
    EXPECT_EQ(parsed(text), "|" + text + "|");
  }
  EXPECT_EQ(parsed("```\na\n```\n`b` " + call), "|```\na\n```\n`b`|f({\"depth\": 1})");
}

TEST(ReplyParser, TakesACallInTheReasoningOnlyIfNoAnswerFollows) {
  const std::string call = xml_call({}, "now");
  const ReplyOptions options = with_tools(true);
  EXPECT_EQ(parsed("So.\n" + call + "\n</think>\n\n", options), "So.||now({})");
  EXPECT_EQ(parsed("So.\n" + call + "\n" + call, options), "So.||now({})now({})");
  EXPECT_EQ(parsed(call + " Yes.</think>", options), call + " Yes.||now({})");
  EXPECT_EQ(parsed("So.\n" + call + "\n</think>\n\nNoon.", options), "So.\n" + call + "|Noon.|");
  EXPECT_EQ(parsed(call + "</think>" + xml_call({}), options), call + "||f({})");
  EXPECT_EQ(parsed(call, options, true), call + "||");
  EXPECT_EQ(parsed_so_far(call + " No", options), call + " No||");
}

TEST(ReplyParser, KnowsWhetherTheReasoningEndsWithCalls) {
  const auto ends_with_calls = [](const std::string& text) {
    ReplyParser parser(toy_tokenizer(), with_tools(true));
    for (const Token token : toy_tokenizer().encode(text)) parser.push(token);
    return parser.reasoning_ends_with_calls();
  };
  const std::string call = xml_call({{"text", "a b"}});
  EXPECT_TRUE(ends_with_calls("So.\n" + call + "\n"));
  EXPECT_TRUE(ends_with_calls(call + "\n</think>\n\n"));
  EXPECT_TRUE(ends_with_calls(call.substr(0, call.find("</tool_call>"))));
  EXPECT_FALSE(ends_with_calls(call.substr(0, call.find(" b"))));
  EXPECT_FALSE(ends_with_calls(call + " No, wait"));
  EXPECT_FALSE(ends_with_calls("So."));
}

TEST(ReplyParser, KeepsTheWordsOfAnUnendedValueThatStartsAsJson) {
  EXPECT_EQ(parsed("<tool_call>\n<function=f>\n<parameter=box>\n{'a': T <tool_call> and more"),
            R"(||f({"box": "{'a': T <tool_call> and more)");
}

TEST(ReplyParser, NeverClosesACallThatWasCut) {
  const std::string whole = R"({"text": "a b", "depth": 12})";
  for (const std::string& call :
       {xml_call({{"text", "a b"}, {"depth", "12"}}), json_call(R"({"name": "f", "arguments": )" + whole + "}")}) {
    std::vector<Token> tokens = toy_tokenizer().encode(call);
    EXPECT_EQ(summary(parse_tokens(tokens, with_tools(), true)), "||f(" + whole + ")");
    for (tokens.pop_back(); !tokens.empty(); tokens.pop_back()) {
      const Reply reply = parse_tokens(tokens, with_tools(), true);
      EXPECT_EQ(reply.content, "");
      if (reply.tool_calls.empty()) continue;
      EXPECT_TRUE(reply.call_cut);
      EXPECT_TRUE(whole.substr(0, whole.size() - 1).starts_with(reply.tool_calls[0].arguments));
    }
  }
}

// Replies are made of good calls and of their wreckage. Each is read with its usual tokens, and again cut into other
// tokens, whose events are taken in random groups.
TEST(ReplyParser, GivesOneResultForEveryGrouping) {
  const std::vector<std::string> pieces = {xml_call({{"text", "a\n🦊"}, {"depth", "4"}}),
                                           json_call(R"({"name": "f", "arguments": {"note": "\u732b"}})"),
                                           "<tool_call>\n<function=f>\n",
                                           "<tool_call>{\"name\": \"f\", \"arguments\": {",
                                           "<tool_call>",
                                           "</tool_call>",
                                           "<parameter=text>\n",
                                           "<parameter=box>",
                                           "\n</parameter>\n",
                                           "</function>",
                                           "<function=now>",
                                           "\n<function=f>\n",
                                           R"({"name": "f", "parameters": {}})",
                                           "</think>",
                                           "\"text\": \"",
                                           "\"box\": ",
                                           "\"",
                                           "'",
                                           "{",
                                           "}",
                                           "[",
                                           ",",
                                           "\\",
                                           "\\u",
                                           "<",
                                           ">",
                                           "\n",
                                           " ",
                                           "```",
                                           "`",
                                           "To",
                                           "tal",
                                           "None",
                                           "12",
                                           "猫"};
  std::mt19937 random(4);
  int whole_calls = 0;
  for (int trial = 0; trial < 4000; ++trial) {
    std::string text;
    std::vector<Token> other_tokens;
    for (size_t count = random() % 14; count > 0; --count) {
      const std::string& piece = pieces[random() % pieces.size()];
      text += piece;
      const auto tokens = piece == "</think>" || random() % 2 == 0 ? toy_tokenizer().encode(piece) : byte_tokens(piece);
      other_tokens.insert(other_tokens.end(), tokens.begin(), tokens.end());
    }
    SCOPED_TRACE(text);
    ReplyOptions options = with_tools(random() % 3 == 0);
    options.tools[1].parameters = R"({"properties": {"text": {"type": "string"}, "box": {"type": "object"}}})";
    options.single_call = random() % 4 == 0;
    if (random() % 4 == 0) options.own_calls.emplace();
    options.stop = {"Total"};
    const bool cut = random() % 2 == 0;
    const Reply whole = parse_tokens(toy_tokenizer().encode(text), options, cut, [] { return false; });
    ASSERT_EQ(summary(parse_tokens(other_tokens, options, cut, [&] { return random() % 3 == 0; })), summary(whole));
    for (const ToolCall& call : whole.tool_calls) {
      const bool is_whole = !whole.call_cut || &call != &whole.tool_calls.back();
      ASSERT_EQ(jinja::read_json(call.arguments).has_value(), is_whole) << call.arguments;
      whole_calls += is_whole ? 1 : 0;
    }
  }
  EXPECT_GT(whole_calls, 1000);
}

}  // namespace
}  // namespace lockstep
