// A warp's work on one unit with group scales, for many tokens: it unpacks all of it, and then multiplies run by run.
#pragma once

#include "backends/cuda/matmul/scaled_unit.cuh"
#include "backends/cuda/matmul/warpgroup.cuh"

namespace lockstep::cuda {

// A unit's input in shared memory: as `start_steps` wants two units of 64 columns, and then each part's sums.
struct ScaledInput {
  SharedAddress start;
  int tokens;  // that it has room for

  static int size_bytes(const ScaledLayout& layout, int tokens) {
    return round_up(tokens * (2 * kScaledUnitColumns + 16 * layout.biased_parts()), 1024);
  }
  // Of a multiple of eight.
  [[nodiscard]] __device__ SharedAddress token(int index) const { return start + index * 2 * kScaledUnitColumns; }
  [[nodiscard]] __device__ SharedAddress sums(int part) const {
    return start + tokens * (2 * kScaledUnitColumns + 16 * part);
  }
};

// The counts of tokens for which the products are compiled.
LOCKSTEP_HOST_DEVICE constexpr int fewer_scaled_tokens(int tokens) { return tokens - (tokens > 96 ? 32 : 16); }

class ScaledOperands {
 public:
  // `given` is as `with_layout` gives it.
  template <bool IsConstant>
  __device__ __forceinline__ void load(const ScaledLayout& given, SharedAddress unit, unsigned thread) {
    const ScaledLayout& layout = read_anew<IsConstant>(given, unit);
    const UnitCodes<IsConstant> codes(layout, unit, thread);
    factors_.load(layout, unit, thread);
    if constexpr (IsConstant) {
#pragma unroll
      for (int quarter = 0; quarter < 4; ++quarter)
        codes.unpack(layout, quarter, steps_[2 * quarter], steps_[2 * quarter + 1]);
    } else {
      // Unrolled, this would leave wgmma short of registers. So the steps move down as they are made.
#pragma unroll
      for (int i = 8; i < 32; ++i) steps_[i / 4][i % 4] = 0;
#pragma unroll 1
      for (int quarter = 0; quarter < 4; ++quarter) {
#pragma unroll
        for (int i = 0; i < 24; ++i) steps_[i / 4][i % 4] = steps_[i / 4 + 2][i % 4];
        codes.unpack(layout, quarter, steps_[6], steps_[7]);
      }
    }
  }

  ScaledOperands() = default;
  __device__ __forceinline__ ScaledOperands(const ScaledLayout& whole, SharedAddress unit) {
    with_layout<Twin::kFull>(whole, [&]<bool IsConstant>(const ScaledLayout& layout)
                                        LOCKSTEP_INLINED { load<IsConstant>(layout, unit, thread_anew()); });
  }

  // `count` is equal across the warpgroup. With wgmma, registers can hold the runs' own sums for `Room` tokens.
  template <int Room, int Most, int Tokens = Most>
  __device__ __forceinline__ void add_to(WideSums<Most>& sums, const ScaledLayout& layout, ScaledInput input,
                                         int count) {
    if constexpr (kHasWarpgroups && Tokens > 16) {
      constexpr int kFewer = fewer_scaled_tokens(Tokens);
      if (count <= kFewer) return add_to<Room, Most, kFewer>(sums, layout, input, count);
    }
    if (layout.runs == 4) {
      add_runs<Tokens, 4, Room>(sums, input, count);
    } else if (layout.runs == 1) {
      add_runs<Tokens, 1, Room>(sums, input, count);
    } else {
      add_runs<Tokens, 8, Room>(sums, input, count);
    }
#pragma unroll
    for (int part = 0; part < 2; ++part) {
      if (part == layout.biased_parts()) break;
      add_biases<Tokens>(sums, layout, part, input.sums(part) + thread_in_warp() * 16, kHasWarpgroups ? Tokens : count);
    }
  }

 private:
  template <int Tokens, int Runs, int Room, int Most>
  __device__ __forceinline__ void add_runs(WideSums<Most>& sums, ScaledInput input, int count) {
    if constexpr (kHasWarpgroups) {
      add_pieces<Tokens, Runs, Room>(sums, input);
    } else {
      add_by_sixteens<Runs>(sums, input, count);
    }
  }

  template <int Runs>
  [[nodiscard]] __device__ __forceinline__ float2 scales_of(int run) const {
    return factors_.scales(Runs, run * 4 / Runs, Runs == 8 ? run % 2 : 0);
  }

  // The branches between them also keep the assembler from running out of registers.
  template <int Runs, int Most>
  __device__ __forceinline__ void add_by_sixteens(WideSums<Most>& sums, ScaledInput input, int count) {
    float2 scales[Runs];
#pragma unroll
    for (int run = 0; run < Runs; ++run) scales[run] = scales_of<Runs>(run);
#pragma unroll
    for (int eight = 0; eight < Most / 8; eight += 2) {
      if (8 * eight >= count) break;
#pragma unroll
      for (int run = 0; run < Runs; ++run) {
        WideSums<16> own;
        start_steps<16, 8 / Runs, 2>(own, steps_, input.token(8 * eight), run * 8 / Runs);
        add_scaled(sums.at[eight], scales[run], own.at[0]);
        add_scaled(sums.at[eight + 1], scales[run], own.at[1]);
      }
    }
  }

  // The assembler lets no two run at once if more than two parts are unequal.
  __device__ static constexpr int parts_of(int tokens, int most) {
    int parts = ceil_div(tokens, most);
    while (parts > 2 && tokens % (16 * parts) != 0) ++parts;
    return parts;
  }

  // A piece is a run, for some of the tokens. While one piece is scaled, the tensor cores work on the next.
  template <int Tokens, int Runs, int Room, int Most>
  __device__ __forceinline__ void add_pieces(WideSums<Most>& sums, ScaledInput input) {
    constexpr int kParts = parts_of(Tokens, Runs > 1 ? Room / 2 : Room);
    constexpr int kPieceTokens = round_up(Tokens / kParts, 16);
    constexpr int kPieces = Runs * kParts;
    constexpr int kHeld = Runs > 1 ? std::min(Room / kPieceTokens, kPieces) : 1;
    constexpr int kSteps = 8 / Runs;
    WideSums<kPieceTokens> own[kHeld];
    float2 scales;
    const auto start = [&]<int Piece>() LOCKSTEP_INLINED {
      constexpr int kFirst = Piece % kParts * kPieceTokens;
      start_steps<std::min(kPieceTokens, Tokens - kFirst), kSteps, 2>(own[Piece % kHeld], steps_, input.token(kFirst),
                                                                      Piece / kParts * kSteps);
    };
    const auto finish = [&]<int Piece>() LOCKSTEP_INLINED {
      constexpr int kRun = Piece / kParts;
      constexpr int kFirst = Piece % kParts * kPieceTokens;
      constexpr int kCount = std::min(kPieceTokens, Tokens - kFirst);
      if (kFirst == 0) scales = scales_of<Runs>(kRun);
      await_unit<kCount, std::min(kHeld, kPieces - Piece) - 1>(own[Piece % kHeld]);
#pragma unroll
      for (int eight = 0; eight < kCount / 8; ++eight)
        add_scaled(sums.at[kFirst / 8 + eight], scales, own[Piece % kHeld].at[eight]);
      if constexpr (Piece + kHeld < kPieces) start.template operator()<Piece + kHeld>();
    };
    each_index(std::make_integer_sequence<int, kHeld>(), start);
    each_index(std::make_integer_sequence<int, kPieces>(), finish);
  }

  template <int... Index, typename Body>
  __device__ __forceinline__ static void each_index(std::integer_sequence<int, Index...> /*all*/, const Body& body) {
    (body.template operator()<Index>(), ...);
  }

  template <int Tokens, int Most>
  __device__ __forceinline__ void add_biases(WideSums<Most>& sums, const ScaledLayout& layout, int part,
                                             SharedAddress own, int count) const {
    uint32_t inputs[ceil_div(Tokens, 32)][4] = {};
#pragma unroll
    for (int i = 0; i < ceil_div(Tokens, 32); ++i) {
      if (32 * i < count) load_matrices(inputs[i], own + 512 * i);
    }
    factors_.each_bias_term(layout, part, [&](uint32_t upper, uint32_t lower) LOCKSTEP_INLINED {
#pragma unroll
      for (int eight = 0; eight < Tokens / 8; ++eight) {
        if (eight % 4 == 0 && 8 * eight >= count) break;
        multiply_add_eight(sums.at[eight], upper, lower, inputs[eight / 4][eight % 4]);
      }
    });
  }

  uint32_t steps_[8][4];
  UnitFactors factors_;
};

}  // namespace lockstep::cuda
