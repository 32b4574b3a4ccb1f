// The keys that describe the tokenizer, the templates and the sampling defaults.
#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/text_file.h"
#include "checkpoint/gguf/settings.h"

namespace lockstep {
namespace {

enum TokenKind : int64_t { kOrdinaryToken = 1, kSpecialToken = 3, kAddedToken = 4, kFillerToken = 5 };

// The file only names how text is cut into words.
void add_word_steps(const GgufFile& file, nlohmann::json& tokenizer, nlohmann::json& settings) {
  constexpr const char* kLlamaPattern =
      R"((?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|)"
      R"(\s+(?!\S)|\s+)";
  const auto bytes_after = [&](const nlohmann::json& step, bool cuts) {
    const nlohmann::json bytes = {{"type", "ByteLevel"}, {"use_regex", cuts}};
    tokenizer["pre_tokenizer"] = {{"type", "Sequence"}, {"pretokenizers", {step, bytes}}};
  };
  const std::string_view name = file.text("tokenizer.ggml.pre", "");
  if (name == "qwen35" || name == "qwen2") {
    settings["tokenizer_class"] = name == "qwen2" ? "Qwen2Tokenizer" : "Qwen3_5Tokenizer";
  } else if (name == "gpt-2") {
    settings["tokenizer_class"] = "GPT2Tokenizer";
  } else if (name == "llama-bpe" || name == "llama3" || name == "llama-v3") {
    bytes_after({{"type", "Split"}, {"behavior", "Isolated"}, {"pattern", {{"Regex", kLlamaPattern}}}}, false);
    tokenizer["model"]["ignore_merges"] = true;
  } else if (name == "smollm") {
    bytes_after({{"type", "Digits"}, {"individual_digits", true}}, true);
  } else {
    file.refuse("tokenizer.ggml.pre", "qwen35, qwen2, llama-bpe, smollm or gpt-2");
  }
  if (file.integer("tokenizer.ggml.normalizer.nfc", 0) != 0) tokenizer["normalizer"] = {{"type", "NFC"}};
}

void add_tokens(const GgufFile& file, std::span<const std::string_view> tokens, nlohmann::json& tokenizer) {
  const std::vector<int64_t> kinds = file.integers("tokenizer.ggml.token_type");
  if (tokens.empty()) file.refuse("tokenizer.ggml.tokens", "a list of tokens");
  if (!kinds.empty() && kinds.size() != tokens.size()) file.refuse("tokenizer.ggml.token_type", "one for each token");
  nlohmann::json& words = tokenizer["model"]["vocab"] = nlohmann::json::object();
  for (size_t id = 0; id < tokens.size(); ++id) {
    const int64_t kind = kinds.empty() ? kOrdinaryToken : kinds[id];
    if (kind == kSpecialToken || kind == kAddedToken) {
      tokenizer["added_tokens"].push_back(
          {{"id", id}, {"content", tokens[id]}, {"special", kind == kSpecialToken}, {"normalized", false}});
    } else if (kind != kFillerToken) {
      words.emplace(tokens[id], id);
    }
  }
  tokenizer["model"]["merges"] = file.texts("tokenizer.ggml.merges");
}

// Nothing unless the key names a token.
std::optional<size_t> named_id(const GgufFile& file, std::string_view role, size_t tokens) {
  const int64_t id = file.integer(fmt::format("tokenizer.ggml.{}_token_id", role), -1);
  return id >= 0 && std::cmp_less(id, tokens) ? std::optional<size_t>(id) : std::nullopt;
}

void add_framing_tokens(const GgufFile& file, size_t tokens, nlohmann::json& tokenizer) {
  nlohmann::json& processor = tokenizer["post_processor"] = {{"type", "TemplateProcessing"}};
  const auto add = [&](const char* role, bool usually) {
    const std::optional<size_t> id = named_id(file, role, tokens);
    if (!id || file.integer(fmt::format("tokenizer.ggml.add_{}_token", role), usually ? 1 : 0) == 0) return;
    processor["single"].push_back({{"SpecialToken", {{"id", role}}}});
    processor["special_tokens"][role]["ids"] = {*id};
  };
  add("bos", tokenizer["model"].contains("ignore_merges"));
  processor["single"].push_back({{"Sequence", {{"id", "A"}}}});
  add("eos", false);
}

nlohmann::json gguf_generation(const GgufFile& file, std::span<const std::string_view> tokens) {
  nlohmann::json generation = {{"eos_token_id", nlohmann::json::array()}};
  nlohmann::json& stops = generation["eos_token_id"];
  const auto add_stop = [&](size_t id) {
    if (std::count(stops.begin(), stops.end(), id) == 0) stops.push_back(id);
  };
  for (const char* role : {"eos", "eot", "eom"}) {
    if (const std::optional<size_t> id = named_id(file, role, tokens.size())) add_stop(*id);
  }
  for (const char* text : {"<|endoftext|>", "<|end_of_text|>"}) {
    if (const auto found = std::ranges::find(tokens, text); found != tokens.end()) add_stop(found - tokens.begin());
  }
  for (const auto& [name, field] : {std::pair{"temp", "temperature"},
                                    {"top_p", "top_p"},
                                    {"min_p", "min_p"},
                                    {"penalty_repeat", "repetition_penalty"}}) {
    if (const std::string key = fmt::format("general.sampling.{}", name); file.has(key))
      generation[field] = file.number(key);
  }
  if (file.has("general.sampling.top_k")) generation["top_k"] = file.integer("general.sampling.top_k");
  return generation;
}

}  // namespace

void read_gguf_text(const GgufFile& file, CheckpointContents& contents) {
  if (file.text("tokenizer.ggml.model") != "gpt2") file.refuse("tokenizer.ggml.model", "gpt2, which is byte-level BPE");
  const std::vector<std::string_view> tokens = file.texts("tokenizer.ggml.tokens");
  nlohmann::json tokenizer = {{"model", {{"type", "BPE"}}}, {"added_tokens", nlohmann::json::array()}};
  nlohmann::json settings = nlohmann::json::object();
  add_word_steps(file, tokenizer, settings);
  add_tokens(file, tokens, tokenizer);
  add_framing_tokens(file, tokens.size(), tokenizer);
  for (const auto& [role, field] :
       {std::pair{"bos", "bos_token"}, {"eos", "eos_token"}, {"padding", "pad_token"}, {"unknown", "unk_token"}}) {
    if (const std::optional<size_t> id = named_id(file, role, tokens.size())) settings[field] = tokens[*id];
  }
  try {
    contents.tokenizer = tokenizer.dump();
    contents.tokenizer_config = settings.dump();
  } catch (const nlohmann::json::type_error&) {
    fail("{}: a token or a merge is not valid UTF-8", file.name());
  }
  contents.generation_config = gguf_generation(file, tokens).dump();
  const auto template_at = [&](const char* key) {
    return std::string(checked_text(file.text(key, ""), fmt::format("{}: {}", file.name(), key)));
  };
  contents.chat_template = template_at("tokenizer.chat_template");
  contents.tool_template = template_at("tokenizer.chat_template.tool_use");
}

}  // namespace lockstep
