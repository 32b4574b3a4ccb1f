#include "text/jinja/lexer.h"

#include <algorithm>
#include <charconv>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep::jinja {
namespace {

bool is_digit(char byte) { return byte >= '0' && byte <= '9'; }

// Every kind of line break becomes \n, and the last one is dropped.
std::string with_plain_line_breaks(std::string_view source) {
  std::string text;
  for (size_t i = 0; i < source.size(); ++i) {
    if (!source.substr(i).starts_with("\r\n")) text += source[i] == '\r' ? '\n' : source[i];
  }
  if (text.ends_with('\n')) text.pop_back();
  return text;
}

class Lexer {
 public:
  explicit Lexer(std::string_view source) : source_(with_plain_line_breaks(source)), rest_(source_) {}

  std::vector<Lexeme> run() {
    while (!rest_.empty()) {
      size_t open = rest_.find('{');
      while (open != std::string_view::npos && !is_one_of(at(open + 1), "{%#")) open = rest_.find('{', open + 1);
      read_data(std::min(open, rest_.size()));
      if (!rest_.empty()) read_tag();
    }
    add(Lexeme::Kind::kEnd, "the end of the template");
    return std::move(lexemes_);
  }

 private:
  static bool is_one_of(char byte, std::string_view bytes) { return bytes.find(byte) != std::string_view::npos; }
  [[nodiscard]] char at(size_t index) const { return index < rest_.size() ? rest_[index] : '\0'; }
  void add(Lexeme::Kind kind, std::string_view text) { lexemes_.push_back({kind, std::string(text), line_}); }

  std::string_view take(size_t size) {
    const std::string_view taken = rest_.substr(0, size);
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    rest_.remove_prefix(taken.size());
    return taken;
  }

  void skip_spaces() { take(rest_.size() - trim_start(rest_).size()); }

  // Reads the text before the tag that starts at `size`.
  void read_data(size_t size) {
    const bool starts_line = rest_.size() == source_.size() || source_[source_.size() - rest_.size() - 1] == '\n';
    std::string_view data = take(size);
    if (at(2) == '-') {
      data = trim_end(data);
    } else if (is_one_of(at(1), "%#") && at(2) != '+') {
      const size_t line_start = data.rfind('\n') + 1;
      if ((line_start > 0 || starts_line) && trim(data.substr(line_start)).empty()) data = data.substr(0, line_start);
    }
    if (!data.empty()) add(Lexeme::Kind::kData, data);
  }

  // The size of `{% word %}` at `start`, less its last two characters and any sign before them; 0 if it is not there.
  [[nodiscard]] size_t bare_tag_size(size_t start, std::string_view word) const {
    std::string_view tag = trim_start(rest_.substr(start + (is_one_of(at(start + 2), "+-") ? 3 : 2)));
    if (at(start + 1) != '%' || !tag.starts_with(word)) return 0;
    tag = trim_start(tag.substr(word.size()));
    const size_t end = rest_.size() - tag.size();
    return closes_at(end, "%}") ? end - start : 0;
  }

  [[nodiscard]] bool closes_at(size_t index, std::string_view closer) const {
    const bool has_sign = at(index) == '-' || (at(index) == '+' && closer != "}}");
    return rest_.substr(index + (has_sign ? 1 : 0)).starts_with(closer);
  }

  void close_tag(bool trims_line_break) {
    const char sign = at(0);
    take(is_one_of(sign, "+-") ? 3 : 2);
    if (sign == '-') skip_spaces();
    if (trims_line_break && sign != '+' && at(0) == '\n') take(1);
  }

  void read_tag() {
    if (const size_t size = bare_tag_size(0, "raw")) return read_raw(size);
    const std::string_view opener = take(2);
    if (is_one_of(at(0), "+-")) take(1);
    if (opener == "{#") {
      const size_t end = rest_.find("#}");
      if (end == std::string_view::npos) fail("line {}: a comment is not closed", line_);
      take(end > 0 && is_one_of(at(end - 1), "+-") ? end - 1 : end);
      return close_tag(true);
    }
    add(Lexeme::Kind::kSymbol, opener);
    const std::string_view closer = opener == "{{" ? "}}" : "%}";
    open_braces_ = 0;
    for (skip_spaces(); open_braces_ > 0 || !closes_at(0, closer); skip_spaces()) {
      if (rest_.empty()) fail("line {}: expected {}, found the end of the template", line_, closer);
      read_lexeme();
    }
    add(Lexeme::Kind::kSymbol, closer);
    close_tag(closer == "%}");
  }

  void read_raw(size_t opener_size) {
    take(opener_size);
    close_tag(false);
    size_t end = rest_.find("{%");
    while (end != std::string_view::npos && bare_tag_size(end, "endraw") == 0) end = rest_.find("{%", end + 1);
    if (end == std::string_view::npos) fail("line {}: raw has no endraw", line_);
    read_data(end);
    take(bare_tag_size(0, "endraw"));
    close_tag(true);
  }

  void read_lexeme() {
    if (is_one_of(at(0), "\"'")) return read_string();
    if (is_digit(at(0))) return read_number();
    size_t size = 1;
    if (is_name_start(at(0))) {
      while (is_name_start(at(size)) || is_digit(at(size))) ++size;
    } else if ((is_one_of(at(0), "=!<>") && at(1) == '=') || (is_one_of(at(0), "*/") && at(1) == at(0))) {
      size = 2;
    } else if (is_one_of(at(0), "{}")) {
      open_braces_ += at(0) == '{' ? 1 : -1;
    }
    add(Lexeme::Kind::kSymbol, take(size));
  }

  void read_number() {
    const auto past_digits = [&](size_t index) {
      while (is_digit(at(index)) || at(index) == '_') ++index;
      return index;
    };
    size_t size = past_digits(0);
    if (lexemes_.back().text != ".") {  // items.0.1 is two subscripts
      if (at(size) == '.' && is_digit(at(size + 1))) size = past_digits(size + 1);
      const size_t exponent = size + (is_one_of(at(size + 1), "+-") ? 2 : 1);
      if (is_one_of(at(size), "eE") && is_digit(at(exponent))) size = past_digits(exponent);
    }
    add(Lexeme::Kind::kNumber, take(size));
    std::erase(lexemes_.back().text, '_');
  }

  void read_string() {
    const char quote = take(1)[0];
    std::string text;
    while (at(0) != quote) {
      if (rest_.empty()) fail("line {}: a string is not closed", line_);
      const char byte = take(1)[0];
      if (byte == '\\') {
        read_escape(text);
      } else {
        text += byte;
      }
    }
    take(1);
    add(Lexeme::Kind::kString, text);
  }

  void read_escape(std::string& text) {
    if (const size_t named = std::string_view("\\'\"abfnrtv\n").find(at(0)); named != std::string_view::npos) {
      if (take(1) != "\n") text += "\\'\"\a\b\f\n\r\t\v"[named];
      return;
    }
    const size_t hex = std::string_view("xuU").find(at(0));
    if (hex == std::string_view::npos && (at(0) < '0' || at(0) > '7')) {
      text += '\\';
      return;
    }
    const bool octal = hex == std::string_view::npos;
    if (!octal) take(1);
    const std::string_view digits = rest_.substr(0, octal ? 3 : size_t{2} << hex);
    uint32_t code = 0;
    const char* end = std::from_chars(digits.begin(), digits.end(), code, octal ? 8 : 16).ptr;
    const bool is_character = code <= 0x10FFFF && (code < 0xD800 || code > 0xDFFF);
    if ((!octal && end != digits.end()) || !is_character) fail("line {}: a string has a broken escape", line_);
    take(end - digits.begin());
    append_utf8(text, code);
  }

  std::string source_;
  std::string_view rest_;
  std::vector<Lexeme> lexemes_;
  int line_ = 1;
  int open_braces_ = 0;
};

}  // namespace

bool is_name_start(char byte) { return (byte >= 'a' && byte <= 'z') || (byte >= 'A' && byte <= 'Z') || byte == '_'; }

std::vector<Lexeme> read_lexemes(std::string_view source) { return Lexer(source).run(); }

}  // namespace lockstep::jinja
