// MLPs and experts. Ranks split both products of each by their outputs, and exchange what lies between them.
#include "base/error.h"
#include "models/blocks/layers.h"

namespace lockstep {
namespace {

// `modules` are those whose rows are split.
ColumnSplit split_outputs(const WeightLoader& loader, int width, std::initializer_list<std::string> modules) {
  int step = kRowAlignment;
  for (const std::string& module : modules) step = std::max(step, loader.row_step(module));
  return split_columns(loader.place(), width, step);
}

Mlp load_mlp(WeightLoader& loader, const std::string& prefix, const ColumnSplit& hidden, const ColumnSplit& outputs) {
  const int width = outputs.width;
  const int inner = hidden.width;
  const std::vector<WeightLoader::Part> gate_up = {{prefix + "gate_proj", inner, {own_rows(hidden)}},
                                                   {prefix + "up_proj", inner, {own_rows(hidden)}}};
  const std::vector<WeightLoader::Part> down = {{prefix + "down_proj", width, {own_rows(outputs)}}};
  return {loader.stack(gate_up, width, {MatrixLayout::Kind::kGated}), loader.stack(down, inner),
          loader.adaptable(gate_up, width), loader.adaptable(down, inner), hidden};
}

// Experts come stacked into three modules, fused into two tensors, or one by one.
Mlp load_expert_banks(WeightLoader& loader, const std::string& mlp, int experts, const ColumnSplit& outputs) {
  const std::string prefix = mlp + "experts.";
  const int width = outputs.width;
  const int inner = loader.config().size("moe_intermediate_size");
  Mlp banks{.hidden = split_outputs(loader, inner, {prefix + "0.gate_proj"})};
  const MatrixLayout gated{.kind = MatrixLayout::Kind::kGated, .experts = experts};
  const MatrixLayout stacked{.experts = experts};
  const auto load_own = [&](std::vector<MatrixSource> parts, const ColumnSplit& split, const MatrixLayout& layout) {
    for (MatrixSource& part : parts) part = cut_rows(std::move(part), own_rows(split));
    return loader.load(parts, layout);
  };
  TensorStore& tensors = loader.tensors();
  if (const std::string stack = mlp + "switch_mlp.";
      has_matrix(tensors, stack + "gate_proj") || has_matrix(tensors, stack + "down_proj")) {
    const std::vector<MatrixSource> gates = take_stacked_matrices(tensors, stack + "gate_proj", experts, inner, width);
    const std::vector<MatrixSource> ups = take_stacked_matrices(tensors, stack + "up_proj", experts, inner, width);
    std::vector<MatrixSource> pairs;
    for (int index = 0; index < experts; ++index) pairs.insert(pairs.end(), {gates[index], ups[index]});
    banks.gate_up = load_own(pairs, banks.hidden, gated);
    banks.down = load_own(take_stacked_matrices(tensors, stack + "down_proj", experts, width, inner), outputs, stacked);
  } else if (tensors.has(prefix + "gate_up_proj") || tensors.has(prefix + "down_proj")) {
    banks.gate_up =
        load_own(take_fused_matrices(tensors, prefix + "gate_up_proj", experts, 2, inner, width), banks.hidden, gated);
    banks.down =
        load_own(take_fused_matrices(tensors, prefix + "down_proj", experts, 1, width, inner), outputs, stacked);
  } else {
    std::vector<WeightLoader::Part> gate_up;
    std::vector<WeightLoader::Part> down;
    for (int index = 0; index < experts; ++index) {
      const std::string expert = prefix + std::to_string(index);
      gate_up.push_back({expert + ".gate_proj", inner, {own_rows(banks.hidden)}});
      gate_up.push_back({expert + ".up_proj", inner, {own_rows(banks.hidden)}});
      down.push_back({expert + ".down_proj", width, {own_rows(outputs)}});
    }
    banks.gate_up = loader.stack(gate_up, width, gated);
    banks.down = loader.stack(down, inner, stacked);
  }
  return banks;
}

Experts load_experts(WeightLoader& loader, const std::string& prefix, const ColumnSplit& outputs) {
  const Config& config = loader.config();
  Experts experts;
  experts.count = config.count("num_experts");
  experts.chosen = config.count("num_experts_per_tok", {}, experts.count);
  experts.notes = loader.give_route_notes(experts.chosen);
  experts.normalize = config.flag("norm_topk_prob", true);
  std::vector<WeightLoader::Part> router = {{prefix + "gate", experts.count}};
  if (config.integer("shared_expert_intermediate_size", 0) != 0) {
    router.push_back({prefix + "shared_expert_gate", 1});
    // Every rank makes all of its hidden values, which saves an exchange.
    const int inner = config.size("shared_expert_intermediate_size");
    experts.shared = load_mlp(loader, prefix + "shared_expert.", split_columns(loader.place(), inner, inner), outputs);
  }
  experts.router = loader.stack(router, outputs.width);
  experts.routed = load_expert_banks(loader, prefix, experts.count, outputs);
  if (const auto& cache = loader.survey().info.expert_cache) cache->set_router(*experts.router);
  return experts;
}

}  // namespace

FeedForward::FeedForward(WeightLoader& loader, const std::string& layer, MixerScratch& scratch) : scratch_(&scratch) {
  const Config& config = loader.config();
  const std::string activation = config.text("hidden_act", "silu");
  if (activation != "silu" && activation != "swish") config.refuse("hidden_act", "silu");
  const std::string prefix = layer + "mlp.";
  outputs_ = split_outputs(loader, config.size("hidden_size"),
                           {prefix + "down_proj", prefix + "shared_expert.down_proj", prefix + "experts.0.down_proj"});
  if (outputs_.is_split()) scratch.own.fit(outputs_.widest());
  if (config.has("num_experts")) {
    block_ = load_experts(loader, prefix, outputs_);
  } else {
    block_ = load_mlp(loader, prefix, split_outputs(loader, config.size("intermediate_size"), {prefix + "gate_proj"}),
                      outputs_);
  }
}

void FeedForward::forward(Ops& ops, const Batch& batch, RowsView in, RowsView out) const {
  const RowsView widest = scratch_->own.view(in.count, outputs_.widest());
  const RowsView own = outputs_.is_split() ? widest.columns(0, outputs_.own()) : out;
  if (const auto* experts = std::get_if<Experts>(&block_)) {
    ops.run(op::MixExperts{*experts, batch, in, own});
  } else {
    ops.run(op::ApplyMlp{std::get<Mlp>(block_), batch, in, own});
  }
  if (outputs_.is_split()) ops.run(op::Share{outputs_, widest, out});
}

}  // namespace lockstep
