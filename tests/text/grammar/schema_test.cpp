#include "text/grammar/grammar_fixture.h"

namespace lockstep {
namespace {

TEST_F(Grammars, JsonObject) {
  expect({Answer::kJsonObject}, {"{}", R"({"a": [1, -2.5e3, {"猫": null}], "b": "x\n\"y"})"},
         {"[]", "{", R"({"a": 01})", "{\"a\": \"\n\"}", "{}x", R"({"a": "<|im_start|>"})"});
}

TEST_F(Grammars, JsonMayBeCompactOrIndentedButNotPaddedWithoutEnd) {
  expect({Answer::kJsonObject}, {R"({"a":[1,2]})", "\n{\n    \"a\" : [\n        1\n    ],\r\n\t\"b\": { }\n}\n"},
         {"{\n\n\n}", "{  }", "{\n" + std::string(9, ' ') + "}", R"({"a": 1, "\u0061": 2})", R"({"a": 1,})"});
}

TEST_F(Grammars, PropertiesComeInAnyOrderAndEachOnce) {
  expect_schema(
      R"({"type": "object", "title": "T", "x-note": 1, "required": ["z", "extra"],
                    "properties": {"z": {"type": "integer"}, "pattern": {"type": ["boolean", "null"]}, "no": false}})",
      {R"({"z": 1, "extra": []})", R"({"z": 1, "pattern": null, "extra": 2})", R"({"extra": 0, "more": 1, "z": 1})"},
      {R"({"z": 1})", R"({"z": 1, "extra": 1, "z": 1})", R"({"z": 1.5, "extra": 1})",
       R"({"z": 1, "no": 1, "extra": 1})"});
  expect_schema(R"({"patternProperties": {"^k\\d$": {"type": "null"}}})", {R"({"k1": null, "k": 1})"},
                {R"({"k1": 1})"});
  expect_schema(R"({"propertyNames": {"type": "string"}, "additionalProperties": {"type": "integer"}})",
                {R"({"any": 1})"}, {R"({"any": "1"})"});
}

TEST_F(Grammars, NumbersAndArrays) {
  expect_schema(R"({"type": "integer", "minimum": 2.5, "exclusiveMaximum": 12})", {"3", "11"}, {"2", "12"});
  expect_schema(R"({"type": "number", "multipleOf": 5})", {"15"}, {"16", "15.5"});
  expect_schema(R"({"type": "number", "minimum": 0, "maximum": 1})", {"0.25", "1"}, {"1.5", "-0.1"});
  expect_schema(R"({"items": {"enum": [1, "a"]}, "minItems": 1, "maxItems": 2})", {R"([1, "a"])"},
                {"[]", "[2]", "[1, 1, 1]"});
  expect_schema(R"({"items": [{"const": 1}, {"type": "null"}], "minItems": 2})", {"[1, null]"}, {"[1]", "[null, 1]"});
  expect_schema(R"({"type": "number", "minimum": 1e-9, "maximum": 1e-7})", {"1e-08", "0.00000005", "2.5E-9"},
                {"0", "1e-6", "0.0000002"});
  expect_schema(R"({"type": "number", "multipleOf": 0.1})", {"0.3", "-7", "1.10"}, {"0.35"});
  expect_schema(R"({"type": "integer", "multipleOf": 5, "minimum": 0})", {"0", "12345"}, {"-5", "12"});
  expect_schema(R"({"type": "array", "contains": {"const": 7}, "maxContains": 1, "maxItems": 2})", {"[7]", "[1, 7]"},
                {"[]", "[1, 2]", "[7, 7]"});
}

TEST_F(Grammars, Strings) {
  expect_schema(R"({"minLength": 2, "maxLength": 3})", {R"("ab")", R"("猫猫猫")"}, {R"("a")", R"("abcd")", "\"a\t\""});
  expect_schema(R"({"minLength": 1})", {R"("\n\u00e9")"}, {R"("")", R"("\x")"});
  const std::string most(998, 'q');
  expect_schema(R"({"maxLength": 1000})", {'"' + most + "\\n\""}, {'"' + most + "qqq\""});
  expect_schema(R"({"pattern": "^é🦊[^a]+$"})", {R"("é🦊b")"}, {R"("é🦊a")", R"("é🦊"")"});
  expect_schema(R"({"pattern": "^https://"})", {R"("https://a.b")"}, {R"("http://a.b")"});
  expect_schema(R"({"format": "date"})", {R"("2024-02-29")"}, {R"("2024-13-01")"});
  expect_schema(R"({"minLength": 10, "maxLength": 12})", {R"("red\n\"fox\"\\")", R"("123456789\ud83e\udd8a")"},
                {R"("12345678\ud83e\udd8a")", R"("123456789\ud83e")", R"("123456789\udd8a")"});
  expect_schema(R"({"pattern": "^C:\\\\q$|^a\"b$"})", {R"("C:\\q")", R"("a\"b")"}, {R"("C:\q")", R"("a"b")"});
  expect_schema(R"({"pattern": "\\S"})", {R"(" red fox\n owl")"}, {R"(" \n")"});
  expect_schema(R"({"pattern": "\\bowl\\b"})", {R"("an owl.")"}, {R"("howl")"});
  expect_schema(R"({"pattern": "^(?!ab)\\p{L}+$", "minLength": 2, "maxLength": 3})", {R"("é猫")"},
                {R"("abc")", R"("a")", R"("a1")", R"("bbbb")"});
  expect_schema(R"({"pattern": "^(ab)+$", "minLength": 3, "maxLength": 5})", {R"("abab")"}, {R"("ab")", R"("ababab")"});
  expect_schema(R"({"format": "date-time"})", {R"("2000-02-29T23:59:59.5+01:00")"},
                {R"("3333-11-31T00:00:00Z")", R"("1900-02-29T00:00:00Z")"});
  expect_schema(R"({"format": "file-path", "maxLength": 4})", {R"("/a b")"}, {R"("/a/bc")"});
  expect_schema(R"({"enum": ["a", "bcd", 1], "maxLength": 2})", {R"("a")", "1"}, {R"("bcd")"});
}

TEST_F(Grammars, UniqueItemsHoldAndLeadToNoDeadEnd) {
  const auto set_of = [](const std::string& items) {
    return GrammarSpec{Answer::kJsonSchema, R"({"uniqueItems": true, "items": )" + items + "}"};
  };
  expect(set_of("true"), {R"([1, 12, "1", [1], {"a": 1, "b": 2}, {"a": 1}])"},
         {"[1, 1.0]", R"(["a", "\u0061"])", R"([{"a": 1, "b": 2}, {"b": 2, "a": 1}])"});
  for (const auto& [items, good, bad] : std::vector<std::array<std::string, 3>>{
           {R"({"enum": ["a", "b"]})", R"(["b", ")", R"(["b", "a",)"},
           {R"({"type": "integer", "minimum": 9, "maximum": 10})", "[10, 9", "[10, 1"},
           {R"({"type": "string", "pattern": "^(ab|cd)$"})", R"(["ab", "c)", R"(["ab", "a)"},
           {R"({"type": "string", "maxLength": 2})", R"(["ab", "a)", R"(["ab", "ab)"}}) {
    EXPECT_TRUE(starts(set_of(items), good)) << good;
    EXPECT_FALSE(starts(set_of(items), bad)) << bad;
  }
}

TEST_F(Grammars, CountsOfPropertiesLeaveRoomForTheRequired) {
  const GrammarSpec spec{Answer::kJsonSchema, R"({"required": ["z"], "minProperties": 2, "maxProperties": 2})"};
  expect(spec, {R"({"a": 1, "z": 2})"}, {R"({"z": 2})"});
  EXPECT_FALSE(starts(spec, R"({"a": 1, "b)"));
  EXPECT_FALSE(starts(spec, R"({"a": 1, "z": 2,)"));
}

TEST_F(Grammars, NegationsAndConditions) {
  expect_schema(R"({"oneOf": [{"type": "number", "maximum": 5}, {"type": "integer"}]})", {"2.5", "6"}, {"2", "6.5"});
  expect_schema(R"({"oneOf": [{"type": "number"}, {"type": "integer", "minimum": 10}]})",
                {"5.0", "-4.9e+16", "12.000000000000002", "1.0000000000000001e-07"},
                {"12.0", "12.00000000000000000001", "468987714818768712187925.8"});
  expect_schema(R"({"not": {"enum": ["a", 1]}})", {R"("ab")", "12", "null"}, {R"("a")", "1"});
  expect_schema(R"({"if": {"properties": {"k": {"const": 1}}, "required": ["k"]}, "then": {"required": ["v"]}})",
                {R"({"k": 2})", R"({"v": 0, "k": 1})", "{}"}, {R"({"k": 1})"});
  expect_schema(R"({"dependentRequired": {"a": ["b"]}})", {R"({"b": 1})", R"({"a": 1, "b": 1})"}, {R"({"a": 1})"});
  expect_schema(R"({"allOf": [{"properties": {"a": {"required": true}}}], "unevaluatedProperties": false})",
                {R"({"a": 1})"}, {"{}", R"({"a": 1, "b": 1})"});
  expect_schema(R"({"anyOf": [{"type": "string", "pattern": "(a)\\1"}, {"not": {}}, {"type": "integer"}]})", {"1"},
                {R"("aa")"});
}

TEST_F(Grammars, NestedUnionsDoNotMultiply) {
  std::string text = "null";
  for (int level = 0; level < 40; ++level) text = fmt::format(R"({{"n": {}}})", text);
  expect_schema(R"({"anyOf": [{"type": "null"}, {"type": "object", "properties": {"n": {"$ref": "#"}, "a": true}},
                              {"type": "object", "properties": {"n": {"$ref": "#"}, "b": true}}]})",
                {text}, {R"({"n": 1})"});
}

TEST_F(Grammars, KeywordsBesideReferencesAndChoicesHold) {
  expect_schema(R"({"$ref": "#/definitions/n", "maximum": 5, "definitions": {"n": {"type": "integer", "minimum": 4}}})",
                {"4", "5"}, {"3", "6"});
  expect_schema(R"({"type": "string", "enum": ["a", 1]})", {R"("a")"}, {"1"});
  expect_schema(R"({"allOf": [{"properties": {"a": {"type": "integer"}}, "required": ["a"]},
                              {"properties": {"a": {"maximum": 3}, "b": {"const": true}}, "required": ["b"]}]})",
                {R"({"a": 3, "b": true})"}, {R"({"a": 4, "b": true})", R"({"a": 3})"});
  expect_schema(R"({"properties": {"a": {"const": 1}, "b": {"const": 2}},
                    "anyOf": [{"required": ["a"]}, {"required": ["b"]}]})",
                {R"({"a": 1})", R"({"b": 2})"}, {"{}", R"({"a": 2})"});
}

TEST_F(Grammars, RecursiveTaggedUnions) {
  expect_schema(R"({"oneOf": [{"$ref": "#/$defs/leaf"}, {"$ref": "#/$defs/node"}], "$defs": {
      "leaf": {"type": "object", "properties": {"kind": {"const": "leaf"}}, "required": ["kind"]},
      "node": {"type": "object", "properties": {"kind": {"const": "node"}, "next": {"$ref": "#"}},
               "required": ["kind", "next"]}}})",
                {R"({"kind": "node", "next": {"kind": "node", "next": {"kind": "leaf"}}})"},
                {R"({"kind": "node"})", R"({"kind": "node", "next": 1})"});
}

TEST_F(Grammars, RefuseByKeywordAndPlace) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"uniqueItems", R"({"type": "array", "uniqueItems": true, "items": {"type": "array", "maxItems": 1}})"},
      {"uniqueItems", R"({"type": "array", "contains": {"const": 1}, "not": {"$ref": "#/properties/b"}})"},
      {"contains", R"({"type": "array", "contains": {"const": 1}, "uniqueItems": true})"},
      {"pattern", R"({"pattern": "(a)\\1", "type": "string"})"},
      {"pattern", R"({"pattern": "(a", "type": "string"})"},
      {"$dynamicRef", R"({"$dynamicRef": "#a"})"},
      {"minLength", R"({"minLength": "3"})"},
      {"type", R"({"type": "text"})"},
      {"enum", R"({"enum": []})"},
      {"$ref", R"({"$ref": "other.json"})"},
      {"$ref", R"({"$ref": "#/properties/a/nothing", "type": "null"})"},
  };
  for (const auto& [keyword, schema] : cases) {
    const std::string whole = R"({"type": "object", "properties": {"b": {"uniqueItems": true}, "a": )" + schema + "}}";
    EXPECT_THAT(
        refusal({Answer::kJsonSchema, whole}),
        testing::AllOf(testing::HasSubstr("`" + keyword + "` at #/properties/"), testing::HasSubstr("enforced")))
        << schema;
  }
  EXPECT_THAT(refusal({Answer::kJsonSchema, R"({"$ref": "#"})"}), testing::HasSubstr("`$ref`"));
  EXPECT_THAT(refusal({Answer::kJsonSchema, R"({"not": {}})"}), testing::HasSubstr("no answer fits"));
  EXPECT_THAT(refusal({Answer::kJsonSchema, "{"}), testing::HasSubstr("not JSON"));
  EXPECT_THAT(refusal({Answer::kJsonSchema, std::string(100000, '[')}), testing::HasSubstr("nesting"));
  EXPECT_THAT(refusal({Answer::kJsonSchema, R"({"title": ")" + std::string(4 << 20, 'a') + R"("})"}),
              testing::HasSubstr("4194304 bytes of schemas"));
}

TEST_F(Grammars, ALongChainOfReferencesDoesNotOverflowTheStack) {
  std::string links;
  for (int link = 0; link < 4000; ++link) {
    links +=
        fmt::format(R"("{}": {{"type": "object", "properties": {{"n": {{"$ref": "#/$defs/{}"}}}}}}, )", link, link + 1);
  }
  expect_schema(R"({"$ref": "#/$defs/0", "$defs": {)" + links + R"("4000": {}}})", {R"({"n": {}})"}, {R"({"n": 1})"});
}

TEST_F(Grammars, LargeSchemasAreServed) {
  expect_schema(object_of(1000, R"({{"type": "integer"}})", R"("required": ["p50"], )"),
                {R"({"p999": 4, "p50": 3, "p7": 2})"}, {"{}", R"({"p50": 1, "p50": 1})", R"({"p50": 1, "p7": "a"})"});
  expect_schema(R"({"enum": [)" + numbered(5000, R"("value {}")") + "]}", {R"("value 4999")"}, {R"("value 5000")"});
  expect_schema(object_of(256, R"({{"pattern": "^\\w{{1,20}}{0}$"}})"), {R"({"p7": "a7"})"}, {R"({"p7": "a8"})"});
  const std::string options =
      numbered(400, R"({{"properties": {{"k": {{"const": {}}}}}, "required": ["k"], "type": "object"}})");
  expect_schema(R"({"oneOf": [)" + options + "]}", {R"({"k": 399})"}, {R"({"k": 400})"});
}

TEST_F(Grammars, ShortStringsAreBoundedBesideLongOnes) {
  const std::string schema =
      R"({"prefixItems": [{"maxLength": 5}, {"maxLength": 40}, {"maxLength": 50}], "minItems": 3})";
  const auto of = [](const std::string& first, size_t second, size_t third) {
    const std::string words = "the weather in Oslo and the weather in Lima and the story of Ada";
    return fmt::format(R"(["{}", "{}", "{}"])", first, words.substr(0, second), words.substr(0, third));
  };
  expect_schema(schema, {of("story", 40, 50), of("", 0, 0)}, {of("a story", 1, 1), of("a", 41, 1), of("a", 1, 51)});
}

TEST_F(Grammars, AFinishedReplyIsCheckedAgainstItsSchema) {
  const std::string schema = R"({"properties": {"n": {"maximum": 3}}})";
  const auto answering = compiler_.compile({Answer::kJsonSchema, schema});
  EXPECT_EQ(misfit(*answering, R"({"n": 4})", {}), "the reply breaks `maximum` at #/properties/n of the schema");
  EXPECT_THAT(misfit(*answering, R"({"n": 1)", {}).value_or(""), testing::HasSubstr("not JSON"));
  const auto calling = compiler_.compile(required({{{"f", "", schema}, true}, {{"g", "", schema}, false}}));
  const auto fault = [&](const std::string& name) {
    return misfit(*calling, "", std::vector<ToolCall>{{.name = name, .arguments = R"({"n": 4})"}}).value_or("");
  };
  EXPECT_THAT(fault("f"), testing::HasSubstr("`maximum`"));
  EXPECT_EQ(fault("g"), "");
  EXPECT_THAT(fault("h"), testing::HasSubstr("may not"));
  EXPECT_EQ(misfit(*calling, "Hello", {}), "the reply calls no tool");
}

}  // namespace
}  // namespace lockstep
