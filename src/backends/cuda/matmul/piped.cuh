// The piped product. A block stays on its multiprocessor and takes job after job: 256 rows, two tiles a warp, for up to
// 160 tokens. Four more warps only fetch, and run on into the next job while the others store the last one's sums. A
// job's time follows its count of tokens, so experts need no groups of one size. The sums are those of packed.h.
//
// The tensor cores limit it. With half the rows the L2 cache would, and with `mma.sync` shared memory.
#pragma once

#include "backends/cuda/matmul/piped_output.cuh"
#include "backends/cuda/matmul/warpgroup.cuh"

namespace lockstep::cuda::piped {

// Registers set these. Adding slices takes a second set of sums.
LOCKSTEP_HOST_DEVICE constexpr int most_tokens(Form form, bool trades_registers, bool warpgroups) {
  if (!trades_registers) return form == Form::kSliced ? 48 : form == Form::kMix ? kMixTokens : 96;
  return form == Form::kSliced ? (warpgroups ? 88 : 80) : form == Form::kMix ? 2 * kMixTokens : 160;
}

// The counts of tokens for which wgmma's loop is compiled.
LOCKSTEP_HOST_DEVICE constexpr int fewer_tokens(int tokens, Form form) {
  return tokens - (form == Form::kSliced && tokens > 64 ? 8 : 16);
}

// One warp's two tiles.
template <Format F, Form How>
class TwoTiles {
 public:
  static constexpr Format kFormat = F;
  static constexpr Form kForm = How;
  static constexpr bool kIsShort = false;
  static constexpr int kJobTiles = kTiles;
  static constexpr int kMost = most_tokens(How, kTradesRegisters, kHasWarpgroups);

  __device__ TwoTiles(const Task& task, SharedAddress base)
      : task_(task), base_(base), stage_(base + offsetof(Shared, stage_barriers)) {}

  __device__ void run() {
    const Packed& weights = task_.product.weights;
    Sums sums{};
    for (Cursor cursor(base_ + offsetof(Shared, job_barriers));; cursor.advance(kJobs)) {
      cursor.wait_until_filled();
      const Job& job = dynamic_shared<Shared>()->jobs[cursor.index()];
      if (uniform(job.count) == 0) return;
      if (uniform(job.first_tile + 2 * (kHasWarpgroups ? warp_index() / 4 * 4 : warp_index())) >= weights.tiles) {
        const int stages = job.units + (How == Form::kMix ? ceil_div(job.count, kMixTokens) : 0);
#pragma unroll 1
        for (int stage = 0; stage < stages; ++stage, stage_.advance(task_.stages)) {
          stage_.wait_until_filled();
          arrive_as_warp(stage_.emptied());
        }
      } else {
        if constexpr (How == Form::kSliced) {
          Sums total{};
#pragma unroll 1
          for (int first = 0; first < weights.units; first += weights.slice_units) {
            sum_units(sums, job, first, min(first + weights.slice_units, weights.units));
#pragma unroll
            for (int i = 0; i < kMost; ++i) total.value(i) += sums.value(i);
          }
          store(total, job);
        } else {
          sum_units(sums, job, 0, uniform(job.units));
          if constexpr (How == Form::kMix) {
            mix(sums, job);
          } else {
            store(sums, job);
          }
        }
      }
      arrive_as_warp(cursor.emptied());
    }
  }

 private:
  static constexpr int kEights = kMost / 8;

  struct Sums {
    WideSums<kMost> tiles[2];

    __device__ float& value(int i) { return tiles[i % 2].at[i / 8][i / 2 % 4]; }
  };

  // From zero.
  template <int Tokens = kMost>
  __device__ __forceinline__ void sum_units(Sums& sums, const Job& job, int first, int end) {
    const int count = uniform(job.count);
    if constexpr (!kHasWarpgroups) {
      sums = {};
    } else if constexpr (Tokens > 16) {
      constexpr int kFewer = fewer_tokens(Tokens, How);
      if (count <= kFewer) return sum_units<kFewer>(sums, job, first, end);
    }
    int offsets[2];  // in their lines
#pragma unroll
    for (int i = 0; i < 2; ++i) offsets[i] = uniform(job.line_offsets[2 * warp_index() + i]) + first * unit_bytes(F);
    const UnitAddress own = UnitAddress::offsets<F>().plus(2 * warp_index() * tile_bytes(F));
    const auto stage = [&] { return stage_start(task_, base_, stage_); };
    const auto unpack = [&](int i) {
      const int offset = F == Format::kBf16 ? 0 : offsets[i] & (kLineBytes - 1);
      offsets[i] += unit_bytes(F);
      return unpack_unit<F>(own.plus(stage() + i * tile_bytes(F) + offset));
    };
    const auto open_stage = [&] {
      stage_.wait_until_filled();
      publish_input();
      return unpack(0);
    };
    // With wgmma each tile is unpacked while the tensor cores work on the other. Nothing runs on past a turn's end, or
    // the assembler would keep its registers through the loops for all other counts of tokens.
    Fragments upper;
    if (kHasWarpgroups) upper = open_stage();
    int unit = first;
#pragma unroll 1
    do {
      const SharedAddress input = stage() + kTiles * tile_bytes(F);
      const SharedAddress emptied = stage_.emptied();
      if constexpr (kHasWarpgroups) {
        start_unit<Tokens>(sums.tiles[0], upper, input, unit > first);
        Fragments lower = unpack(1);
        start_unit<Tokens>(sums.tiles[1], lower, input, unit > first);
        stage_.advance(task_.stages);
        await_unit<Tokens, 1>(sums.tiles[0]);
        if (unit + 1 < end) upper = open_stage();
        await_unit<Tokens>(sums.tiles[1]);
      } else {
        upper = open_stage();
        multiply_both(sums, upper, unpack(1), input, count);
        stage_.advance(task_.stages);
      }
      arrive_as_warp(emptied);
    } while (++unit < end);
  }

  // Sixteen tokens at a time. The branches between them also keep the assembler from running out of registers.
  __device__ static void multiply_both(Sums& sums, const Fragments& upper, const Fragments& lower, SharedAddress input,
                                       int count) {
    const int thread = thread_in_warp();
    const SharedAddress row = input + (thread / 16 * 8 + thread % 8) * kLineBytes + (thread / 8 % 2 ^ thread % 8) * 16;
    uint32_t tokens[2][4];
    load_matrices(tokens[0], row);
#pragma unroll
    for (int eight = 0; eight < kEights; eight += 2) {
      const bool more = eight + 2 < kEights && (eight + 2) * 8 < count;
#pragma unroll
      for (int step = 0; step < 4; ++step) {
        if (step < 3) load_matrices(tokens[(step + 1) % 2], (row ^ (step + 1) * 32) + eight * 8 * kLineBytes);
        if (step == 3 && more) load_matrices(tokens[0], row + (eight + 2) * 8 * kLineBytes);
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const uint32_t* pair = &tokens[step % 2][2 * i];
          multiply_add(sums.tiles[0].at[eight + i], upper.at[step], pair[0], pair[1]);
          multiply_add(sums.tiles[1].at[eight + i], lower.at[step], pair[0], pair[1]);
        }
      }
      if (!more) break;
    }
  }

  // The warp's rows are four runs of eight, of which a thread holds one row each, for two of every eight tokens.
  __device__ __forceinline__ void store(const Sums& sums, const Job& job) const {
    const Output& out = task_.product.out;
    const int g = thread_in_warp() / 4;
    const int c = thread_in_warp() % 4;
    const int count = uniform(job.count);
    const int first_row = (job.first_tile + 2 * warp_index()) * kTileRows;
    float scales[4];
#pragma unroll
    for (int run = 0; run < 4; ++run) scales[run] = job.scales[warp_index() * 32 + run * 8 + g];
    const auto value = [&](int run, int eight, int i) {
      return scaled(sums.tiles[run / 2].at[min(eight, kEights - 1)][run % 2 * 2 + i], scales[run]);
    };
    const auto write = [&](int token, int column, uint4 values) {
      store_columns<kMost>(out, job, count, token, column, values);
    };
    if (out.kind == Output::Kind::kBf16) {
#pragma unroll
      for (int eight = 0; eight < kEights; eight += 2) {
        if (eight * 8 >= count) break;
        const auto columns = [&](int of) {
          const auto pair = [&](int run) { return pack_bf16(value(run, of, 0), value(run, of, 1)); };
          return transposed({pair(0), pair(1), pair(2), pair(3)});
        };
        const uint4 first = columns(eight);
        const uint4 second = columns(eight + 1);
        write(eight * 8 + g, first_row + c * 8, first);
        write(eight * 8 + 8 + g, first_row + c * 8, second);
      }
    } else if (out.kind == Output::Kind::kGated) {
#pragma unroll
      for (int eight = 0; eight < kEights; eight += 2) {
        if (eight * 8 >= count) break;
        const auto pair = [&](int run, int of) {
          return pack_bf16(gated(value(run, of, 0), value(run + 1, of, 0)),
                           gated(value(run, of, 1), value(run + 1, of, 1)));
        };
        write((eight + c / 2) * 8 + g, first_row / 2 + c % 2 * 8,
              transposed({pair(0, eight), pair(2, eight), pair(0, eight + 1), pair(2, eight + 1)}));
      }
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kEights; ++i) {
        const int token = i / 2 * 8 + 2 * c + i % 2;
        float* to = static_cast<float*>(out.data) + int64_t{job.rows[token]} * out.stride + first_row + g;
#pragma unroll
        for (int run = 0; run < 4; ++run) {
          if (token < count && first_row + run * 8 + g < out.columns) to[run * 8] = value(run, i / 2, i % 2);
        }
      }
    }
  }

  // A run of rows is two columns' streams. Transposed, a thread has a run of one token.
  __device__ __forceinline__ void mix(const Sums& sums, const Job& job) {
    const Output& out = task_.product.out;
    const int g = thread_in_warp() / 4;
    const int count = uniform(job.count);
    const int column = job.first_tile * (kTileRows / kMixStreams) + warp_index() * 8 + thread_in_warp() % 4 * 2;
    Bf16* to = static_cast<Bf16*>(out.data) + int64_t{job.rows[0] + g} * out.stride + column;
    int own_tokens = column < out.columns ? count - g : 0;
    compute_now(own_tokens);
    const SharedAddress own = base_ + sizeof(Shared) + g * kLineBytes + (warp_index() ^ g) * 16 + threadIdx.x % 4 * 4;
#pragma unroll
    for (int first = 0; first < kMost; first += kMixTokens) {
      if (first >= count) break;
      stage_.wait_until_filled();
      const SharedAddress lines = own + stage_.index() * task_.stage_bytes;
      const auto fetch = [&](int token) {
        uint32_t halves[2][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const float* pair = &sums.tiles[i / 4].at[token / 8][i / 2 % 2 * 2];
          halves[i % 2][i / 2] =
              __byte_perm(bits_of(pair[0] + 0.0F), bits_of(pair[1] + 0.0F), i % 2 == 0 ? 0x5410 : 0x7632);
        }
        MixInputs inputs{transposed(halves[0]), transposed(halves[1])};
#pragma unroll
        for (int stream = 0; stream < kMixStreams; ++stream)
          inputs.normed[stream] = load_shared_word(lines + (stream * kMixTokens + token - first) * kLineBytes);
        return inputs;
      };
      MixInputs next = fetch(first);
#pragma unroll
      for (int token = first; token < first + kMixTokens && token < kMost; token += 8) {
        const MixInputs inputs = next;
        if (token + 8 < first + kMixTokens && token + 8 < kMost) next = fetch(token + 8);
        const uint32_t mixed = inputs.mixed();
        if (token < own_tokens) *reinterpret_cast<uint32_t*>(to) = mixed;
        to += 8 * out.stride;
        compute_now(to);
      }
      arrive_as_warp(stage_.emptied());
      stage_.advance(task_.stages);
    }
  }

  const Task& task_;
  SharedAddress base_;
  Cursor stage_;
};

}  // namespace lockstep::cuda::piped
