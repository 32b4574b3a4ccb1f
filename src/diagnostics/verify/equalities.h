#pragma once

#include <functional>
#include <string>
#include <vector>

#include "engine/engine.h"

namespace lockstep {

enum class Verdict { kEqual, kUnverified, kDiffers };

const char* verdict_word(Verdict verdict);

struct EqualityRow {
  std::string name;
  Verdict verdict = Verdict::kEqual;
  std::string detail;  // what was exercised, why it was not, or where the difference begins
};

struct VerifyOptions {
  int long_prompt = 0;                           // the tokens of one more prompt; 0 for none
  std::function<void(const std::string&)> note;  // told of the prompts, and of a trace, as each begins
  std::function<void(const EqualityRow&)> show;  // told of each row as it is done
  // Destroys the model and loads it again. Without this, no expert cache is checked.
  std::function<Model&(const ExpertPlacer&)> reload;
  // With several ranks: destroys the model, and loads it whole on this rank's own backend.
  std::function<std::pair<Backend&, Model&>()> reload_alone;
};

// Checks the equalities through an engine of its own, greedy and sampled, on short prompts and on one past the
// indexer's budget. A difference is run again op by op, to find where it begins. Throws an Error if a request fails.
std::vector<EqualityRow> verify_equalities(Backend& backend, Model& model, const EngineOptions& engine_options,
                                           const VerifyOptions& options);

}  // namespace lockstep
