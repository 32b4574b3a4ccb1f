#include "text/tokenizer/pre_tokenizer.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <pcre2.h>
#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "text/utf8.h"

namespace lockstep {
namespace {

constexpr size_t kMostSplitSteps = 64;  // each takes a level of the stack
constexpr std::string_view kByteLevelPattern =
    R"('s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+)";

// PCRE2's \s also matches U+180E; the reference means the White_Space property.
std::string with_unicode_spaces(std::string_view pattern) {
  std::string result;
  for (size_t i = 0; i < pattern.size(); ++i) {
    result += pattern[i];
    if (pattern[i] != '\\' || i + 1 == pattern.size()) continue;
    const char escaped = pattern[++i];
    if (escaped == 's' || escaped == 'S') {
      result += escaped == 's' ? "p{White_Space}" : "P{White_Space}";
    } else {
      result += escaped;
    }
  }
  return result;
}

std::string pcre2_reason(int code) {
  std::array<PCRE2_UCHAR, 256> reason{};
  pcre2_get_error_message(code, reason.data(), reason.size());
  return reinterpret_cast<const char*>(reason.data());
}

int combining_class(utf8proc_int32_t code) { return utf8proc_get_property(code)->combining_class; }

// Composes one stretch. utf8proc's own driver orders combining marks in quadratic time, so that is done here.
void append_composed(std::string& text, std::vector<utf8proc_int32_t>& codes) {
  const auto is_starter = [](utf8proc_int32_t code) { return combining_class(code) == 0; };
  for (auto run = codes.begin(); run != codes.end();) {
    run = std::find_if_not(run, codes.end(), is_starter);
    const auto end = std::find_if(run, codes.end(), is_starter);
    std::stable_sort(run, end, [](auto a, auto b) { return combining_class(a) < combining_class(b); });
    run = end;
  }
  const auto options = static_cast<utf8proc_option_t>(UTF8PROC_COMPOSE | UTF8PROC_STABLE);
  codes.resize(utf8proc_normalize_utf32(codes.data(), std::ssize(codes), options));
  for (const utf8proc_int32_t code : codes) append_utf8(text, code);
  codes.clear();
}

}  // namespace

std::string normalize_nfc(std::string_view text) {
  // Nothing below U+0300 changes.
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0xCC; })) return std::string(text);

  constexpr char32_t kHangulTrailingBase = 0x11A7;  // composes with nothing, but utf8proc lets a syllable swallow it
  std::string result;
  std::vector<utf8proc_int32_t> codes;
  while (!text.empty()) {
    const Utf8Character character = first_character(text);
    text.remove_prefix(character.size_bytes);
    if (character.code == kHangulTrailingBase) append_composed(result, codes);
    std::array<utf8proc_int32_t, 8> parts{};  // a canonical decomposition has at most 4
    const auto count = utf8proc_decompose_char(static_cast<utf8proc_int32_t>(character.code), parts.data(),
                                               parts.size(), UTF8PROC_DECOMPOSE, nullptr);
    codes.insert(codes.end(), parts.begin(), parts.begin() + count);
  }
  append_composed(result, codes);
  return result;
}

// Cuts text into a pattern's matches and the gaps between them.
class PreTokenizer::Step {
 public:
  Step(std::string_view pattern, uint32_t options, bool keeps_gaps) : keeps_gaps_(keeps_gaps) {
    int error = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(reinterpret_cast<PCRE2_SPTR>(pattern.data()), pattern.size(), PCRE2_UTF | options, &error,
                              &offset, nullptr));
    if (!code_) fail("pre_tokenizer's pattern {} does not compile: {}", pattern, pcre2_reason(error));
    pcre2_jit_compile(code_.get(), PCRE2_JIT_COMPLETE);  // where that fails, the interpreter runs
    pcre2_set_match_limit(context_.get(), std::numeric_limits<uint32_t>::max());
  }

  static std::unique_ptr<Step> regex(std::string_view pattern, bool keeps_gaps = true) {
    // \C could cut a character in two, and the next step does not check its text.
    constexpr uint32_t kOptions = PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C;
    return std::make_unique<Step>(with_unicode_spaces(pattern), kOptions, keeps_gaps);
  }

  void split(std::string_view text, const WordSink& take) const {
    const Owner<pcre2_match_data> match(pcre2_match_data_create(1, nullptr), pcre2_match_data_free);
    const PCRE2_SIZE* span = pcre2_get_ovector_pointer(match.get());
    size_t done = 0;
    while (done < text.size() && search(text, done, *match)) {
      if (keeps_gaps_ && span[0] > done) take(text.substr(done, span[0] - done));
      take(text.substr(span[0], span[1] - span[0]));
      done = span[1];
    }
    if (keeps_gaps_ && done < text.size()) take(text.substr(done));
  }

 private:
  template <typename T>
  using Owner = std::unique_ptr<T, void (*)(T*)>;

  bool search(std::string_view text, size_t start, pcre2_match_data& match) const {
    const auto attempt = [&](uint32_t options) {
      // PCRE2 would otherwise check the rest of the text again at each word.
      return pcre2_match(code_.get(), reinterpret_cast<PCRE2_SPTR>(text.data()), text.size(), start,
                         PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY | options, &match, context_.get());
    };
    int result = attempt(0);
    if (result == PCRE2_ERROR_JIT_STACKLIMIT) result = attempt(PCRE2_NO_JIT);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH)
      fail("the text cannot be cut into words: {}", pcre2_reason(result));
    return result >= 0;
  }

  Owner<pcre2_code> code_{nullptr, pcre2_code_free};
  Owner<pcre2_match_context> context_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
  bool keeps_gaps_;
};

PreTokenizer::PreTokenizer(const nlohmann::json& description) {
  if (!description.is_null()) add_steps(description);
  if (!byte_level_) fail("pre_tokenizer has no ByteLevel step: only byte-level BPE is served");
}

PreTokenizer::~PreTokenizer() = default;

void PreTokenizer::add_steps(const nlohmann::json& description) {
  const std::string type = description.at("type");
  if (byte_level_) fail("pre_tokenizer {} after ByteLevel is not served", type);
  if (steps_.size() == kMostSplitSteps) fail("pre_tokenizer has more than {} steps", kMostSplitSteps);
  if (type == "Sequence") {
    for (const nlohmann::json& step : description.at("pretokenizers")) add_steps(step);
  } else if (type == "ByteLevel") {
    if (description.value("add_prefix_space", false)) fail("pre_tokenizer's add_prefix_space is not served");
    if (description.value("use_regex", true)) steps_.push_back(Step::regex(kByteLevelPattern));
    byte_level_ = true;
  } else if (type == "Digits") {
    steps_.push_back(Step::regex(description.value("individual_digits", false) ? R"(\p{N})" : R"(\p{N}+)"));
  } else if (type == "Split") {
    const std::string behavior = description.at("behavior");
    const bool keeps_gaps = behavior == "Isolated";
    if (!keeps_gaps && (behavior != "Removed" || !description.value("invert", false))) {
      fail("pre_tokenizer Split with the behavior {} is not served", behavior);
    }
    const nlohmann::json& pattern = description.at("pattern");
    steps_.push_back(pattern.contains("Regex")
                         ? Step::regex(pattern.at("Regex").get<std::string>(), keeps_gaps)
                         : std::make_unique<Step>(pattern.at("String").get<std::string>(), PCRE2_LITERAL, keeps_gaps));
  } else {
    fail("pre_tokenizer {} is not served", type);
  }
}

void PreTokenizer::split_from(size_t step, std::string_view text, const WordSink& take) const {
  if (step == steps_.size()) {
    take(text);
  } else {
    steps_[step]->split(text, [&](std::string_view piece) { split_from(step + 1, piece, take); });
  }
}

}  // namespace lockstep
