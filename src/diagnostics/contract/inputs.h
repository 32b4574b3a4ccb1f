// Seeded inputs, the same on every machine.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "diagnostics/contract/trial.h"

namespace lockstep::contract {

class Dice {
 public:
  explicit Dice(uint64_t seed) : seed_(recipe_random(seed, 0)) {}

  uint64_t next() { return recipe_random(seed_, throws_++); }
  int below(int limit) { return static_cast<int>(next() % limit); }
  std::vector<float> normals(int count, float mean, float deviation);

 private:
  uint64_t seed_;
  uint64_t throws_ = 0;
};

// Standard normal values, cheap enough for millions of rows.
void fill_with_noise(uint64_t seed, std::span<Bf16> row);

// Fills the row with NaN, infinities or subnormals, as `kind` modulo 3 says.
void poison(int kind, std::span<Bf16> row);

std::vector<float> to_floats(std::span<const Bf16> values);

// A norm on the backend, and its weights for the reference.
struct DrawnNorm {
  DrawnNorm(Trial& trial, Dice& dice, int width, Norm& loaded, float mean = 1);

  std::vector<float> weight;
};

}  // namespace lockstep::contract
