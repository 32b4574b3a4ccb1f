// The transforms on both sides of a product with EXL3's weights, and what its kernels share.
#pragma once

#include "backends/cuda/launch.cuh"
#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/trellis/trellis.h"

namespace lockstep::cuda {

// Four neighbours of a run, for each thread of a warp.
struct RunShare {
  float at[4];

  __device__ static RunShare of_f16(uint2 bits) {
    const auto half = [](uint32_t word) { return f16_to_float(static_cast<uint16_t>(word)); };
    return {{half(bits.x), half(bits.x >> 16), half(bits.y), half(bits.y >> 16)}};
  }

  __device__ __forceinline__ void scale(const RunShare& by) {
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] *= by.at[i];
  }

  __device__ __forceinline__ void turn() {
    const float pairs[4] = {at[0] + at[1], at[0] - at[1], at[2] + at[3], at[2] - at[3]};
#pragma unroll
    for (int i = 0; i < 4; ++i) at[i] = i < 2 ? pairs[i] + pairs[i + 2] : pairs[i - 2] - pairs[i];
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const float sign = (threadIdx.x & distance) != 0 ? -1 : 1;
#pragma unroll
      for (float& value : at) value = fmaf(sign, value, __shfl_xor_sync(kWholeWarp, value, distance));
    }
#pragma unroll
    for (float& value : at) value *= kTurnScale;
  }

  __device__ __forceinline__ static RunShare turned_back(float4 sums, uint2 scales) {
    RunShare values{{sums.x, sums.y, sums.z, sums.w}};
    values.turn();
    values.scale(of_f16(scales));
    return values;
  }

  [[nodiscard]] __device__ uint2 as_bf16() const { return {pack_bf16(at[0], at[1]), pack_bf16(at[2], at[3])}; }
};

// A part of a bank, and one of its runs of outputs.
struct TrellisPlace {
  TrellisSlot slot;
  int part = 0;
  int run;

  // `of_all` is counted through all parts, a gate's runs before its up's.
  __device__ TrellisPlace(const std::byte* bank, int of_all) : slot(slot_of(bank, 0)), run(of_all) {
    for (; run >= slot.runs(); slot = slot_of(bank, ++part)) run -= slot.runs();
  }

  __device__ static TrellisSlot slot_of(const std::byte* bank, int index) {
    return reinterpret_cast<const TrellisSlot*>(bank)[index];
  }
};

// A row is one of the output: with groups, a pair.
struct TrellisTask {
  Product product;
  TrellisGroups groups;
  // The inputs in F16: [part][row][runs of inputs][16]. With few tokens, the c-th of each four has thread c's B
  // operands for two tiles.
  uint4* turned = nullptr;
  float* sums = nullptr;  // for `turn_outputs`: [slices_apart][row][all_runs()][128]
  int slices_apart = 1;   // 1 or all

  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool is_grouped() const { return groups.list != nullptr; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool has_few_tokens() const {
    return (is_grouped() ? groups.tokens : product.in.count) <= kFewTrellisTokens;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int input_runs() const { return ceil_div(product.weights.columns, kTurnedValues); }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int rows() const { return product.in.count * groups.pairs_per_row; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int halves() const { return product.weights.trellis.is_gated ? 2 : 1; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int all_runs() const { return halves() * product.weights.trellis.runs; }
  [[nodiscard]] int most_groups(int tokens) const {
    return is_grouped() ? groups.most : ceil_div(product.in.count, tokens);
  }

  // Without groups, consecutive rows make them.
  [[nodiscard]] __device__ Group group_at(int index, int tokens) const {
    return is_grouped() ? groups.list[index] : Group{0, index * tokens, min(tokens, product.in.count - index * tokens)};
  }
  [[nodiscard]] __device__ int row_of(const Group& group, int token) const {
    return is_grouped() ? groups.pairs[group.first + token] : group.first + token;
  }
  [[nodiscard]] __device__ const std::byte* bank_of(int expert) const { return product.weights.unit_at(expert, 0, 0); }
  // Null in a row of padding.
  [[nodiscard]] __device__ const std::byte* bank_of_row(int row) const {
    const int expert = is_grouped() ? groups.experts[row] : 0;
    return expert == kNone ? nullptr : bank_of(expert);
  }
  [[nodiscard]] __device__ uint32_t first_turned(int part, int row) const {
    return 16U * (part * rows() + row) * input_runs();
  }
  [[nodiscard]] __device__ float* sums_of(int slice, int row) const {
    return sums + (slice * rows() + row) * all_runs() * kTurnedValues;
  }
  // This thread's of one run, with the slices added.
  template <bool MayBeApart = true>
  [[nodiscard]] __device__ __forceinline__ float4 own_sums(int row, int run) const {
    const int column = run * kTurnedValues + 4 * thread_in_warp();
    return add_partials({sums, MayBeApart ? slices_apart : 1, rows(), all_runs() * kTurnedValues}, 0, row, column);
  }
  // This thread's. The inputs' runs come first.
  [[nodiscard]] __device__ const uint2* own_scales(const std::byte* bank, const TrellisSlot& slot, int run) const {
    return reinterpret_cast<const uint2*>(bank + slot.scales_offset(input_runs())) + run * 32 + thread_in_warp();
  }
};

// Products that share their launches. The second has rows only beside groups of few tokens, and is dense.
struct TrellisTasks {
  TrellisTask at[2];

  [[nodiscard]] bool are_apart() const { return at[0].slices_apart > 1 || at[1].slices_apart > 1; }
};

// A warp turns the sums of one run of outputs back, and writes them.
class RunWriter {
 public:
  __device__ RunWriter(const TrellisTask& task, const std::byte* bank, int run)
      : out_(task.product.out), is_gated_(task.halves() == 2) {
    const TrellisPlace place(bank, run);
    const int first = place.run * kTurnedValues + 4 * thread_in_warp();
    columns_ = place.slot.rows - first;
    // Ungated, eight gates are followed by their ups.
    offset_ = first + (!is_gated_ ? place.slot.first_row : out_.kind != Output::Kind::kGated ? first / 8 * 8 : 0);
    scales_[0] = *task.own_scales(bank, place.slot, task.input_runs() + place.run);
    if (is_gated_) scales_[1] = *task.own_scales(bank, TrellisPlace::slot_of(bank, 1), task.input_runs() + place.run);
  }

  // `ups` count only if it has a gate. Returns what it wrote, before rounding.
  __device__ __forceinline__ RunShare write(int row, float4 sums, float4 ups) const {
    const int64_t at = int64_t{row} * out_.stride + offset_;
    RunShare first = RunShare::turned_back(sums, scales_[0]);
    if (is_gated_) {
      const RunShare second = RunShare::turned_back(ups, scales_[1]);
      if (out_.kind != Output::Kind::kGated) store(at + 8, second);
#pragma unroll
      for (int i = 0; i < 4 && out_.kind == Output::Kind::kGated; ++i) first.at[i] = gated(first.at[i], second.at[i]);
    }
    store(at, first);
    return first;
  }

 private:
  __device__ __forceinline__ void store(int64_t at, const RunShare& values) const {
    const bool are_floats = out_.kind == Output::Kind::kFloat;
    Bf16* to = static_cast<Bf16*>(out_.data) + at;
    if (!are_floats && columns_ >= 4 && reinterpret_cast<uintptr_t>(to) % 8 == 0) {
      *reinterpret_cast<uint2*>(to) = values.as_bf16();
      return;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (i < columns_ && are_floats) static_cast<float*>(out_.data)[at + i] = values.at[i];
      if (i < columns_ && !are_floats) to[i] = to_bf16(values.at[i]);
    }
  }

  const Output& out_;
  bool is_gated_;
  int columns_;
  int offset_;
  uint2 scales_[2] = {};
};

// Each part has scales of its own, and so its own copy of the inputs. They are rounded to F16, as the format's own
// kernels do. It gives the tasks their `turned`. Inputs that `are_ready` before the last launch are turned beside it.
void turn_inputs(Context& context, TrellisTasks& tasks, bool are_ready);
// It gives them `sums`, unless it writes the outputs itself.
void multiply_turned(Context& context, TrellisTasks& tasks);
// If they have `sums`, adds the slices in order and writes the outputs.
void turn_outputs(Context& context, const TrellisTasks& tasks);
// `turn_outputs` and `turn_inputs` in one launch, for few tokens. Each of `next` has one part, and reads what its
// fellow in `gated` writes.
void turn_between(Context& context, const TrellisTasks& gated, TrellisTasks& next);

// Both make the same sums: each slice rises through k in groups of 16 from zero, and the slices are added in order.
void multiply_few_tokens(Context& context, const TrellisTasks& tasks);
void multiply_many_tokens(Context& context, const TrellisTask& task);

}  // namespace lockstep::cuda
