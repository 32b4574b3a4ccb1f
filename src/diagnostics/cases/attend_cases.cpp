#include "diagnostics/cases/attend_reference.h"
#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/inputs.h"

namespace lockstep::contract {
namespace {

struct IndexerShape {
  int heads = 0;
  int width = 0;
  int block = 0;
  int budget = 0;
};

struct AttentionShape {
  int query_heads;
  int kv_heads;
  int head_width;
  int rotary_width;
  bool gated;
  bool normed;
  IndexerShape index;
  int longest_text = 4400;
  float rotary_scale = 1;
};

AttentionWeights draw_attention_weights(Trial& trial, const AttentionShape& shape, Attention& layer) {
  Dice dice(shape.head_width + shape.query_heads);
  AttentionWeights weights;
  if (shape.normed) {
    weights.query_norm = DrawnNorm(trial, dice, shape.head_width, layer.query_norm, 1.5F).weight;
    weights.key_norm = DrawnNorm(trial, dice, shape.head_width, layer.key_norm).weight;
  }
  if (shape.index.heads > 0) {
    weights.index_query_norm = DrawnNorm(trial, dice, shape.index.width, layer.index_query_norm).weight;
    weights.index_key_norm = DrawnNorm(trial, dice, shape.index.width, layer.index_key_norm).weight;
  }
  for (int pair = 0; pair < shape.rotary_width / 2; ++pair) {
    weights.frequencies.push_back(static_cast<float>(std::pow(1e4, -2.0 * pair / shape.rotary_width)));
  }
  layer.frequencies = trial.constant("the frequencies", weights.frequencies);
  return weights;
}

// With `budget_error`, a control: the backend is given another budget than the reference.
void check_attend(Trial& trial, const AttentionShape& shape, int budget_error = 0) {
  const IndexerShape& index = shape.index;
  const auto describe = [&](int budget) {
    return Attention{.query_heads = shape.query_heads,
                     .kv_heads = shape.kv_heads,
                     .head_width = shape.head_width,
                     .gated = shape.gated,
                     .rotary_width = shape.rotary_width,
                     .rotary_scale = shape.rotary_scale,
                     .index_heads = index.heads,
                     .index_width = index.width,
                     .index_block = index.block,
                     .index_budget = budget,
                     .offset = kLayerOffset};
  };
  Attention layer = describe(index.budget + budget_error);
  const AttentionWeights weights = draw_attention_weights(trial, shape, layer);
  const int queries = shape.query_heads * shape.head_width;
  const int first_index = queries * (shape.gated ? 2 : 1) + 2 * shape.kv_heads * shape.head_width;
  LaneOp op{{"projected", first_index + (index.heads + 1) * index.width},
            {"out", queries, Field::Role::kOutput},
            trial.backend.ops.layer_bytes(layer)};
  op.longest_text = shape.longest_text;
  op.threshold = index.budget;
  op.paged = true;
  if (budget_error != 0) op.most_lanes = 2;
  // When all the indexer's heads are alike, half of the blocks tie at zero.
  op.shape_input = [&](int position, std::span<Bf16> row) {
    for (int head = 1; position % 3 == 0 && head < index.heads; ++head) {
      std::copy_n(&row[first_index], index.width, &row[first_index + head * index.width]);
    }
  };
  op.launch = [&](const Batch& batch, RowsView in, RowsView out) {
    trial.backend.ops.run(op::Attend{layer, batch, in, out});
  };
  op.reference = [&](const Reading& reading) {
    return attention_reference(trial.pool, describe(index.budget), weights, reading);
  };
  check_lane_op(trial, op);
}

}  // namespace

void add_attend_cases(Cases& cases) {
  const auto add = [&](const std::string& name, const AttentionShape& shape) {
    cases.add("attend/" + name, [=](Trial& trial) { check_attend(trial, shape); });
  };
  add("dense 3 and 1 heads of 64", {3, 1, 64, 64, false, false, {}, 4400, 1.125F});
  add("dense 2 and 2 heads of 128", {2, 2, 128, 128, false, true, {}, 700});
  add("dense 2 and 1 heads of 256, gated", {2, 1, 256, 64, true, true, {}, 700});
  add("dense 18 and 1 heads of 24", {18, 1, 24, 12, true, true, {}, 400});
  add("indexed 4 and 2 heads of 256", {4, 2, 256, 64, true, true, {4, 128, 4, 64}});
  add("indexed 5 and 1 heads of 128", {5, 1, 128, 32, true, true, {3, 40, 8, 136}, 1200});
  add("indexed 2 and 1 heads of 64", {2, 1, 64, 16, false, true, {1, 64, 2, 600}, 1600});
  if (cases.published) {
    add("published", {24, 2, 256, 64, true, true, {4, 128, 4, 2048}});
    add("published dense", {8, 2, 256, 64, true, true, {}});
    add("published budget, 70000 positions", {4, 1, 64, 32, true, true, {4, 64, 2, 2048}, 70000});
    add("published dense, 40000 positions", {2, 1, 64, 32, false, true, {}, 40000});
  }
  cases.add_control("attend/one block too many", Gate::kReference, [](Trial& trial) {
    check_attend(trial, {2, 1, 64, 16, true, true, {2, 32, 4, 32}, 140}, 4);
  });
}

}  // namespace lockstep::contract
