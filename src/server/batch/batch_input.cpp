#include "server/batch/batch_input.h"

#include <algorithm>
#include <cerrno>
#include <fstream>
#include <iostream>
#include <system_error>
#include <unordered_map>

#include "base/fingerprint.h"
#include "base/text_file.h"
#include "server/api/api_error.h"
#include "server/json/field.h"
#include "server/json/json_writer.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

// The first 63 bits of its SHA-256.
uint64_t seed_of_custom_id(const std::string& custom_id) {
  return std::stoull(sha256_hex(custom_id).substr(0, 16), nullptr, 16) >> 1;
}

// Below the top, the order of keys can reach the prompt.
void append_canonical(const Field& field, bool at_top, std::string& text) {
  if (field.is_object()) {
    auto members = field.members();
    if (at_top) std::ranges::stable_sort(members, {}, [](const auto& member) { return member.first; });
    text += '{';
    for (const auto& [key, value] : members) {
      text += Json(key).text();
      append_canonical(value, false, text);
    }
    text += '}';
  } else if (field.is_list()) {
    text += '[';
    for (const Field& item : field.items()) append_canonical(item, false, text);
    text += ']';
  } else {
    text += field.is_text() ? Json(field.text()).text() : field.json();
  }
  text += ',';
}

// Throws an ApiError if the line is not a request. Its custom_id is set as soon as it is known.
void study_line(BatchLine& line) {
  const std::string text = valid_utf8(line.text);
  line.is_text = text == line.text;
  const JsonDocument document(text);
  const Field fields(document);
  line.custom_id = fields.require_object()["custom_id"].text();
  if (line.custom_id.empty()) fields["custom_id"].expected("a string that is not empty");
  if (fields["method"].text_or("POST") != "POST") fields["method"].expected("POST");
  std::string canonical = Json(fields["url"].text()).text();
  append_canonical(fields["body"].require_object(), true, canonical);
  line.digest = sha256_hex(canonical);
}

// Each goes to the first line that can use it, or else to the first that names it.
void share_out_custom_ids(std::vector<BatchLine>& lines) {
  std::unordered_map<std::string, size_t> owners;
  for (const bool requests : {true, false}) {
    for (BatchLine& line : lines) {
      if (line.custom_id.empty() || line.problem.empty() != requests) continue;
      const auto [owner, is_first] = owners.emplace(line.custom_id, line.number);
      if (is_first) continue;
      if (requests)
        line.problem = fmt::format("custom_id {} is already used on line {}", line.custom_id, owner->second);
      line.custom_id.clear();
    }
  }
}

}  // namespace

HttpRequest BatchLine::request() const {
  const JsonDocument document(text);
  const Field fields(document);
  return {.method = "POST",
          .path = fields["url"].text(),
          .body = fields["body"].json(),
          .default_seed = seed_of_custom_id(custom_id)};
}

std::vector<BatchLine> read_batch_lines(const std::string& path) {
  std::ifstream file;
  if (path != "-") file.open(path, std::ios::binary);
  std::istream& input = path == "-" ? std::cin : file;
  const std::string name = path == "-" ? "standard input" : path;
  std::vector<BatchLine> lines;
  size_t number = 0;
  for (std::string text; std::getline(input, text);) {
    // A file that is no text at all is refused whole, and any other line by line.
    if (++number == 1 && text.find('\0') != std::string::npos) checked_text(text, name);
    BatchLine line{.number = number, .text = std::string(trim(without_byte_order_mark(text)))};
    if (line.text.empty()) continue;
    try {
      study_line(line);
    } catch (const ApiError& error) {
      line.problem = error.what();
    }
    if (!line.is_text) line.problem = "the line is not UTF-8: save the file as UTF-8";
    lines.push_back(std::move(line));
  }
  if (!input.eof()) fail("cannot read {}: {}", name, std::generic_category().message(errno));
  share_out_custom_ids(lines);
  for (BatchLine& line : lines) {
    const std::string place = line.problem.empty() ? "" : std::to_string(line.number);
    line.id = "batch_req_" + sha256_hex(place + line.text).substr(0, 24);
  }
  return lines;
}

}  // namespace lockstep
