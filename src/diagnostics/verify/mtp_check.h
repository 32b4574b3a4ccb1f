// The head's batched passes, against each lane drafting alone.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/model.h"

namespace lockstep {

struct HeadShape {
  enum class Draws { kGreedy, kSampled, kMixed };

  int lanes = 0;
  Draws draws = Draws::kGreedy;
  int depth = 0;
  float confidence = 0;

  [[nodiscard]] std::string name() const;
};

std::vector<HeadShape> head_shapes();

struct HeadResult {
  std::string difference;  // empty if logits, drafts, probabilities and the confidence stop are all equal
  int drafts = 0;
  int stopped_chains = 0;  // by the confidence stop
};

// Each lane has its own prompt length, seed and window, and drafts twice: after its prompt and after that window.
class HeadCheck {
 public:
  // The model must have a head.
  HeadCheck(Backend& ops, Model& model);
  HeadCheck(const HeadCheck&) = delete;
  HeadCheck& operator=(const HeadCheck&) = delete;
  ~HeadCheck();

  // `planted` is the control: in a batch, the second lane's chain starts from the first lane's row.
  HeadResult run(const HeadShape& shape, bool planted = false);

 private:
  class Rig;
  std::unique_ptr<Rig> rig_;
};

}  // namespace lockstep
