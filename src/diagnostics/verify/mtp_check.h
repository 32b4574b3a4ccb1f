// The MTP layer's batched passes, against each lane drafting alone.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "models/model.h"

namespace lockstep {

struct MtpShape {
  enum class Draws { kGreedy, kSampled, kMixed };

  int lanes = 0;
  Draws draws = Draws::kGreedy;
  int depth = 0;
  float confidence = 0;

  [[nodiscard]] std::string name() const;
};

std::vector<MtpShape> mtp_shapes();

struct MtpResult {
  std::string difference;  // empty if logits, drafts, probabilities and the confidence stop are all equal
  int drafts = 0;
  int stopped_chains = 0;  // by the confidence stop
};

// Each lane has its own prompt length, seed and window, and drafts twice: after its prompt and after that window.
class MtpCheck {
 public:
  // The model must have an MTP layer.
  MtpCheck(Backend& backend, Model& model);
  MtpCheck(const MtpCheck&) = delete;
  MtpCheck& operator=(const MtpCheck&) = delete;
  ~MtpCheck();

  // `planted` is the control: in a batch, the second lane's chain starts from the first lane's row.
  MtpResult run(const MtpShape& shape, bool planted = false);

 private:
  class Rig;
  std::unique_ptr<Rig> rig_;
};

}  // namespace lockstep
