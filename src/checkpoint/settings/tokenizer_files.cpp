#include "checkpoint/settings/tokenizer_files.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/config.h"

namespace lockstep {
namespace {

struct FamilyTokenizer {
  std::string_view model_type;
  const char* tokenizer_class;
  bool overrules_files;  // its releases are known to name another class
};

constexpr std::array<FamilyTokenizer, 7> kFamilyTokenizers = {{{"qwen4_exp", "Qwen3_5Tokenizer", true},
                                                               {"qwen3_8_flash_next", "Qwen3_5Tokenizer", true},
                                                               {"qwen3_8_flash_next_text", "Qwen3_5Tokenizer", true},
                                                               {"qwen3_5", "Qwen3_5Tokenizer", true},
                                                               {"qwen3_5_moe", "Qwen3_5Tokenizer", true},
                                                               {"qwen3_5_moe_text", "Qwen3_5Tokenizer", true},
                                                               {"qwen3_5_text", "Qwen3_5Tokenizer", false}}};

std::string tokenizer_class_of(const Config& model, const Config& tokenizer) {
  std::string named = tokenizer.text("tokenizer_class", "");
  if (named.empty()) named = model.text("tokenizer_class", "");
  if (named.ends_with("Fast")) named.resize(named.size() - 4);
  const std::string type = model.text("model_type", "");
  const auto* family = std::ranges::find(kFamilyTokenizers, type, &FamilyTokenizer::model_type);
  if (family == kFamilyTokenizers.end()) return named.empty() && type == "qwen3" ? "Qwen2Tokenizer" : named;
  return named.empty() || (family->overrules_files && !tokenizer.has("auto_map")) ? family->tokenizer_class : named;
}

void add_default_tokens(nlohmann::json& settings) {
  const std::string name = settings["tokenizer_class"];
  const bool is_qwen = name == "Qwen2Tokenizer" || name == "Qwen3_5Tokenizer";
  if (!is_qwen && name != "GPT2Tokenizer") return;
  for (const char* key : {"unk_token", "eos_token", is_qwen ? "pad_token" : "bos_token"}) {
    settings.emplace(key, "<|endoftext|>");
  }
}

// The library recurses as it copies or prints a value.
void expect_shallow(const nlohmann::json& value, std::string_view file, int depth = 0) {
  constexpr int kMostDepth = 64;
  if (!value.is_structured()) return;
  if (depth == kMostDepth) fail("{}: it is nested more than {} deep", file, kMostDepth);
  for (const nlohmann::json& item : value) expect_shallow(item, file, depth + 1);
}

std::string resolved_settings(const std::filesystem::path& folder, const Config& model, const Config& tokenizer) {
  constexpr const char* kOlderFile = "special_tokens_map.json";
  expect_shallow(tokenizer.json(), "tokenizer_config.json");
  nlohmann::json settings = tokenizer.json();
  if (!tokenizer.has("added_tokens_decoder")) {
    const nlohmann::json older =
        parse_json_object(read_text_if_present(folder / kOlderFile).value_or("{}"), kOlderFile);
    expect_shallow(older, kOlderFile);
    settings.update(older);
  }
  settings["tokenizer_class"] = tokenizer_class_of(model, tokenizer);
  add_default_tokens(settings);
  return settings.dump();
}

// A config holds one template, or named ones as a list or as an object.
std::string named_template(const Config& config, const std::string& name) {
  constexpr const char* kKey = "chat_template";
  if (!config.has(kKey)) return "";
  if (config.json()[kKey].is_object()) return config.section(kKey).text(name, "");
  if (!config.json()[kKey].is_array()) return name == "default" ? config.text(kKey) : "";
  std::string found;
  for (const Config& entry : config.sections(kKey)) {
    if (entry.text("name") == name) found = entry.text("template");
  }
  return found;
}

void read_templates(const std::filesystem::path& folder, const Config& tokenizer, CheckpointContents& contents) {
  const auto read = [&](const char* file) { return read_text_if_present(folder / file).value_or(""); };
  std::string& usual = contents.chat_template;
  usual = read(kDefaultTemplateFile);
  if (trim_space(usual).empty()) usual = read("chat_template.jinja");
  contents.tool_template = read(kToolTemplateFile);
  // Files take the place of all the config's templates.
  if (!trim_space(usual).empty()) return;
  usual = named_template(tokenizer, "default");
  if (contents.tool_template.empty()) contents.tool_template = named_template(tokenizer, "tool_use");
  // Where a multimodal release keeps its processor's.
  if (const std::string older = usual.empty() ? read("chat_template.json") : ""; !older.empty()) {
    usual = named_template(Config(older, "chat_template.json"), "default");
  }
}

}  // namespace

void read_tokenizer_files(const std::filesystem::path& folder, CheckpointContents& contents) {
  contents.tokenizer = read_text(folder / "tokenizer.json");
  const Config tokenizer(read_text_if_present(folder / "tokenizer_config.json").value_or("{}"),
                         "tokenizer_config.json");
  contents.tokenizer_config = resolved_settings(folder, Config(contents.config, "config.json"), tokenizer);
  read_templates(folder, tokenizer, contents);
}

}  // namespace lockstep
