#pragma once

#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "base/numbers.h"
#include "checkpoint/model_files.h"
#include "checkpoint/settings/generation_defaults.h"
#include "checkpoint/settings/picture_settings.h"

namespace lockstep {

class Config;
class TensorStore;
struct CheckpointContents;
struct ModelPreview;

// A model's files, opened and checked but not loaded.
class Checkpoint {
 public:
  // `model` is a folder, a GGUF file, a hub name (OWNER/NAME[@REVISION][:FILE], downloaded if need be) or
  // synthetic:flash-next-fp4[,KEY=VALUE]... Throws an Error that names what is wrong.
  explicit Checkpoint(const std::string& model, const GivenFiles& given = {});
  // A model that is still on the hub. It can be surveyed, but not loaded.
  explicit Checkpoint(const ModelPreview& preview, const GivenFiles& given = {});
  // New weights for `loaded`, from which it takes the files of settings, the MTP layer and the tower that the folder
  // lacks.
  Checkpoint(const std::filesystem::path& folder, const Checkpoint& loaded);
  Checkpoint(const Checkpoint&) = delete;
  Checkpoint& operator=(const Checkpoint&) = delete;
  ~Checkpoint();

  // The folder's or the file's own name, or the hub or synthetic name as given.
  [[nodiscard]] const std::string& name() const;
  [[nodiscard]] bool is_gguf() const;
  // A hash of all that it takes from its files: every weight, the configs, the tokenizer and the templates. The first
  // call ever on a file of weights reads all of it. Call it after loading: it throws an Error that names a file which
  // has changed since it was opened.
  [[nodiscard]] std::string identity() const;
  // The same for what decides the logits of given tokens.
  [[nodiscard]] std::string weights_identity() const;
  // Empty unless it holds new weights for another.
  [[nodiscard]] const std::filesystem::path& update_folder() const { return update_folder_; }

  [[nodiscard]] const std::string& tokenizer_json() const;
  // As transformers reads it: with special_tokens_map.json, and the class that it takes for this kind of model.
  [[nodiscard]] const std::string& tokenizer_config_json() const;
  // The templates named `default` and `tool_use`. Each may be empty.
  [[nodiscard]] const std::string& chat_template() const;
  [[nodiscard]] const std::string& tool_template() const;

  // In place of both.
  void replace_template(std::string text);

  // Before the model is surveyed. 0 leaves its tower out.
  void limit_picture_rows(int most) { most_picture_rows_ = most; }
  // The most that a picture gets. 0 if the config has no tower, or that is left out.
  [[nodiscard]] int picture_rows() const;
  [[nodiscard]] SizeRules size_rules() const;

  [[nodiscard]] const GenerationDefaults& generation() const { return generation_; }
  // Those of generation_config.json (without it, of config.json), and tokenizer_config.json's eos_token.
  [[nodiscard]] const std::vector<Token>& stop_ids() const { return stop_ids_; }

  [[nodiscard]] const Config& config() const { return *config_; }
  [[nodiscard]] TensorStore& tensors();

 private:
  explicit Checkpoint(CheckpointContents contents);
  [[nodiscard]] std::string identity_with(std::initializer_list<const std::string*> texts) const;

  std::unique_ptr<CheckpointContents> contents_;
  std::unique_ptr<Config> config_;
  std::filesystem::path update_folder_;
  GenerationDefaults generation_;
  std::vector<Token> stop_ids_;
  int most_picture_rows_ = kUsualPictureRows;
};

}  // namespace lockstep
