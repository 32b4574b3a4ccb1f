#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/numbers.h"

namespace lockstep {

class Config;

// What generation_config.json recommends. `do_sample: false` reads as a temperature of 0.
struct GenerationDefaults {
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<int> top_k;
  std::optional<double> repetition_penalty;
  std::optional<double> frequency_penalty;
  std::optional<double> presence_penalty;
  std::optional<int> max_new_tokens;
  int min_new_tokens = 0;
  std::vector<std::string> stop_strings;
  // suppress_tokens, as minus infinity; and the single tokens of bad_words_ids and sequence_bias.
  std::map<Token, float> biases;
  std::vector<std::string> unserved;  // the keys that would change a reply of transformers, and do not change ours

  bool operator==(const GenerationDefaults&) const = default;
};

// Throws an Error that names the key whose value is of the wrong kind.
GenerationDefaults read_generation_defaults(const Config& config, int vocabulary);

}  // namespace lockstep
