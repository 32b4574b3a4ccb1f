// What happens to text before BPE: normalization, and the cut into words.
#pragma once

#include <functional>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

// Unicode's normalization form C of valid UTF-8.
std::string normalize_nfc(std::string_view text);

// The `pre_tokenizer` of tokenizer.json: steps that each cut the pieces of the step before.
class PreTokenizer {
 public:
  using WordSink = std::function<void(std::string_view)>;

  explicit PreTokenizer(const nlohmann::json& description);
  PreTokenizer(const PreTokenizer&) = delete;
  PreTokenizer& operator=(const PreTokenizer&) = delete;
  ~PreTokenizer();

  // `text` is valid UTF-8.
  void split(std::string_view text, const WordSink& take) const { split_from(0, text, take); }

 private:
  class Step;

  void add_steps(const nlohmann::json& description);
  void split_from(size_t step, std::string_view text, const WordSink& take) const;

  std::vector<std::unique_ptr<Step>> steps_;
  bool byte_level_ = false;
};

}  // namespace lockstep
