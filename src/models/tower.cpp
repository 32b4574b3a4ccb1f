#include "models/tower.h"

#include <cmath>

#include "base/error.h"
#include "models/weight_loader.h"

namespace lockstep {
namespace {

constexpr int kShelfPictures = 3;
constexpr int kLeastPiecePatches = 256;
constexpr double kTowerTheta = 10000;

void expect_served_tower(const Config& config, int text_width) {
  const std::initializer_list<std::pair<const char*, int>> fixed = {{"patch_size", kPatchSide},
                                                                    {"temporal_patch_size", 2},
                                                                    {"spatial_merge_size", 2},
                                                                    {"in_channels", 3},
                                                                    {"out_hidden_size", text_width}};
  for (const auto& [key, value] : fixed) {
    if (config.size(key, value) != value) config.refuse(key, std::to_string(value));
  }
  if (!config.integers("deepstack_visual_indexes").empty()) config.refuse("deepstack_visual_indexes", "an empty list");
  if (config.text("hidden_act", "gelu_pytorch_tanh") != "gelu_pytorch_tanh")
    config.refuse("hidden_act", "gelu_pytorch_tanh");
  if (config.size("hidden_size") % (kRowAlignment * config.count("num_heads")) != 0)
    config.refuse("hidden_size", "heads whose width is a multiple of 8");
}

// A convolution's weight, whose other dimensions are the columns.
MatrixPtr load_patch_matrix(WeightLoader& loader, const std::string& module, int rows) {
  const std::string name = module + ".weight";
  Tensor tensor = loader.tensors().take(name);
  if (tensor.bytes.size_bytes == element_bytes(tensor.type) * rows * kPatchValues) {
    const Tensor stored = tensor;
    tensor.shape = {rows, kPatchValues};
    loader.tensors().replace(name, tensor);
    const MatrixSource source = take_matrix(loader.tensors(), module, rows, kPatchValues);
    loader.tensors().replace(name, stored);
    return loader.load({&source, 1}, {});
  }
  return loader.matrix(module, rows, kPatchValues);
}

}  // namespace

std::unique_ptr<Tower> Tower::load(WeightLoader& loader) {
  for (const std::string_view prefix : kTowerPrefixes) {
    if (loader.picture_rows() == 0 || !loader.tensors().has_prefix(prefix)) continue;
    try {
      return std::make_unique<Tower>(loader, std::string(prefix), loader.picture_rows());
    } catch (const Error& error) {
      fail("{}. To serve text alone, give --no-vision", error.what());
    }
  }
  return nullptr;
}

Tower::Tower(WeightLoader& loader, const std::string& prefix, int most_rows)
    : most_rows_(most_rows), width_(loader.whole_config().section("vision_config").size("hidden_size")) {
  const Config config = loader.whole_config().section("vision_config");
  const int text_width = loader.config().size("hidden_size");
  expect_served_tower(config, text_width);
  const auto biased = [&](const std::string& module, int rows, int columns) {
    // EXL3 pads a bias as it does its matrix.
    const Tensor* stored = loader.tensors().find(prefix + module + ".bias");
    const Shape padded = {round_up(rows, kTurnedValues)};
    const std::vector<float> bias = loader.tensors().take_floats(
        prefix + module + ".bias", stored != nullptr && stored->shape == padded ? padded : Shape{rows});
    return Biased{loader.matrix(prefix + module, rows, columns), loader.load(std::span(bias).first(rows))};
  };
  const auto norm = [&](const std::string& module) {
    return LayerNorm{loader.vector(prefix + module + ".weight", {width_}),
                     loader.vector(prefix + module + ".bias", {width_})};
  };

  heads_.count = config.count("num_heads");
  heads_.width = width_ / heads_.count;
  std::vector<float> frequencies(heads_.width / 4);
  for (int pair = 0; pair < std::ssize(frequencies); ++pair)
    frequencies[pair] = static_cast<float>(std::pow(kTowerTheta, -4.0 * pair / heads_.width));
  heads_.frequencies = loader.load(frequencies);

  const std::string patch = prefix + "patch_embed.proj";
  patch_embed_ = {load_patch_matrix(loader, patch, width_), loader.vector(patch + ".bias", {width_})};
  channels_last_ = loader.tensors().take(patch + ".weight").shape.back() == 3;
  const int places = config.size("num_position_embeddings", 2304);
  table_side_ = static_cast<int>(std::sqrt(places));
  if (table_side_ * table_side_ != places) config.refuse("num_position_embeddings", "a square");
  pos_embed_ = loader.load(take_table(loader.tensors(), prefix + "pos_embed", places, width_));

  const int inner = config.size("intermediate_size");
  for (int index = 0; index < config.count("depth"); ++index) {
    const std::string block = fmt::format("blocks.{}.", index);
    blocks_.push_back({norm(block + "norm1"), biased(block + "attn.qkv", 3 * width_, width_),
                       biased(block + "attn.proj", width_, width_), norm(block + "norm2"),
                       biased(block + "mlp.linear_fc1", inner, width_),
                       biased(block + "mlp.linear_fc2", width_, inner)});
  }
  merger_norm_ = norm("merger.norm");
  merger_fc1_ = biased("merger.linear_fc1", kMergedPatches * width_, kMergedPatches * width_);
  merger_fc2_ = biased("merger.linear_fc2", text_width, kMergedPatches * width_);
  hidden_.fit(std::max({inner, kPatchValues, width_}));
}

void Tower::reserve(Allocator& allocator, ActivationMemory& memory, int patches) {
  const int most = kMergedPatches * most_rows_;
  patches = std::min(round_up(patches, kLeastPiecePatches), most);
  pixels_ = memory.values<uint8_t>(allocator, size_t{2} * 3 * kRowPixels * most_rows_);
  for (RowsView* view : {&residual_, &pending_}) *view = memory.rows(allocator, most, width_);
  turned_ = memory.rows(allocator, most, 3 * width_);
  input_ = memory.rows(allocator, patches, width_);
  hidden_.reserve(allocator, memory, patches);
  shelf_ = memory.rows(allocator, kShelfPictures * most_rows_, merger_fc2_.matrix->outputs());
}

void Tower::call_largest(Ops& ops) const {
  for (int stage = 0; stage <= 2 * std::ssize(blocks_); ++stage) run_stage(ops, {2, 2 * most_rows_}, 2, stage, 0);
}

int Tower::pieces(const Picture& picture) const {
  return (2 * static_cast<int>(blocks_.size()) + 1) * ceil_div(kMergedPatches * picture.rows(), input_.count);
}

void Tower::run(const Backend& backend, const Picture& picture, int piece, int shelf_row) const {
  for (size_t index = 0; piece == 0 && index < picture.frames.size(); ++index) {
    const std::vector<uint8_t>& rgb = picture.frames[index].rgb;
    backend.device.upload(pixels_ + index * rgb.size(), rgb.data(), rgb.size());
  }
  const int runs = ceil_div(kMergedPatches * picture.rows(), input_.count);
  run_stage(backend.ops,
            {picture.size.height / kPatchSide, picture.size.width / kPatchSide, piece % runs * input_.count},
            static_cast<int>(picture.frames.size()), piece / runs, shelf_row);
}

// A block has two stages, since attention needs the keys of all patches. The merger is the last. Each product's
// result is left pending, with its bias, for the next norm to add.
void Tower::run_stage(Ops& ops, Patches patches, int frames, int stage, int shelf_row) const {
  const int all = patches.rows * patches.columns;
  const int count = std::min(input_.count, all - patches.first);
  const RowsView residual = residual_.run(patches.first, count);
  const RowsView pending = pending_.run(patches.first, count);
  const RowsView input = input_.first(count);
  const auto centre = [&](const LayerNorm& norm, const Biased& last) {
    ops.run(op::AddAndCentre{norm, residual, pending, last.bias.data<float>(), input});
  };
  const auto activated = [&](const Biased& layer, RowsView in, Activation activation, RowsView out) {
    ops.run(op::Linear{*layer.matrix, in, out});
    ops.run(op::Activate{layer.bias.data<float>(), activation, out});
  };
  if (stage == 0) {
    const RowsView values = hidden_.view(count, kPatchValues);
    ops.run(op::CutPatches{
        {pixels_, frames, channels_last_}, {pos_embed_.data<float>(), table_side_}, patches, residual, values});
    ops.run(op::Linear{*patch_embed_.matrix, values, pending});
  }
  const size_t index = stage / 2;
  if (index == blocks_.size()) {
    const int rows = count / kMergedPatches;
    const RowsView hidden = hidden_.view(rows, kMergedPatches * width_);
    centre(merger_norm_, blocks_.back().fc2);
    activated(merger_fc1_, {input.data, rows, hidden.width, hidden.width}, Activation::kExactGelu, hidden);
    activated(merger_fc2_, hidden, Activation::kNothing, shelf_.run(shelf_row + patches.first / kMergedPatches, rows));
    return;
  }
  const Block& block = blocks_[index];
  if (stage % 2 == 0) {
    const RowsView turned = turned_.run(patches.first, count);
    centre(block.norm1, index == 0 ? patch_embed_ : blocks_[index - 1].fc2);
    ops.run(op::Linear{*block.qkv.matrix, input, turned});
    ops.run(op::TurnPatches{heads_, block.qkv.bias.data<float>(), patches, turned});
    return;
  }
  const RowsView hidden = hidden_.view(count, block.fc1.matrix->outputs());
  ops.run(op::AttendPatches{heads_, turned_.first(all), patches.first, input});
  ops.run(op::Linear{*block.proj.matrix, input, pending});
  centre(block.norm2, block.proj);
  activated(block.fc1, input, Activation::kTanhGelu, hidden);
  ops.run(op::Linear{*block.fc2.matrix, hidden, pending});
}

}  // namespace lockstep
