// The vision tower's own ops, which ops.h lists with the rest. A row is one patch of a picture. Its result depends on
// that picture alone, and not on which of its patches the op is given.
#pragma once

#include "ops/row_checks.h"
#include "ops/weights.h"

namespace lockstep {

inline constexpr int kPatchSide = 16;
inline constexpr int kPatchValues = 3 * 2 * kPatchSide * kPatchSide;
inline constexpr int kMergedPatches = 4;
inline constexpr float kLayerNormEpsilon = 1e-6F;

// A picture's patches from `first` on. They are numbered by groups of 2 x 2, and both counts are even.
struct Patches {
  int rows = 0;
  int columns = 0;
  int first = 0;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int y(int index) const {
    return (first + index) / (2 * columns) * 2 + (first + index) / 2 % 2;
  }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE int x(int index) const {
    return (first + index) % (2 * columns) / 4 * 2 + (first + index) % 2;
  }
};

// A picture's bytes: [frames][height][width][3].
struct Pixels {
  const uint8_t* data = nullptr;
  int frames = 1;              // a single one serves as both
  bool channels_last = false;  // the order of a patch's values: frame, y, x, channel; else channel, frame, y, x

  [[nodiscard]] LOCKSTEP_HOST_DEVICE float value(Patches patches, int index, int column) const {
    constexpr int kPlane = kPatchSide * kPatchSide;
    const int channel = channels_last ? column % 3 : column / (2 * kPlane);
    const int place = channels_last ? column / 3 : column % (2 * kPlane);
    const int64_t y =
        (place / kPlane % frames * patches.rows + patches.y(index)) * kPatchSide + place % kPlane / kPatchSide;
    const int64_t pixel = (y * patches.columns + patches.x(index)) * kPatchSide + place % kPatchSide;
    return (static_cast<float>(data[3 * pixel + channel]) - 127.5F) / 127.5F;
  }
};

// A square table of rows, stretched over a picture.
struct PlaceTable {
  const float* data = nullptr;
  int side = 0;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE float value(Patches patches, int index, int column, int width) const {
    const int down = patches.y(index) * (side - 1);
    const int across = patches.x(index) * (side - 1);
    const float lower = static_cast<float>(down % (patches.rows - 1)) / static_cast<float>(patches.rows - 1);
    const float right = static_cast<float>(across % (patches.columns - 1)) / static_cast<float>(patches.columns - 1);
    const float* entry =
        data + int64_t{down / (patches.rows - 1) * side + across / (patches.columns - 1)} * width + column;
    const int below = lower > 0 ? side * width : 0;
    const int beside = right > 0 ? width : 0;
    return (1 - lower) * ((1 - right) * entry[0] + right * entry[beside]) +
           lower * ((1 - right) * entry[below] + right * entry[below + beside]);
  }
};

enum class Activation : int32_t { kNothing, kTanhGelu, kExactGelu };

// The GELU with tanh is x times the sigmoid of this.
LOCKSTEP_HOST_DEVICE inline float gelu_argument(float x) { return x * (1.5957691F + 0.071354816F * x * x); }

namespace op {

// `out` gets each patch's values, and `places` its row of the table.
struct CutPatches {
  static constexpr const char* kName = "patches";
  Pixels pixels;
  PlaceTable table;
  Patches patches;
  RowsView places;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("patches places", places, out.count, places.width);
    return expect_rows("patches output", out, out.count, kPatchValues);
  }
};

// residual = bf16(residual + pending + pending_bias); then out = (residual - mean) / deviation * weight + bias.
struct AddAndCentre {
  static constexpr const char* kName = "layer_norm";
  const LayerNorm& norm;
  RowsView residual;
  RowsView pending;
  const float* pending_bias;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("layer_norm input", residual, out.count, static_cast<int>(norm.weight.size_bytes() / sizeof(float)));
    expect_rows("layer_norm pending", pending, out.count, residual.width);
    return expect_rows("layer_norm output", out, out.count, residual.width);
  }
};

// out = activation(out + bias)
struct Activate {
  static constexpr const char* kName = "activate";
  const float* bias;
  Activation activation;
  RowsView out;

  [[nodiscard]] int check() const { return expect_vectors("activate rows", out, out.count, out.width); }
};

// A row of `out` is all query heads, all keys and all values. Adds the bias, and turns queries and keys: the first
// half of a head's pairs by the patch's row, and the second by its column.
struct TurnPatches {
  static constexpr const char* kName = "turn";
  const TowerHeads& heads;
  const float* bias;
  Patches patches;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_vectors("turn head", out.columns(0, heads.width), out.count, heads.width);
    return expect_rows("turn rows", out, out.count, 3 * heads.count * heads.width);
  }
};

// The queries of rows `first` on attend to all rows of `turned`, which is a whole picture.
struct AttendPatches {
  static constexpr const char* kName = "attend_patches";
  const TowerHeads& heads;
  RowsView turned;
  int first;
  RowsView out;

  [[nodiscard]] int check() const {
    expect_rows("attend_patches input", turned, turned.count, 3 * heads.count * heads.width);
    return expect_rows("attend_patches output", out, out.count, heads.count * heads.width);
  }
};

}  // namespace op
}  // namespace lockstep
