#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/numbers.h"

namespace lockstep {

class Config;
class TensorStore;
struct CheckpointContents;
struct ModelPreview;

// What generation_config.json recommends. `do_sample: false` reads as a temperature of 0.
struct GenerationDefaults {
  std::optional<double> temperature;
  std::optional<double> top_p;
  std::optional<double> min_p;
  std::optional<int> top_k;
  std::optional<double> repetition_penalty;
};

// A model's files, opened and checked but not loaded.
class Checkpoint {
 public:
  // `model` is a folder, a hub name (OWNER/NAME[@REVISION], downloaded if need be) or
  // synthetic:flash-next-fp4[,KEY=VALUE]... Throws an Error that names what is wrong.
  explicit Checkpoint(const std::string& model);
  // A model that is still on the hub. It can be surveyed, but not loaded.
  explicit Checkpoint(const ModelPreview& preview);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint();

  // The folder's own name, or the hub or synthetic name as given.
  [[nodiscard]] const std::string& name() const;
  // A hash of the config, the tokenizer, each tensor's name, type and shape, and samples of the weights.
  [[nodiscard]] uint64_t identity() const { return identity_; }

  // The contents of files, less any byte-order mark.
  [[nodiscard]] const std::string& tokenizer_json() const;
  [[nodiscard]] const std::string& tokenizer_config_json() const;  // "{}" if there is none
  // chat_template.jinja, else the default template of tokenizer_config.json, else empty.
  [[nodiscard]] const std::string& chat_template() const;

  [[nodiscard]] const GenerationDefaults& generation() const { return generation_; }
  // Those of generation_config.json (without it, of config.json), and tokenizer_config.json's eos_token.
  [[nodiscard]] const std::vector<Token>& stop_ids() const { return stop_ids_; }

  [[nodiscard]] const Config& config() const { return *config_; }
  [[nodiscard]] TensorStore& tensors();

 private:
  explicit Checkpoint(CheckpointContents contents);

  std::unique_ptr<CheckpointContents> contents_;
  std::unique_ptr<Config> config_;
  GenerationDefaults generation_;
  std::vector<Token> stop_ids_;
  uint64_t identity_ = 0;
};

}  // namespace lockstep
