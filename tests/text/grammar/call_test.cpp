#include "text/grammar/grammar_fixture.h"

namespace lockstep {
namespace {

TEST_F(Grammars, StrictXmlCalls) {
  const CallRule edit{
      {"edit", "", R"({"type": "object", "required": ["text"], "additionalProperties": false, "properties": {
      "text": {"type": "string", "maxLength": 300000}, "mode": {"enum": ["new", 2]}, "on": {"format": "date"},
      "id": {"pattern": "^x.*"}, "box": {"$ref": "#/$defs/box"}, "depth": {"type": ["integer", "null"]}},
      "$defs": {"box": {"properties": {"w": {"type": "integer"}}}}})"},
      true};
  const std::string ping = xml("ping", {});
  GrammarSpec spec = required({edit, {{"ping", "", R"({"type": "object", "additionalProperties": false})"}, true}});
  expect(spec,
         {ping, ping + "\n" + ping, xml("edit", {{"text", "\t\t<p>a << \"b\"</p>\n"}}),
          xml("edit", {{"text", ""},
                       {"mode", "new"},
                       {"on", "2020-01-02"},
                       {"id", "x1"},
                       {"box", R"({"w": 2})"},
                       {"depth", "null"}})},
         {"", "Good morning", ping + " and", xml("edit", {}), xml("other", {}), xml("ping", {{"a", "1"}}),
          xml("edit", {{"text", "a"}, {"mode", "old"}}), xml("edit", {{"text", "a"}, {"depth", "deep"}}),
          xml("edit", {{"text", "a"}, {"id", "x"}, {"unknown", "1"}})});
  spec.single_call = true;
  expect(spec, {ping}, {ping + "\n" + ping});
}

TEST_F(Grammars, AStringBetweenTagsMayHoldAnyLines) {
  for (const std::string keyword :
       {R"("minLength": 10)", R"("maxLength": 32)", R"("pattern": "^\\S")", R"("pattern": "\\S")"}) {
    const CallRule save{{"save", "", R"({"properties": {"text": {"type": "string", )" + keyword + "}}}"}, true};
    expect(required({save}), {xml("save", {{"text", "red fox\n  blue <b>owl</b>\n"}, {"a", "1"}})},
           {xml("save", {{"text", "red fox and owl"}, {"text", "red fox and owl"}})});
  }
  const CallRule note{{"note", "", R"({"properties": {"s": {"type": "string"}}, "required": ["s"]})"}, true};
  expect(required({note}),
         {"<tool_call>\n<function=note>\n<parameter=s>\n</parameter>\n</function>\n</tool_call>",
          xml("note", {{"s", "a </parameter> and a <tool_call> in it"}})},
         {});
}

TEST_F(Grammars, AStringThatWouldBeReadAsAnotherTypeIsLeftOut) {
  const std::string schema =
      R"({"properties": {"v": {"anyOf": [{"type": "string"}, {"type": "integer", "minimum": 5}]}}})";
  expect(required({{{"f", "", schema}, true}}), {xml("f", {{"v", "7"}}), xml("f", {{"v", "3 owls"}})},
         {xml("f", {{"v", "3"}})});
}

TEST_F(Grammars, JsonCalls) {
  const auto call = [](const std::string& arguments) {
    return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
  };
  const Tool tool{"f", "", R"({"properties": {"n": {"type": "integer"}}, "required": ["n"]})"};
  expect(required({{tool, true}}, CallForm::kJson), {call(R"({"n": 1})")}, {call("{}"), call(R"({"n": "1"})")});
  expect(required({{tool, false}}, CallForm::kJson), {call("{}"), call(R"({"n": "1"})")}, {call("1")});
}

TEST_F(Grammars, OnlyStrictToolsAreRefused) {
  const Tool tool{"f", "", R"({"$dynamicRef": "#a"})"};
  expect(required({{tool, false}}), {xml("f", {{"any-key", "any\ntext"}, {"b", "1"}})}, {xml("g", {})});
  EXPECT_THAT(refusal(required({{tool, true}})), testing::HasSubstr("tool f: `$dynamicRef` at #"));
}

TEST_F(Grammars, CallsBesideAnAnswer) {
  GrammarSpec spec{.calls = {{{"f"}, true}}};
  const std::string call = xml("f", {});
  expect(spec, {"", "Hello <tool", "Look:\n" + call + "\n" + call + " done"}, {"Look: " + xml("g", {}), "<tool_call>"});
  spec.answer = Answer::kJsonObject;
  expect(spec, {"{}", call}, {"Hello", "{}" + call});
}

TEST_F(Grammars, ProseMaySpeakOfCalls) {
  const GrammarSpec spec{.calls = {{{"f"}, true}}};
  const std::string wrong = xml("f", {{"a", "1"}});
  expect(spec, {"Use `<tool_call>`, or the <tool_call> tag.", "```\n" + wrong + "\n```", "<function=f> is a tag."},
         {"Now: " + wrong, "A <tool_call> <function=f>", wrong.substr(wrong.find("<function"))});
  EXPECT_TRUE(starts(spec, "Ok.\n<function=f>\n</function>"));
}

}  // namespace
}  // namespace lockstep
