// With few rows, an expert's product is too small a job to be a block's alone. So the teams of warps of all blocks are
// dealt out over the touched experts. Unpacking limits them, and the deal gives every block as many, within one.
#pragma once

#include "backends/cuda/matmul/narrow.cuh"

namespace lockstep::cuda {

constexpr int kMostDealtPairs = 255;

// An expert and up to eight of its tokens.
struct alignas(16) Touched {
  uint64_t pairs;  // a byte a token: one more than its pair, or 0
  int32_t expert;  // kNone: there is no work
  int32_t count;   // in a list, the first entry has its length

  [[nodiscard]] __device__ int pair_of(int token) const { return static_cast<int>(pairs >> 8 * token & 0xFF) - 1; }

  template <Twin T, Output::Kind K>
  [[nodiscard]] __device__ SinkOf<T, K> sink(const Product& product) const {
    static_assert(kNone == -1);
    const int token = thread_in_warp() % 4 * 2;
    return {product.out, product.weights, expert, pair_of(token), pair_of(token + 1)};
  }
};

// A team takes every `parts`-th tile of one expert, from `part` on. A block's teams have one expert or two.
struct Deal {
  int index = kMostDealtPairs;  // among the touched experts; past them if the team has no work
  int part = 0;
  int parts = 1;
  bool is_second = false;  // of the block's experts

  __device__ __forceinline__ Deal(int touched, int tiles, int blocks, int block_teams, int team) {
    const int teams = blocks * block_teams;
    const int rounds = max(small_quotient(touched * tiles + teams - 1, teams), 1);
    parts = uniform(min(small_quotient(tiles + rounds - 1, rounds), small_quotient(teams, max(touched, 1))));
    const auto block = static_cast<int>(blockIdx.x);
    const int least = small_quotient(touched * parts, blocks);
    const int fuller = touched * parts - least * blocks;
    const int own = block * least + min(block, fuller) + team;
    const int quotient = uniform(small_quotient(own, parts));
    part = uniform(own - quotient * parts);
    is_second = part < team;
    if (team < least + (block < fuller ? 1 : 0)) index = quotient;
  }
};

// A product over a list of up to `most` experts, on `blocks` blocks. It reads row pair / pairs_per_row of its input and
// writes row `pair`.
struct DealtProduct {
  DealtProduct(const Context& context, const Product& of_bank, int most_touched, int grid, int tokens, int per_row);

  [[nodiscard]] bool fits() const { return plan.token_groups == 1; }

  Product product;
  NarrowPlan plan;
  int most;
  int blocks;
  int pairs_per_row;
};

// More blocks may make another product, with the same kind of output.
void multiply_dealt(Context& context, const DealtProduct& dealt, const Touched* list, const NarrowJob& other = {});

}  // namespace lockstep::cuda
