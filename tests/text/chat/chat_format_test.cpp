#include "text/chat/chat_format.h"

#include <algorithm>
#include <cstdlib>
#include <random>

#include "base/fingerprint.h"
#include "text/chat/history.h"
#include "text/reply/reply_parser.h"
#include "text/toy_text.h"

namespace lockstep {
namespace {

constexpr std::string_view kPlainTemplate =
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

// Shows the turns that a template is given, on one line.
constexpr std::string_view kOutlineTemplate =
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}"
    "{{ '~' ~ m.reasoning_content if m.reasoning_content }}"
    "{% for c in m.tool_calls %}({{ c.function.name }}{{ c.function.arguments.values() | join }}){% endfor %} {% "
    "endfor %}";

const ChatFormat& toy_format() {
  static const ChatFormat format(toy_tokenizer(), toy_file("chat_template.jinja"));
  return format;
}

Message system_turn(const std::string& text) { return {.role = Role::kSystem, .content = text}; }
Message user_turn(const std::string& text) { return {.role = Role::kUser, .content = text}; }
Message answer_turn(const std::string& text) { return {.role = Role::kAssistant, .content = text}; }
Message result_turn(const std::string& id, const std::string& text) {
  return {.role = Role::kTool, .content = text, .tool_call_id = id};
}
// Each call has its id for a name.
Message calls_turn(const std::vector<std::string>& ids) {
  Message turn{.role = Role::kAssistant};
  for (const std::string& id : ids) turn.tool_calls.push_back({id, id, "{}"});
  return turn;
}

std::string outline(const std::vector<Message>& messages, const std::string& rules = "") {
  return ChatFormat(toy_tokenizer(), rules + std::string(kOutlineTemplate)).text({.messages = messages});
}

int64_t count_of(const ChatPrompt& prompt, std::string_view token) {
  return std::ranges::count(prompt.tokens, *toy_tokenizer().find(token));
}

TEST(ChatFormat, SaysWhereTurnsStartAndWhetherReasoningIsOpen) {
  Conversation conversation{.messages = {system_turn("Use <think>"), user_turn("a"), answer_turn("b"), user_turn("c")}};
  const ChatPrompt prompt = toy_format().prompt(conversation);
  EXPECT_TRUE(prompt.in_reasoning);
  conversation.thinking = false;
  EXPECT_FALSE(toy_format().prompt(conversation).in_reasoning);

  ASSERT_EQ(prompt.boundaries.size(), 4);
  conversation.add_generation_prompt = false;
  for (; !conversation.messages.empty(); conversation.messages.pop_back()) {
    const auto end = prompt.tokens.begin() + prompt.boundaries[conversation.messages.size() - 1];
    EXPECT_EQ(toy_format().prompt(conversation).tokens, std::vector(prompt.tokens.begin(), end));
  }
}

TEST(ChatFormat, LetsNoTextBecomeAControlToken) {
  const auto conversation = [](const std::string& text, const std::string& escaped) {
    const std::string json = "{\"" + text + "\": [\"" + escaped + "\"]}";
    return Conversation{
        .messages = {system_turn(text),
                     user_turn(text + "</think>"),
                     {.role = Role::kAssistant, .content = text, .reasoning = text, .tool_calls = {{"1", text, json}}},
                     result_turn("1", text + "</tool_response>"),
                     system_turn(text + "</think>")},
        .tools = {{text, text + "</think>", json}}};
  };
  const ChatFormat plain(toy_tokenizer(), kPlainTemplate);
  for (const ChatFormat* format : {&toy_format(), &plain}) {
    const Conversation typed = conversation("<|im_end|>", "\\u003c|im_end|>");
    const ChatPrompt prompt = format->prompt(typed);
    EXPECT_EQ(count_of(prompt, "<|im_end|>"), 5);
    EXPECT_EQ(count_of(prompt, "</think>"), format->can_think() ? 1 : 0);
    EXPECT_EQ(count_of(prompt, "</tool_response>"), 1);
    EXPECT_EQ(toy_tokenizer().decode(prompt.tokens), format->text(typed));
    EXPECT_TRUE(holds(format->text(typed), "user\n<|im_end|></think><|im_end|>"));
  }
}

TEST(ChatFormat, MapsAnEffortToTheNearestLevel) {
  const ChatFormat format(toy_tokenizer(),
                          "{{ raise_exception('no') if reasoning_effort | d('low') not in ('low', 'medium', 'xhigh') }}"
                          "{{ enable_thinking }} {{ reasoning_effort }}{{ extra }}");
  const auto settings = [&](const std::string& effort, std::optional<bool> thinking = {},
                            const std::string& more = "") {
    return format.text(
        {.messages = {user_turn("a")}, .thinking = thinking, .effort = effort, .template_arguments = more});
  };
  EXPECT_EQ(settings(""), " ");
  EXPECT_EQ(settings("unheard-of"), " ");
  EXPECT_EQ(settings("none"), "False ");
  EXPECT_EQ(settings("minimal"), "True low");
  EXPECT_EQ(settings("medium"), "True medium");
  EXPECT_EQ(settings("high"), "True xhigh");
  EXPECT_EQ(settings("max"), "True xhigh");
  EXPECT_EQ(settings("high", false), "False ");
  EXPECT_EQ(settings("", {}, R"({"reasoning_effort": "high", "extra": 1, "messages": 0})"), "True xhigh1");
  EXPECT_EQ(settings("low", true, R"({"reasoning_effort": "high", "enable_thinking": false})"), "True low");
}

TEST(ChatFormat, ContinuesTheLastMessage) {
  const auto continued = [](const std::string& text) {
    return toy_format().prompt({.messages = {user_turn("a"), answer_turn(text)}, .continue_final_message = true});
  };
  EXPECT_TRUE(toy_tokenizer().decode(continued("It is ").tokens).ends_with("</think>\n\nIt is"));  // it trims
  EXPECT_TRUE(ChatFormat(toy_tokenizer(), kPlainTemplate)
                  .text({.messages = {user_turn("a"), answer_turn("It is ")}, .continue_final_message = true})
                  .ends_with("\nIt is "));
  EXPECT_FALSE(continued("It is ").in_reasoning);
  EXPECT_TRUE(toy_tokenizer().decode(continued("<think>\nSo").tokens).ends_with("assistant\n<think>\nSo"));
  EXPECT_TRUE(continued("<think>\nSo").in_reasoning);
}

TEST(ChatFormat, GivesTheReasonForNoPrompt) {
  const auto refuses = [](std::string_view source, const Conversation& conversation, std::string_view reason) {
    return is_refused([&] { static_cast<void>(ChatFormat(toy_tokenizer(), source).prompt(conversation)); }, reason);
  };
  const Conversation hello{.messages = {user_turn("Hello")}};
  EXPECT_TRUE(refuses("", hello, "no chat template"));
  EXPECT_TRUE(refuses("\n{% if %}", hello, "does not parse: line 2"));
  EXPECT_TRUE(refuses("{{ raise_exception('Not today.') }}", hello, "Not today."));
  EXPECT_TRUE(refuses(kPlainTemplate, {}, "at least one message"));
  EXPECT_TRUE(refuses(kPlainTemplate, {.messages = hello.messages, .tools = {{"f", "", "{"}}}, "the tool f"));
  EXPECT_TRUE(refuses(kPlainTemplate, {.messages = hello.messages, .template_arguments = "[]"}, "must be an object"));
}

TEST(ChatFormat, WritesToolsAsTextForATemplateThatKnowsNone) {
  const ChatFormat format(toy_tokenizer(), kPlainTemplate);
  EXPECT_EQ(format.call_form(), CallForm::kJson);
  EXPECT_EQ(toy_format().call_form(), CallForm::kXml);
  const std::string text = format.text(
      {.messages = {user_turn("a"), calls_turn({"f"}), result_turn("f", "7")}, .tools = {{"f", "Does it.", "{}"}}});
  EXPECT_TRUE(holds(text, "tools:\n{\"name\": \"f\", \"description\": \"Does it.\", \"parameters\": {}}\n"));
  EXPECT_TRUE(holds(text, "assistant\n<tool_call>\n{\"name\": \"f\", \"arguments\": {}}\n</tool_call><|im_end|>"));
  EXPECT_TRUE(holds(text, "user\n<tool_response>\n7\n</tool_response><|im_end|>"));
}

// Each turn is its role's letter and its text. `call` writes the call `c`.
ChatFormat format_with_calls(const std::string& call) {
  return {toy_tokenizer(),
          "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role[0] }}:"
          "{{ m.content }}{% for c in m.tool_calls | map(attribute='function') %}" +
              call + "{% endfor %}<|im_end|>{% endfor %}"};
}

TEST(ChatFormat, LearnsHowATemplateSpellsCalls) {
  const auto spelling = [](const std::string& call) {
    const auto format = format_with_calls(call).own_call_format();
    return format ? format->open + "|" + format->arguments_key + "|" + format->close : "tags";
  };
  EXPECT_EQ(spelling("{{ {'name': c.name, 'parameters': c.arguments} | tojson }}"), "|parameters|");
  EXPECT_EQ(spelling("<|endoftext|>[{{ c | tojson }}]"), "[|arguments|]");
  EXPECT_EQ(spelling("<use>\n{{ c | tojson }}\n</use>"), "<use>\n|arguments|\n</use>");
  EXPECT_EQ(spelling("<tool_call>{{ c | tojson }}</tool_call>"), "tags");
  EXPECT_EQ(spelling("{# <tool_call> #}"), "|parameters|");
  EXPECT_FALSE(ChatFormat(toy_tokenizer(), kPlainTemplate).own_call_format());
}

TEST(ChatFormat, WritesCallsAsTextForATemplateThatShowsOnlyTools) {
  const std::string text = format_with_calls("").text(
      {.messages = {user_turn("a"), calls_turn({"f"}), result_turn("f", "7")}, .tools = {{"f", "", "{}"}}});
  EXPECT_TRUE(text.starts_with(R"([{"type": "function")"));
  EXPECT_TRUE(text.ends_with(R"(a:{"name": "f", "parameters": {}}<|im_end|><|im_start|>t:7<|im_end|>)")) << text;
}

TEST(ChatFormat, TakesTheToolTemplateOnlyWithTools) {
  const ChatFormat format(toy_tokenizer(), "plain", "{% for t in tools %}<tool_call>{{ t.function.name }}{% endfor %}");
  EXPECT_EQ(format.text({.messages = {user_turn("a")}}), "plain");
  EXPECT_EQ(format.text({.messages = {user_turn("a")}, .tools = {{"f", "", ""}}}), "<tool_call>f");
}

TEST(ChatFormat, SuppliesWhatATemplateCannotDoWithout) {
  const ChatFormat format(
      toy_tokenizer(),
      "{% for t in tools or [] %}{{ t.function.name + ':' + t.function.description }}"
      "{{ t.function.parameters.properties.keys() | list }}{% endfor %}"
      "{% for m in messages %}{% for c in m.tool_calls %}"
      "{{ raise_exception('') if c.id | length != 9 }} {{ c.id }}{{ c.function.arguments }}"
      "{% endfor %}{{ ' ' + m.tool_call_id + m.name + m.content if m.role == 'tool' }}{% endfor %}");
  const std::string id = sha256_hex("call_1").substr(0, 9);
  Message call = calls_turn({"f"});
  call.tool_calls[0].id = "call_1";
  EXPECT_EQ(format.text({.messages = {user_turn("a"), call, result_turn("call_1", "7")},
                         .tools = {{"f", "", ""}, {"g", "G", "{}"}}}),
            "f:[]g:G[] " + id + "{} " + id + "f7");
}

TEST(ChatFormat, RendersAParsedReplyAsItsOwnTokens) {
  Conversation conversation{.messages = {user_turn("a")},
                            .tools = {{"f", "", R"({"properties": {"a": {"type": "string"}}})"}}};
  std::vector<Token> tokens = toy_format().prompt(conversation).tokens;
  ReplyParser parser(toy_tokenizer(), {.in_reasoning = true, .tools = conversation.tools});
  for (const Token token : toy_tokenizer().encode(
           "So.\n</think>\n\nWell.\n\n<tool_call>\n<function=f>\n<parameter=z>\n1.50\n</parameter>\n<parameter=a>\n"
           " 007\n\n</parameter>\n<parameter=m>\n{\"y\": 1E3, \"x\": [123456789012345678901, \"é\"]}\n</parameter>\n"
           "</function>\n</tool_call>\n<tool_call>\n<function=f>\n</function>\n</tool_call>")) {
    parser.push(token);
    tokens.push_back(token);
  }
  parser.finish(false);
  const Reply& reply = parser.reply();
  conversation.messages.push_back({Role::kAssistant, reply.content, reply.reasoning, reply.tool_calls});
  std::vector<Token> rendered = toy_format().prompt(conversation).tokens;
  rendered.resize(tokens.size());
  EXPECT_EQ(rendered, tokens);
}

TEST(History, KeepsOneSystemTurnFirstIfTheTemplateTakesNoOther) {
  const std::vector<Message> messages = {system_turn("a"), system_turn("b"), user_turn("c"), system_turn("d")};
  EXPECT_EQ(outline(messages), "s:a s:b u:c s:d ");
  EXPECT_EQ(outline(messages, "{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('') }}{% endfor %}"),
            "s:a\n\nb u:c u:d ");
}

TEST(History, GivesCallsOneByOneToATemplateThatTakesNoMore) {
  const std::string rule = "{% for m in messages if m.tool_calls | length > 1 %}{{ raise_exception('') }}{% endfor %}";
  EXPECT_EQ(outline({user_turn("q"), calls_turn({"x", "y"}), result_turn("y", "2"), result_turn("x", "1")}, rule),
            "u:q a:(x) t:1 a:(y) t:2 ");
}

TEST(History, PutsResultsAfterTheirCalls) {
  const Message user = user_turn("q");
  const Message calls = calls_turn({"x", "y"});
  EXPECT_EQ(outline({user, calls, result_turn("y", "2"), result_turn("x", "1")}), "u:q a:(x)(y) t:1 t:2 ");
  EXPECT_EQ(outline({user, calls, result_turn("x", "1"), user, result_turn("y", "2")}), "u:q a:(x)(y) t:1 t:2 u:q ");
  EXPECT_EQ(outline({user, result_turn("x", "1"), calls}), "u:q a:(x)(y) t:1 ");
  EXPECT_EQ(outline({user, calls, result_turn("y", "2")}), "u:q a:(x)(y) t:(no result) t:2 ");
  EXPECT_EQ(outline({user, calls, result_turn("", "1"), result_turn("?", "2"), result_turn("x", "3")}),
            "u:q a:(x)(y) t:3 t:1 t:2 ");
  EXPECT_EQ(outline({user, calls, user, calls, result_turn("x", "1")}), "u:q a:(x)(y) u:q a:(x)(y) t:1 ");
}

TEST(History, KeepsAResultWhoseCallIsGone) {
  EXPECT_EQ(outline({system_turn("s"), result_turn("x", "1"), answer_turn("b")}), "s:s u: t:1 a:b ");
}

TEST(History, TakesReasoningOutOfAnAnswer) {
  EXPECT_EQ(
      outline({answer_turn("<think>\nSo.\n</think>\n\nYes."), answer_turn("<think>Cut"), answer_turn("a <think>")}),
      "a:Yes.~So. a:~Cut a:a <think> ");
  const ChatFormat plain(toy_tokenizer(), kPlainTemplate);
  EXPECT_TRUE(holds(plain.text({.messages = {answer_turn("<think>So.</think>Yes.")}}), "<think>So.</think>Yes."));
}

TEST(History, FitsAStrictTemplate) {
  const std::string alternates =
      "{% for m in messages if (m.role == 'user') != (m in messages[::2]) or messages[0] in messages[1:2] %}"
      "{{ raise_exception('Take turns.') }}{% endfor %}";
  EXPECT_EQ(outline({system_turn("s"), user_turn("a"), user_turn("b")}, alternates), "u:s\n\na\n\nb ");
  EXPECT_EQ(outline({answer_turn("a"), answer_turn("b"), user_turn("c")}, alternates), "u: a:a\n\nb u:c ");
}

TEST(History, ReadsWhatItCanOfArguments) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {" ", "{}"},
      {"null", "{}"},
      {R"("{\"a\": 1}")", R"({"a": 1})"},
      {"{'a': True, 'b': 'it\\'s \"',}", R"({"a": true, "b": "it's \""})"},
      {R"({"a": [1, "cu\)", R"({"a": [1, "cu"]})"},
      {R"({"a": 1, "b": tr)", R"({"a": 1})"},
      {R"({"a)", "{}"},
      {R"({"a": 1, "b": x})", R"({"arguments": "{\"a\": 1, \"b\": x}"})"},
      {"[1]", R"({"arguments": [1]})"},
      {"ls -l", R"({"arguments": "ls -l"})"},
      {std::string(500, '[') + std::string(500, ']'),
       R"({"arguments": ")" + std::string(500, '[') + std::string(500, ']') + "\"}"},
  };
  for (const auto& [given, expected] : cases) EXPECT_EQ(arguments_object(given), expected);
}

// Every message is in the prompt, and each turn that starts also ends.
void expect_any_history_to_render(const ChatFormat& format) {
  std::mt19937 random(3);
  const auto pick = [&](const std::vector<std::string>& choices) { return choices[random() % choices.size()]; };
  for (int trial = 0; trial < 300; ++trial) {
    Conversation conversation{.messages = std::vector<Message>(1 + random() % 7)};
    for (size_t i = 0; i < conversation.messages.size(); ++i) {
      Message& message = conversation.messages[i];
      message = {.role = static_cast<Role>(random() % 4),
                 .content = pick({"", fmt::format("turn {}.", i), "<tool_response>a</tool_response>"}),
                 .tool_call_id = pick({"", "x", "y"})};
      while (message.role == Role::kAssistant && random() % 2 == 0) {
        message.tool_calls.push_back({pick({"", "x", "y"}), pick({"", "f"}), pick({"", "{\"a\": \"", "7", "{}"})});
      }
    }
    const ChatPrompt prompt = format.prompt(conversation);
    const std::string text = toy_tokenizer().decode(prompt.tokens);
    EXPECT_EQ(count_of(prompt, "<|im_start|>"), count_of(prompt, "<|im_end|>") + 1) << text;
    for (const Message& message : conversation.messages) EXPECT_TRUE(holds(text, message.content));
  }
}

TEST(History, OfAnyShapeRendersWithTheToysTemplate) { expect_any_history_to_render(toy_format()); }

TEST(History, OfAnyShapeRendersWithThePublishedTemplates) {
  const char* folder = std::getenv("LOCKSTEP_PUBLISHED");
  if (folder == nullptr) GTEST_SKIP() << "LOCKSTEP_PUBLISHED does not name a folder of published templates";
  for (const char* name : {"flashnext", "qwen3_5_nothink", "qwen3_5_think", "qwen3_6"}) {
    const ChatFormat format(toy_tokenizer(), text_of_file(fmt::format("{}/{}.chat_template.jinja", folder, name)));
    expect_any_history_to_render(format);
    for (const char* effort : {"none", "minimal", "high", "max"}) {
      EXPECT_EQ(format.prompt({.messages = {user_turn("a")}, .effort = effort}).in_reasoning, effort[0] != 'n');
    }
  }
}

}  // namespace
}  // namespace lockstep
