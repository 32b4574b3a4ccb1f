// The vision tower's ops.
#include <numbers>

#include "base/restoring.h"
#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/inputs.h"
#include "diagnostics/contract/row_op.h"

namespace lockstep::contract {
namespace {

void check_layer_norm(Trial& trial, int width) {
  Dice dice(width);
  const std::vector<float> weight = dice.normals(width, 1, 0.3F);
  const std::vector<float> bias = dice.normals(width, 0, 0.3F);
  const std::vector<float> pending_bias = dice.normals(width, 2, 0.3F);
  const LayerNorm norm{trial.constant("weight", weight), trial.constant("bias", bias)};
  const Buffer loaded = trial.constant("pending bias", pending_bias);
  RowOp op{
      .fields = {{"residual", width, Field::Role::kUpdated}, {"pending", width}, {"out", width, Field::Role::kOutput}}};
  op.launch = [&](const RowPass& pass) {
    trial.backend.ops.run(op::AddAndCentre{norm, pass.views[0], pass.views[1], loaded.data<float>(), pass.views[2]});
  };
  op.reference = [&](const RowInputs& in) {
    Approxes residual(width);
    ProductSum mean;
    for (int at = 0; at < width; ++at) {
      const float term = static_cast<float>(in.fields[1][at].value) + pending_bias[at];
      residual[at] = {round_to_bf16(static_cast<float>(in.fields[0][at].value) + term)};
      mean.add(residual[at], {1.0 / width});
    }
    Approxes out = residual;
    for (Approx& value : out) value = value - mean.total();
    out = normed(out, weight, width);
    for (int at = 0; at < width; ++at) out[at] = out[at] + Approx{bias[at]};
    return std::vector{residual, Approxes{}, out};
  };
  check_row_op(trial, op);
}

void check_activation(Trial& trial, int width, Activation activation) {
  const std::vector<float> bias = Dice(width).normals(width, 0, 1);
  const Buffer loaded = trial.constant("bias", bias);
  RowOp op{.fields = {{"rows", width, Field::Role::kUpdated}}};
  op.launch = [&](const RowPass& pass) {
    trial.backend.ops.run(op::Activate{loaded.data<float>(), activation, pass.views[0]});
  };
  op.reference = [&](const RowInputs& in) {
    Approxes out(width);
    for (int at = 0; at < width; ++at) {
      const Approx x = out[at] = in.fields[0][at] + Approx{bias[at]};
      if (activation == Activation::kTanhGelu)
        out[at] = x * sigmoid_of((x + x * x * x * 0.044715) * (2 * std::sqrt(2 / std::numbers::pi)));
      if (activation == Activation::kExactGelu)
        out[at] = x * through(x, [](double v) { return std::erfc(-v / std::numbers::sqrt2) / 2; });
    }
    return std::vector<Approxes>{out};
  };
  check_row_op(trial, op);
}

// An op on some of a picture's patches. Each field has a row for every patch.
struct PictureOp {
  Patches picture;
  std::vector<Field> fields;
  std::function<void(int patch, std::span<Bf16>)> fill = fill_with_noise;
  std::function<void(Patches, int count, std::span<const RowsView>)> launch;
  // For each field, given a patch and its row and column.
  std::function<std::vector<Approxes>(int patch, int y, int x)> reference;
};

// The whole picture at once meets gate 1. In uneven runs, and on other dirt, it must give the same bits.
void check_picture_op(Trial& trial, const PictureOp& op) {
  const int all = op.picture.rows * op.picture.columns;
  const auto run_in_steps = [&](int step) {
    trial.shape = fmt::format("{} patches at a time", step);
    std::vector<GuardedRows> fields;
    fields.reserve(op.fields.size());
    std::vector<RowsView> views;
    views.reserve(op.fields.size());
    for (const Field& field : op.fields)
      views.push_back(fields.emplace_back(trial, field, all, step < all, op.fill).view());
    trial.launch([&] {
      for (int first = 0; first < all; first += step)
        op.launch({op.picture.rows, op.picture.columns, first}, std::min(step, all - first), views);
    });
    for (GuardedRows& field : fields) field.collect();
    return fields;
  };
  const std::vector<GuardedRows> whole = run_in_steps(all);
  const int spacing = ceil_div(all, 40) | 1;
  for (int patch = 0; patch < all; ++patch) {
    if (patch % spacing != 0 && patch + 1 < all) continue;
    const int across = op.picture.columns / 2;
    const auto expected =
        op.reference(patch, patch / 4 / across * 2 + patch % 4 / 2, patch / 4 % across * 2 + patch % 2);
    for (size_t index = 0; index < whole.size(); ++index) {
      if (expected[index].empty()) continue;
      expect_within_bounds(trial, op.fields[index], fmt::format("patch {}", patch), whole[index].row(patch),
                           expected[index]);
      trial.note_bits(std::as_bytes(whole[index].row(patch)));
    }
  }
  const Restoring other_dirt(trial.dirt, uint8_t{0x3C});
  const std::vector<GuardedRows> pieces = run_in_steps(all / 3 + 1);
  for (size_t index = 0; index < whole.size(); ++index) {
    if (op.fields[index].role == Field::Role::kInput) continue;
    SameBits same(op.fields[index]);
    for (int patch = 0; patch < all; ++patch) same.compare(patch, pieces[index].row(patch), whole[index].row(patch));
    same.report(trial, Gate::kInvariance);
  }
}

void check_patches(Trial& trial, Patches picture, int width, int frames, bool channels_last) {
  static constexpr int kSide = 7;
  Dice dice(width);
  const int lines = picture.rows * kPatchSide;
  const int line = picture.columns * kPatchSide;
  std::vector<uint8_t> bytes(size_t{3} * frames * lines * line);
  for (uint8_t& byte : bytes) byte = dice.below(256);
  const GuardedBytes pixels = guarded(trial, "pixels", bytes);
  const std::vector<float> table = dice.normals(kSide * kSide * width, 0, 1);
  const Buffer loaded = trial.constant("table", table);
  PictureOp op{picture, {{"places", width, Field::Role::kOutput}, {"out", kPatchValues, Field::Role::kOutput}}};
  op.launch = [&](Patches patches, int count, std::span<const RowsView> views) {
    trial.backend.ops.run(op::CutPatches{{pixels.data<uint8_t>(), frames, channels_last},
                                         {loaded.data<float>(), kSide},
                                         patches,
                                         views[0].run(patches.first, count),
                                         views[1].run(patches.first, count)});
  };
  op.reference = [&](int /*patch*/, int y, int x) {
    Approxes places(width);
    for (int entry = 0; entry < kSide * kSide; ++entry) {
      const auto nearness = [](int index, int place, int places_in_all) {
        return std::max(0.0, 1 - std::abs(index - place * (kSide - 1.0) / (places_in_all - 1)));
      };
      const double share = nearness(entry / kSide, y, picture.rows) * nearness(entry % kSide, x, picture.columns);
      for (int at = 0; share > 0 && at < width; ++at)
        places[at] = places[at] + Approx{share, kFp32Variance} * table[entry * width + at];
    }
    Approxes values(kPatchValues);
    for (int at = 0; at < kPatchValues; ++at) {
      const std::array index = {at / 512, at / 256 % 2, at / 16 % 16, at % 16};
      const auto [channel, frame, down, across] = index;
      const int byte = bytes[((frame % frames * lines + 16 * y + down) * line + 16 * x + across) * 3 + channel];
      values[channels_last ? at % 512 * 3 + channel : at] = with_error({byte / 127.5 - 1}, kFp32Variance);
    }
    return std::vector{places, values};
  };
  check_picture_op(trial, op);
  pixels.expect_unchanged();
}

void check_turn(Trial& trial, Patches picture, int count, int width) {
  Dice dice(width);
  const std::vector<float> frequencies = dice.normals(width / 4, 0.5F, 0.2F);
  const std::vector<float> bias = dice.normals(3 * count * width, 0, 1);
  const TowerHeads heads{count, width, trial.constant("frequencies", frequencies)};
  const Buffer loaded = trial.constant("bias", bias);
  PictureOp op{picture, {{"rows", 3 * count * width, Field::Role::kUpdated}}};
  op.launch = [&](Patches patches, int rows, std::span<const RowsView> views) {
    trial.backend.ops.run(op::TurnPatches{heads, loaded.data<float>(), patches, views[0].run(patches.first, rows)});
  };
  op.reference = [&](int patch, int y, int x) {
    std::vector<Bf16> raw(bias.size());
    fill_with_noise(patch, raw);
    Approxes out = exactly(to_floats(raw));
    for (size_t at = 0; at < out.size(); ++at) out[at] = out[at] + Approx{bias[at]};
    for (int at = 0; at < 2 * count * width; ++at) {
      if (at % width >= width / 2) continue;
      const double angle = static_cast<float>(at % width < width / 4 ? y : x) * frequencies[at % (width / 4)];
      const Approx cosine{std::cos(angle), 0x1p-40};
      const Approx sine{std::sin(angle), 0x1p-40};
      const Approx a = std::exchange(out[at], out[at] * cosine - out[at + width / 2] * sine);
      out[at + width / 2] = out[at + width / 2] * cosine + a * sine;
    }
    return std::vector<Approxes>{out};
  };
  check_picture_op(trial, op);
}

void check_attention(Trial& trial, Patches picture, int count, int width) {
  const int all = picture.rows * picture.columns;
  const int part = count * width;
  const TowerHeads heads{count, width};
  PictureOp op{picture, {{"turned", 3 * part}, {"out", part, Field::Role::kOutput}}};
  // Keys grow along the picture, so that leads are passed again and again.
  op.fill = [&](int patch, std::span<Bf16> row) {
    fill_with_noise(patch, row);
    for (Bf16& key : row.subspan(part, part)) key = to_bf16(to_float(key) * static_cast<float>(1 << (4 * patch / all)));
  };
  std::vector<std::vector<Bf16>> turned(all, std::vector<Bf16>(size_t{3} * part));
  for (int patch = 0; patch < all; ++patch) op.fill(patch, turned[patch]);
  op.launch = [&](Patches patches, int rows, std::span<const RowsView> views) {
    trial.backend.ops.run(op::AttendPatches{heads, views[0], patches.first, views[1].run(patches.first, rows)});
  };
  op.reference = [&](int patch, int /*y*/, int /*x*/) {
    const auto value = [&](int row, int column) { return Approx{to_float(turned[row][column])}; };
    Approxes out(part, kUnchecked);
    const int column = patch % count * width;
    Approxes weights(all);
    for (int key = 0; key < all; ++key) {
      ProductSum score;
      for (int at = column; at < column + width; ++at) score.add(value(patch, at), value(key, part + at));
      weights[key] = score.total() * (1 / std::sqrt(width));
    }
    const Approx lead{std::ranges::max(weights, {}, &Approx::value).value};
    ProductSum total;
    for (Approx& weight : weights) total.add(weight = exp_of(weight - lead), {1});
    for (int at = column; at < column + width; ++at) {
      ProductSum sum;
      for (int key = 0; key < all; ++key) sum.add(rounded(weights[key]), value(key, 2 * part + at));
      out[at] = sum.total() * inverse_of(total.total());
    }
    return std::vector{Approxes{}, out};
  };
  check_picture_op(trial, op);
}

}  // namespace

void add_tower_cases(Cases& cases) {
  cases.add("patches/an image", [](Trial& trial) { check_patches(trial, {4, 6}, 72, 1, false); });
  cases.add("patches/two frames, channels last", [](Trial& trial) { check_patches(trial, {6, 2}, 1544, 2, true); });
  cases.add("layer_norm/296", [](Trial& trial) { check_layer_norm(trial, 296); });
  cases.add("activate/nothing", [](Trial& trial) { check_activation(trial, 72, Activation::kNothing); });
  cases.add("activate/tanh", [](Trial& trial) { check_activation(trial, 536, Activation::kTanhGelu); });
  cases.add("activate/exact", [](Trial& trial) { check_activation(trial, 136, Activation::kExactGelu); });
  cases.add("turn/3x72", [](Trial& trial) { check_turn(trial, {4, 6}, 3, 72); });
  cases.add("attend_patches/2x72", [](Trial& trial) { check_attention(trial, {10, 14}, 2, 72); });
  cases.add("attend_patches/1x64", [](Trial& trial) { check_attention(trial, {2, 2}, 1, 64); });
  if (!cases.published) return;
  cases.add("layer_norm/published", [](Trial& trial) { check_layer_norm(trial, 1152); });
  cases.add("turn/published", [](Trial& trial) { check_turn(trial, {68, 120}, 16, 72); });
  cases.add("attend_patches/published", [](Trial& trial) { check_attention(trial, {128, 128}, 16, 72); });
  cases.add("attend_patches/published 0.8B", [](Trial& trial) { check_attention(trial, {44, 78}, 12, 64); });
}

}  // namespace lockstep::contract
