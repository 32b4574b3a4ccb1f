#include "checkpoint/settings/generation_defaults.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "checkpoint/config.h"

namespace lockstep {
namespace {

constexpr float kSuppressed = -std::numeric_limits<float>::infinity();

void read_sampling_defaults(const Config& config, GenerationDefaults& defaults) {
  const auto within = [&](const char* key, double least, double most) -> std::optional<double> {
    if (!config.has(key)) return std::nullopt;
    const double value = config.number(key);
    if (value < least || value > most) config.refuse(key, fmt::format("a number from {} to {}", least, most));
    return value;
  };
  defaults.temperature = config.flag("do_sample", true) ? within("temperature", 0, 100) : 0.0;
  defaults.top_p = within("top_p", 0, 1);
  defaults.min_p = within("min_p", 0, 1);
  if (config.has("top_k")) defaults.top_k = std::max(config.integer("top_k"), 0);
  if (config.has("repetition_penalty")) defaults.repetition_penalty = config.positive("repetition_penalty");
  defaults.frequency_penalty = within("frequency_penalty", -2, 2);
  defaults.presence_penalty = within("presence_penalty", -2, 2);
}

// bad_words_ids is a list of sequences of tokens, and sequence_bias a list of a sequence and its bias.
void read_sequences(const Config& config, const char* key, bool has_biases, GenerationDefaults& defaults) {
  if (!config.has(key)) return;
  bool is_served = true;
  for (const nlohmann::json& entry : config.json()[key]) {
    const bool is_pair = entry.is_array() && entry.size() == 2 && entry[1].is_number();
    const nlohmann::json& tokens = has_biases && is_pair ? entry[0] : entry;
    const bool is_one_token = (is_pair || !has_biases) && tokens.is_array() && tokens.size() == 1 &&
                              tokens[0].is_number_unsigned() && tokens[0] <= std::numeric_limits<Token>::max();
    is_served = is_served && is_one_token;
    if (!is_one_token) continue;
    defaults.biases[tokens[0].get<Token>()] =
        has_biases ? static_cast<float>(std::clamp(entry[1].get<double>(), -1e6, 1e6)) : kSuppressed;
  }
  if (!is_served) defaults.unserved.emplace_back(key);
}

void note_unserved(const Config& config, GenerationDefaults& defaults) {
  for (const char* key : {"num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"}) {
    if (config.has(key) && config.json()[key] != 1) defaults.unserved.emplace_back(key);
  }
  for (const char* key : {"no_repeat_ngram_size", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "top_h",
                          "min_length", "forced_bos_token_id", "forced_eos_token_id", "begin_suppress_tokens",
                          "exponential_decay_length_penalty", "watermarking_config"}) {
    if (config.has(key) && config.json()[key] != 0 && !config.json()[key].empty()) defaults.unserved.emplace_back(key);
  }
}

}  // namespace

GenerationDefaults read_generation_defaults(const Config& config, int vocabulary) {
  GenerationDefaults defaults;
  read_sampling_defaults(config, defaults);
  if (config.has("max_new_tokens")) {
    defaults.max_new_tokens = config.count("max_new_tokens", {}, std::numeric_limits<int>::max());
  }
  defaults.min_new_tokens = std::max(config.integer("min_new_tokens", 0), 0);
  defaults.stop_strings = config.texts("stop_strings");
  std::erase(defaults.stop_strings, "");
  read_sequences(config, "sequence_bias", true, defaults);
  read_sequences(config, "bad_words_ids", false, defaults);
  for (const Token token : config.integers("suppress_tokens")) defaults.biases[token] = kSuppressed;
  // An id outside the vocabulary is never drawn.
  std::erase_if(defaults.biases, [&](const auto& bias) { return bias.first < 0 || bias.first >= vocabulary; });
  note_unserved(config, defaults);
  return defaults;
}

}  // namespace lockstep
