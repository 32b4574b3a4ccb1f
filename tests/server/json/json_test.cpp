#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>
#include <random>

#include "server/api/api_error.h"
#include "server/json/field.h"
#include "server/json/json_writer.h"

namespace lockstep {
namespace {

template <typename Read>
std::string refusal_of(std::string_view json, Read read) {
  try {
    const JsonDocument document(json);
    read(Field(document));
  } catch (const ApiError& error) {
    return error.what();
  }
  return "accepted";
}

std::string text_of_json(std::string_view json) { return Field(JsonDocument(json)).text(); }

TEST(JsonDocument, AcceptsWhatAnotherParserAcceptsAfterRandomEdits) {
  const std::string sample = R"( {"a": [1, -0.5e+3, 0, true, false, null, {}], "b\n\u00e9": {"c": "d\\\"", "e": []}} )";
  constexpr std::string_view kBytes = "{}[]\",:\\ \n0159.-+Eutn";
  std::mt19937 random(1);
  int valid = 0;
  for (int trial = 0; trial < 5000; ++trial) {
    std::string text = sample;
    for (size_t edits = 1 + random() % 2; edits > 0; --edits) {
      text.replace(random() % text.size(), random() % 2, random() % 2, kBytes[random() % kBytes.size()]);
    }
    // The other parser also refuses numbers that overflow, which are left to the field that reads them.
    if (text.find("e+") != std::string::npos && text.find("e+3,") == std::string::npos) continue;
    ASSERT_EQ(is_json(text), nlohmann::json::accept(text)) << text;
    valid += is_json(text) ? 1 : 0;
  }
  EXPECT_GT(valid, 500);
  EXPECT_LT(valid, 4500);
}

TEST(JsonDocument, SaysWhereItStopsAndLimitsDepth) {
  const auto nothing = [](const Field&) {};
  EXPECT_EQ(refusal_of(R"({"a": 1 "b": 2})", nothing), "the request is not valid JSON: expected ',' or '}' at byte 8");
  const auto nested = [](size_t depth) { return std::string(depth, '[') + std::string(depth, ']'); };
  EXPECT_TRUE(is_json(nested(kMaxJsonDepth)));
  EXPECT_FALSE(is_json(nested(kMaxJsonDepth + 1)));
}

TEST(JsonDocument, ReplacesHalfCharacters) {
  EXPECT_EQ(text_of_json(R"("\ud83e\udd8a \u732b\t")"), "🦊 猫\t");
  EXPECT_EQ(text_of_json(R"("\ud83e")"), "\uFFFD");
  EXPECT_EQ(text_of_json(R"("\udd8a\ud83e\u0041\ud83e\n")"), "\uFFFD\uFFFDA\uFFFD\n");
  EXPECT_EQ(Field(JsonDocument(R"(["\ud83e", "\\ud83e\ud83e\udd8a"])")).json(), R"(["\ufffd", "\\ud83e\ud83e\udd8a"])");
}

TEST(JsonDocument, RefusesOtherEncodings) {
  const auto nothing = [](const Field&) {};
  EXPECT_EQ(refusal_of("\"caf\xE9\"", nothing), "the request is not UTF-8: byte 4 is 0xe9");
  EXPECT_EQ(refusal_of("{\"\xED\xA0\xBE\": 1}", nothing), "the request is not UTF-8: byte 2 is 0xed");
  EXPECT_EQ(refusal_of("\xFF\xFE{", nothing), "the request is not UTF-8: byte 0 is 0xff");
  EXPECT_EQ(refusal_of(std::string_view("{\0}\0", 4), nothing), "the request is not UTF-8: byte 1 is 0x00");
}

TEST(JsonDocument, UnescapesAStringThatComesByteByByte) {
  constexpr std::string_view kEscaped = R"(a\\\"\ud83e\udd8a\n\u732b", "more")";
  std::string text;
  size_t read = 0;
  for (size_t known = 0; known <= kEscaped.size(); ++known) {
    read += append_unescaped(kEscaped.substr(read, known - read), text);
  }
  EXPECT_EQ(text, "a\\\"🦊\n猫");
}

TEST(Field, KeepsSpellingAndTakesTheLastOfEqualKeys) {
  const JsonDocument document(R"({"k": 1, "input": {"z": 1.50, "a": 1e3}, "\u006b": 2, "none": null})");
  const Field body(document);
  EXPECT_EQ(body["input"].json(), R"({"z": 1.50, "a": 1e3})");
  EXPECT_EQ(body["k"].integer(0), 2);
  EXPECT_FALSE(body["none"]["inner"]);
  EXPECT_EQ(body["none"].otherwise(body["k"]).json(), "2");
}

TEST(Field, NamesThePathWhatWasExpectedAndWhatWasFound) {
  constexpr std::string_view kJson = R"({"x": {"y": [1]}, "turns": [[], {"parts": [0, {"role": 5}]}]})";
  const auto part = [](const Field& body) { return body["turns"].items()[1]["parts"].items()[1]; };
  EXPECT_EQ(refusal_of(kJson, [&](const Field& body) { return part(body)["role"].text(); }),
            "turns[1].parts[1].role must be a string, not 5");
  EXPECT_EQ(refusal_of(kJson, [&](const Field& body) { return part(body)["name"].text(); }),
            "turns[1].parts[1].name is missing: it must be a string");
  EXPECT_EQ(refusal_of("[1, [2], 3]", [](const Field& body) { return body.integers(0, 9); }),
            "[1] must be a whole number from 0 to 9, not [2]");
}

TEST(Field, ReadsNumbersAtTheirEdges) {
  const JsonDocument document("[20.0, 4000000000, -1, 18446744073709551617, 1e-999, 1e999]");
  const std::vector<Field> numbers = Field(document).items();
  EXPECT_EQ(numbers[0].integer(0, 20), 20);
  EXPECT_EQ(numbers[1].integer(0), std::numeric_limits<int>::max());
  EXPECT_THROW(static_cast<void>(numbers[1].integer(0, 20)), ApiError);
  EXPECT_EQ(numbers[2].wrapped_integer(), std::numeric_limits<uint64_t>::max());
  EXPECT_EQ(numbers[3].wrapped_integer(), 1U);
  EXPECT_EQ(numbers[4].number(0, 1), 0);
  EXPECT_THROW(static_cast<void>(numbers[5].integer(0)), ApiError);
}

TEST(JsonWriter, WritesTextOnOneLineThatReadsBack) {
  std::string text = "\u0085\u2028\u2029猫";
  for (int byte = 0; byte < 128; ++byte) text += static_cast<char>(byte);
  const std::string json = Json::object({{text, Json::list({text, Json::verbatim("{\r\n}")})}}).text();
  for (const char* line_end : {"\n", "\r", "\u0085", "\u2028", "\u2029"}) {
    EXPECT_EQ(json.find(line_end), std::string::npos);
  }
  EXPECT_EQ(nlohmann::json::parse(json).at(text).at(0).get<std::string>(), text);
}

TEST(JsonWriter, KeepsEveryBitOfALogProbability) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 20000; ++trial) {
    const auto bits = static_cast<uint32_t>(random());
    const auto value = std::bit_cast<float>(bits);
    if (!std::isfinite(value)) continue;
    ASSERT_EQ(std::bit_cast<uint32_t>(std::strtof(Json(value).text().c_str(), nullptr)), bits);
  }
  EXPECT_EQ(Json(0.0F).text(), "0.0");
  EXPECT_EQ(Json(std::nan("")).text(), "null");
}

}  // namespace
}  // namespace lockstep
