// What the ops that draw tokens read and write. Every pointer is into the backend's memory.
#pragma once

#include <cstdint>

#include "ops/batch.h"

namespace lockstep {

inline constexpr int kMaxTopLogprobs = 20;
inline constexpr int kMaxDrafts = 31;  // in one window

struct SamplingSettings {
  double temperature = 1;
  double top_p = 1;
  double min_p = 0;
  uint64_t seed = 0;
  int32_t top_k = 0;
  float repetition_penalty = 1;
  float frequency_penalty = 0;
  float presence_penalty = 0;
};

inline constexpr int kMostScreenedRows = 16;

// How many of a row's best scores decide its draw, where that is few. A race of the whole row is decided by the one
// best sum of logit and noise. 0: the draw needs the whole softmax, or is unusual.
LOCKSTEP_HOST_DEVICE inline int deciding_ranks(const SamplingSettings& settings) {
  constexpr int kMostRanks = 64;
  constexpr double kHottestRace = 16;
  if (!(settings.repetition_penalty > 0)) return 0;
  if (settings.temperature <= 0) return 1;
  if (settings.top_k > 0) return settings.top_k <= kMostRanks ? settings.top_k : 0;
  return settings.top_p >= 1 && settings.min_p <= 0 && settings.temperature <= kHottestRace ? 1 : 0;
}

// What sets one token's logit apart. A lane's list is sorted by token, and when a penalty is on it also names the
// window's drafts, so that the sampler can count them row by row.
struct Adjustment {
  Token token = 0;
  float bias = 0;
  int32_t reply_count = 0;  // before the window's drafts
  int32_t in_prompt = 0;
};

// Of which distribution a drawn token's log-probability is, and those of its rivals. A greedy row has no temperature
// and no cuts.
enum class LogprobsMode : int32_t {
  kRaw,        // the model's own
  kTempered,   // after bias, penalties, masks and temperature
  kProcessed,  // and after the cuts: the one that it was drawn from
};

// How one segment draws and drafts.
struct LaneRule {
  SamplingSettings settings;
  int32_t first_adjustment = 0;
  int32_t adjustments = 0;
  int32_t first_draw = 0;  // its window: the draws of the segment's last `draws` rows. Scoring draws are not in it
  int32_t draws = 0;       // 0 in a prompt chunk that is not the last
  int32_t max_drafts = 0;  // to make for the next round
  float confidence = 0;    // the chain ends before the draft that takes the product of probabilities under this
  LogprobsMode logprobs_mode = LogprobsMode::kRaw;
};

// One row of logits.
struct Draw {
  int32_t segment = kNone;    // kNone: a dead row, whose result is left alone
  int32_t position = 0;       // of the token that is drawn
  int32_t row = 0;            // of the batch
  int32_t drafts_before = 0;  // the tokens of batch rows row - drafts_before + 1 to row count as reply
  Token forced = kNone;       // scoring: report this token, and draw nothing
  int32_t mask = kNone;       // row of Sampling::masks
  int32_t top_logprobs = 0;
};

struct Drawn {
  Token token = 0;  // kNone: the row holds NaN or +infinity, or allows no token
  float logprob = 0;
};

struct Sampling {
  const Draw* draws = nullptr;      // one a row of logits
  const LaneRule* rules = nullptr;  // one a segment
  const RowInfo* rows = nullptr;
  const Adjustment* adjustments = nullptr;  // null for drafts, which take no bias, penalty or mask
  const uint32_t* masks = nullptr;          // [..][ceil(columns / 32)]; bit t % 32 of word t / 32 allows token t
  const Token* column_tokens = nullptr;     // a draft vocabulary: each column's token or kNone. Ties go by column
  Drawn* drawn = nullptr;                   // one a draw
  Drawn* top = nullptr;                     // [draws][kMaxTopLogprobs], best first; may be null if none is asked for
  bool rescores = false;                    // false: every rule's mode is taken for kRaw. A forced token's always is
};

// What a round tells the host about one segment.
struct LaneResult {
  int32_t tokens = 0;  // of its window's draws, how many stand: the accepted drafts and one more
  int32_t drafts = 0;
  float confidence = 0;  // the product of the drafts' probabilities
  Token draft_tokens[kMaxDrafts] = {};
  float draft_logprobs[kMaxDrafts] = {};
  float draft_leads[kMaxDrafts] = {};  // see `lead_of`
};

// The MTP layer's chain: one row, one segment and one draw for each segment of the trunk's batch, at the same index.
struct Chain {
  Batch batch;
  Draw* draws = nullptr;
  int32_t* source_rows = nullptr;  // the row of the trunk's batch that each chain starts from; 0 for a dead one
  const LaneRule* rules = nullptr;
  LaneResult* results = nullptr;
  Drawn* rivals = nullptr;  // the Sampling::top of the drafts' draws; may be null
};

}  // namespace lockstep
