// The runs behind each equality.
#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "diagnostics/verify/replies.h"

namespace lockstep {

// A prompt with its settings, and the reply that it gets plain, solo, fresh and whole.
struct Specimen {
  Request request;
  KeptReply reference;
};
inline constexpr int kSpecimenReplyTokens = 24;

// Runs the reference. Throws an Error if a request fails, as the comparisons do.
Specimen make_specimen(Engine& engine, std::vector<Token> prompt, const SamplingSettings& settings,
                       std::vector<PlacedPicture> pictures = {});

struct Finding {
  struct Difference {
    size_t specimen = 0;
    int position = 0;  // of the token
  };
  std::optional<Difference> difference;  // in the shortest specimen that has one
  std::string exercised;
  std::string shortfall;  // why the runs prove nothing; empty if they do
};

struct Comparison {
  const char* name;
  // Specimens come shortest first.
  Finding (*run)(Engine& engine, const EngineOptions& options, std::span<const Specimen> specimens);
};
extern const std::array<Comparison, 5> kComparisons;

// Each specimen as it was made, but through another engine.
Finding compare_alone_again(Engine& engine, std::span<const Specimen> specimens);

// These make engines of their own, so no other may be running.
Finding compare_restored(Backend& backend, Model& model, EngineOptions options, std::span<const Specimen> specimens);
// `model` has an expert cache, and the specimens were made with more of its experts on the device.
Finding compare_small_card(Backend& backend, Model& model, const EngineOptions& options,
                           std::span<const Specimen> specimens);

}  // namespace lockstep
