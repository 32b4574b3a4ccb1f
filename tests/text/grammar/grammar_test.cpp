#include "text/grammar/grammar.h"

#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <random>
#include <sstream>

#include "base/error.h"

namespace lockstep {
namespace {

class Grammars : public testing::Test {
 protected:
  using Answer = GrammarSpec::Answer;
  using Texts = std::vector<std::string>;

  static const Tokenizer& tokenizer() {
    static const Tokenizer toy(
        (std::stringstream() << std::ifstream("tests/models/flash-next/tokenizer.json").rdbuf()).str(), "");
    return toy;
  }
  static int vocabulary() { return tokenizer().size() + 40; }
  static Token end_token() { return tokenizer().find("<|im_end|>").value(); }

  static std::vector<Token> allowed(GrammarMatcher& matcher) {
    std::vector<uint32_t> mask(ceil_div(vocabulary(), 32), ~0U);
    matcher.fill_mask(mask);
    std::vector<Token> tokens;
    for (Token token = 0; token < vocabulary(); ++token) {
      if (((mask[token / 32] >> (token % 32)) & 1U) != 0) tokens.push_back(token);
    }
    return tokens;
  }

  // On the way, each mask must agree with `accept`.
  [[nodiscard]] bool passes(const GrammarSpec& spec, const std::string& text) const {
    GrammarMatcher matcher(compiler_.compile(spec));
    for (const Token token : tokenizer().encode(text)) {
      const bool in_mask = std::ranges::binary_search(allowed(matcher), token);
      EXPECT_EQ(matcher.accept(token), in_mask) << text;
      if (!in_mask) return false;
    }
    EXPECT_EQ(std::ranges::binary_search(allowed(matcher), end_token()), matcher.may_end()) << text;
    return matcher.may_end();
  }

  void expect(const GrammarSpec& spec, const Texts& good, const Texts& bad) const {
    for (const std::string& text : good) EXPECT_TRUE(passes(spec, text)) << spec.source << "\n" << text;
    for (const std::string& text : bad) EXPECT_FALSE(passes(spec, text)) << spec.source << "\n" << text;
  }
  void expect_schema(const std::string& schema, const Texts& good, const Texts& bad) const {
    expect({Answer::kJsonSchema, schema}, good, bad);
  }

  [[nodiscard]] std::string refusal(const GrammarSpec& spec) const {
    try {
      return compiler_.compile(spec) ? "compiled" : "null";
    } catch (const Error& error) {
      return error.what();
    }
  }

  static size_t letters_in(const std::string& text) {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; });
  }

  static GrammarSpec required(std::vector<CallRule> calls, CallForm form = CallForm::kXml) {
    return {.calls = std::move(calls), .call_form = form, .call_required = true};
  }
  static std::string xml(const std::string& name, const std::vector<std::pair<std::string, std::string>>& arguments) {
    std::string text = "<tool_call>\n<function=" + name + ">\n";
    for (const auto& [key, value] : arguments) text += fmt::format("<parameter={}>\n{}\n</parameter>\n", key, value);
    return text + "</function>\n</tool_call>";
  }

  const GrammarCompiler compiler_{tokenizer(), vocabulary(), {end_token()}};
};

TEST_F(Grammars, JsonObject) {
  expect({Answer::kJsonObject}, {"{}", R"({"a": [1, -2.5e3, {"猫": null}], "b": "x\n\"y"})"},
         {"[]", "{", R"({"a": 01})", "{\"a\": \"\n\"}", "{} ", R"({"a": "<|im_start|>"})"});
}

TEST_F(Grammars, ObjectsKeepTheirPropertiesInOrder) {
  expect_schema(R"({"type": "object", "title": "T", "x-note": 1, "required": ["z", "extra"],
                    "properties": {"z": {"type": "integer"}, "pattern": {"type": ["boolean", "null"]}, "no": false}})",
                {R"({"z": 1, "extra": []})", R"({"z": 1, "pattern": null, "extra": 2})"},
                {R"({"z": 1})", R"({"z": 1.5, "extra": 1})", R"({"z": 1, "no": 1, "extra": 1})"});
  expect_schema(R"({"patternProperties": {"^k\\d$": {"type": "null"}}})", {R"({"k1": null})"},
                {R"({"k": null})", R"({"k1": 1})"});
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
}

TEST_F(Grammars, Strings) {
  expect_schema(R"({"minLength": 2, "maxLength": 3})", {R"("ab")", R"("猫猫猫")"}, {R"("a")", R"("abcd")", "\"a\t\""});
  expect_schema(R"({"minLength": 1})", {R"("\n\u00e9")"}, {R"("")", R"("\x")"});
  const std::string most(998, 'q');
  expect_schema(R"({"maxLength": 1000})", {'"' + most + "\\n\""}, {'"' + most + "qqq\""});
  expect_schema(R"({"pattern": "^é🦊[^a]+$"})", {R"("é🦊b")"}, {R"("é🦊a")", R"("é🦊"")"});
  expect_schema(R"({"pattern": "^https://"})", {R"("https://a.b")"}, {R"("http://a.b")"});
  expect_schema(R"({"format": "date"})", {R"("2024-02-29")"}, {R"("2024-13-01")"});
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
      {"not", R"({"not": {"const": 1}})"},
      {"if", R"({"if": {}, "then": {}})"},
      {"uniqueItems", R"({"type": "array", "uniqueItems": true})"},
      {"oneOf", R"({"oneOf": [{"type": "number"}, {"type": "integer"}]})"},
      {"allOf", R"({"allOf": [{"pattern": "a"}, {"pattern": "b"}]})"},
      {"format", R"({"type": "string", "format": "isbn"})"},
      {"pattern", R"({"pattern": "^(?!a).$"})"},
      {"pattern", R"({"pattern": "(a"})"},
      {"pattern", R"({"pattern": "a+", "maxLength": 2})"},
      {"multipleOf", R"({"type": "number", "multipleOf": 0.1})"},
      {"multipleOf", R"({"type": "integer", "multipleOf": 3, "minimum": 1})"},
      {"minimum", R"({"enum": [1, 9], "minimum": 5})"},
      {"minLength", R"({"minLength": "3"})"},
      {"type", R"({"type": "text"})"},
      {"enum", R"({"enum": []})"},
      {"$ref", R"({"$ref": "other.json"})"},
      {"$ref", R"({"$ref": "#/properties/a/nothing", "type": "null"})"},
  };
  for (const auto& [keyword, schema] : cases) {
    const std::string message = refusal({Answer::kJsonSchema, R"({"properties": {"a": )" + schema + "}}"});
    EXPECT_THAT(message, testing::HasSubstr("`" + keyword + "` at #/properties/a cannot be enforced")) << schema;
  }
  EXPECT_THAT(refusal({Answer::kJsonSchema, R"({"$ref": "#"})"}), testing::HasSubstr("`$ref`"));
  EXPECT_THAT(refusal({Answer::kJsonSchema, R"({"anyOf": [{"$ref": "#"}]})"}), testing::HasSubstr("no answer fits"));
  EXPECT_THAT(refusal({Answer::kJsonSchema, "{"}), testing::HasSubstr("not JSON"));
  EXPECT_THAT(refusal({Answer::kJsonSchema, std::string(100000, '[')}), testing::HasSubstr("nesting"));
  EXPECT_THAT(refusal({Answer::kChoices}), testing::HasSubstr("`choices`"));
  for (const std::string& pattern :
       Texts{"a(?=b)", "[a", R"((a)\1)", std::string(5000, '('), "a" + std::string(9000, '*')}) {
    EXPECT_THAT(refusal({Answer::kRegex, pattern}), testing::HasSubstr("`regex` cannot be enforced")) << pattern;
  }
}

TEST_F(Grammars, RegexAndChoices) {
  expect({Answer::kRegex, R"(^\d{3}-[a-c.]+$|é.)"}, {"123-a.b", "é\""}, {"123-", "123-d", "é\n", ""});
  expect({Answer::kChoices, "", {"yes", "yes \"or\"\nno", "猫"}}, {"yes", "yes \"or\"\nno", "猫"}, {"ye", "yes ", ""});
}

TEST_F(Grammars, ALongChainOfReferencesDoesNotOverflowTheStack) {
  if (const char* full = std::getenv("LOCKSTEP_FULL"); full == nullptr || *full != '1') GTEST_SKIP() << "needs --full";
  std::string links;
  for (int link = 0; link < 4000; ++link) {
    links += fmt::format(R"("{}": {{"properties": {{"n": {{"$ref": "#/$defs/{}"}}}}}}, )", link, link + 1);
  }
  expect_schema(R"({"$ref": "#/$defs/0", "$defs": {)" + links + R"("4000": {}}})", {R"({"n": {}})"}, {R"({"n": 1})"});
}

// `pattern` with each number under `count`, joined by commas.
std::string numbered(int count, std::string_view pattern) {
  std::string text;
  for (int i = 0; i < count; ++i) text += (i > 0 ? ", " : "") + fmt::format(fmt::runtime(pattern), i);
  return text;
}

std::string object_of(int properties, const std::string& schema = "true", const std::string& more = "") {
  return "{" + more + R"("properties": {)" + numbered(properties, R"("p{0}": )" + schema) + "}}";
}

TEST_F(Grammars, ManyOptionalPropertiesKeepTheirOrder) {
  expect_schema(object_of(100, R"({{"type": "integer"}})", R"("required": ["p50"], )"),
                {R"({"p50": 1})", R"({"p0": 1, "p7": 2, "p50": 3, "p99": 4})"},
                {"{}", R"({"p7": 1, "p0": 2, "p50": 3})", R"({"p50": 1, "p50": 1})", R"({"p50": 1, "p100": 1})"});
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

TEST_F(Grammars, RefuseWhatIsTooLargeToCompile) {
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"4194304 bytes of schemas", R"({"title": ")" + std::string(4 << 20, 'a') + R"("})"},
      {"5000 entries", R"({"enum": [)" + numbered(5001, "{}") + "]}"},
      {"5000 values", object_of(6, R"({{"enum": [)" + numbered(900, "{}") + "]}}")},
      {"131072 bytes of names", R"({"const": ")" + std::string(128 << 10, 'a') + R"("})"},
      {"1000 optional", object_of(1001)},
      {"more than 64 properties", object_of(65, "true", R"("minProperties": 1, )")},
      {"256 patterns", object_of(257, R"({{"pattern": "a{0}"}})")},
      {"200000 steps",
       R"({"oneOf": [)" +
           numbered(700, R"({{"properties": {{"k": {{"const": {}}}}}, "required": ["k"], "type": "object"}})") + "]}"},
  };
  for (const auto& [limit, schema] : cases)
    EXPECT_THAT(refusal({Answer::kJsonSchema, schema}), testing::HasSubstr(limit));
  EXPECT_THAT(refusal({Answer::kChoices, "", Texts(5001, "a")}), testing::HasSubstr("5000 values"));
  // The limits are the request's, not each tool's.
  const CallRule tool{{"f", "", object_of(100)}, true};
  EXPECT_THAT(refusal(required(std::vector(100, tool))), testing::HasSubstr("10000 subschemas"));
}

TEST_F(Grammars, StrictXmlCalls) {
  const CallRule edit{{"edit", "", R"({"type": "object", "required": ["text"], "properties": {
      "text": {"type": "string", "maxLength": 300000}, "mode": {"enum": ["new", 2]}, "on": {"format": "date"},
      "id": {"pattern": "^x.*"}, "box": {"$ref": "#/$defs/box"}, "depth": {"type": ["integer", "null"]}},
      "$defs": {"box": {"properties": {"w": {"type": "integer"}}}}})"},
                      true};
  const std::string ping = xml("ping", {});
  GrammarSpec spec = required({edit, {{"ping", "", R"({"type": "object", "properties": {}})"}, true}});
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

TEST_F(Grammars, JsonCalls) {
  const auto call = [](const std::string& arguments) {
    return "<tool_call>\n{\"name\": \"f\", \"arguments\": " + arguments + "}\n</tool_call>";
  };
  const Tool tool{"f", "", R"({"properties": {"n": {"type": "integer"}}, "required": ["n"]})"};
  expect(required({{tool, true}}, CallForm::kJson), {call(R"({"n": 1})")}, {call("{}"), call(R"({"n": "1"})")});
  expect(required({{tool, false}}, CallForm::kJson), {call("{}"), call(R"({"n": "1"})")}, {call("1")});
}

TEST_F(Grammars, OnlyStrictToolsAreRefused) {
  const Tool tool{"f", "", R"({"not": {}})"};
  expect(required({{tool, false}}), {xml("f", {{"any-key", "any\ntext"}, {"b", "1"}})}, {xml("g", {})});
  EXPECT_THAT(refusal(required({{tool, true}})), testing::HasSubstr("tool f: `not` at #"));
}

TEST_F(Grammars, CallsBesideAnAnswer) {
  GrammarSpec spec{.calls = {{{"f"}, true}}};
  const std::string call = xml("f", {});
  expect(spec, {"", "Hello <tool", "Look:\n" + call + "\n" + call + " done"}, {"Look: " + xml("g", {}), "<tool_call>"});
  spec.answer = Answer::kJsonObject;
  expect(spec, {"{}", call}, {"Hello", "{}" + call});
}

TEST_F(Grammars, RollbackRestoresTheMask) {
  GrammarMatcher matcher(compiler_.compile({Answer::kJsonObject}));
  const std::vector<Token> tokens = tokenizer().encode(R"({"a": [1, "b"]})");
  std::vector<std::vector<Token>> masks;
  for (const Token token : tokens) {
    masks.push_back(allowed(matcher));
    ASSERT_TRUE(matcher.accept(token));
  }
  EXPECT_EQ(allowed(matcher), std::vector{end_token()});
  for (const Token token : {end_token(), tokens[0], vocabulary() - 1}) EXPECT_FALSE(matcher.accept(token));
  for (; !masks.empty(); masks.pop_back()) {
    matcher.rollback(1);
    EXPECT_EQ(allowed(matcher), masks.back());
  }
}

TEST_F(Grammars, RandomWalksEndInValidJson) {
  const auto grammar = compiler_.compile({Answer::kJsonSchema, R"({"required": ["name", "n"], "properties": {
      "name": {"minLength": 2, "maxLength": 9}, "n": {"type": "integer", "minimum": -7, "maximum": 300},
      "text": {"type": "string"}, "code": {"pattern": "^.{3}$"}}})"});
  std::mt19937 random(1);
  for (int walk = 0; walk < 60; ++walk) {
    GrammarMatcher matcher(grammar);
    std::string text;
    while (!matcher.may_end()) {
      const std::vector<Token> tokens = allowed(matcher);
      ASSERT_FALSE(tokens.empty()) << text;
      const Token token = tokens[random() % tokens.size()];
      ASSERT_TRUE(matcher.accept(token));
      text += tokenizer().bytes(token);
    }
    const auto value = nlohmann::json::parse(text, nullptr, false);
    ASSERT_TRUE(value.is_object()) << text;
    const size_t letters = letters_in(value["name"]);
    EXPECT_TRUE(letters >= 2 && letters <= 9 && value["n"] >= -7 && value["n"] <= 300) << text;
  }
}

TEST_F(Grammars, RejectedDraftsLeaveNoTraceEvenAtALengthLimit) {
  const auto grammar = compiler_.compile({Answer::kJsonSchema, R"({"items": {"maxLength": 40}, "minItems": 3})"});
  GrammarMatcher plain(grammar);
  GrammarMatcher drafted(grammar);
  std::mt19937 random(2);
  const auto step = [&](GrammarMatcher& matcher) {
    const std::vector<Token> tokens = allowed(matcher);
    return tokens[random() % tokens.size()];
  };
  std::string text;
  while (!plain.may_end()) {
    int drafts = 0;
    while (drafts < 4 && drafted.accept(step(drafted))) ++drafts;
    drafted.rollback(drafts);
    ASSERT_EQ(allowed(drafted), allowed(plain)) << text;
    const Token token = step(plain);
    ASSERT_TRUE(plain.accept(token) && drafted.accept(token));
    text += tokenizer().bytes(token);
  }
  size_t longest = 0;
  for (const std::string item : nlohmann::json::parse(text)) longest = std::max(longest, letters_in(item));
  EXPECT_EQ(longest, 40);
}

TEST_F(Grammars, AreCompiledOnce) {
  const auto first = compiler_.compile({Answer::kRegex, "a+"});
  EXPECT_NE(compiler_.compile({Answer::kChoices, "", {"a+"}}), first);
  EXPECT_EQ(compiler_.compile({Answer::kRegex, "a+"}), first);
}

}  // namespace
}  // namespace lockstep
