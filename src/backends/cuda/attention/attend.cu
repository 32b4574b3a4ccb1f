// Chooses the attention kernels and their grids. No choice here changes a bit of the result.
#include <algorithm>
#include <bit>
#include <climits>
#include <cmath>

#include "backends/cuda/attention/attend_index.cuh"
#include "backends/cuda/attention/attend_prepare.cuh"
#include "backends/cuda/attention/attend_spans.cuh"
#include "backends/cuda/ops/ops.h"

namespace lockstep::cuda {
namespace attention {
namespace {

// Bounds on the op's scratch.
constexpr size_t kMostScoreBytes = size_t{512} << 20;    // the indexer's scores
constexpr size_t kMostPartialBytes = size_t{128} << 20;  // partial sums

constexpr int kMaxIndexHeads = 32;
constexpr int kFewRows = 4;    // reading each one's keys apart costs less than a second launch
constexpr int kEarlyRows = 8;  // so few leave the memory idle, for the next launch's weights

int padded_width(int head_width) { return std::max(64, static_cast<int>(std::bit_ceil<unsigned>(head_width))); }

int capacity(const Batch& batch) { return batch.memory.pages_per_lane * kPageTokens; }

void expect_width(const char* key, int width, int most, int rotary_width) {
  if (width <= 0 || width > most || width % kRowAlignment != 0) {
    fail("{}: the CUDA backend needs a multiple of {} up to {}, found {}", key, kRowAlignment, most, width);
  }
  if (rotary_width < 0 || rotary_width > width || rotary_width % 2 != 0) {
    fail("partial_rotary_factor: expected an even width up to {} ({}), found {}", key, width, rotary_width);
  }
}

void expect_indexer(const Attention& layer) {
  expect_width("indexer_head_dim", layer.index_width, kIndexWidth, layer.rotary_width);
  if (layer.index_heads > kMaxIndexHeads) {
    fail("indexer_n_heads: the CUDA backend takes up to {}, found {}", kMaxIndexHeads, layer.index_heads);
  }
  if (layer.index_block <= 0 || kPageTokens % layer.index_block != 0) {
    fail("indexer_compress_ratio: expected a divisor of {}, found {}", kPageTokens, layer.index_block);
  }
  if (layer.index_budget < layer.index_block) {
    fail("indexer_budget: expected at least one block of {}, found {}", layer.index_block, layer.index_budget);
  }
}

Arguments arguments_of(Context& context, const Attention& layer, const Batch& batch, RowsView projected, RowsView out) {
  Arguments args{.batch = batch,
                 .projected = projected,
                 .out = out,
                 .pages = batch.memory.pages + layer.offset.page,
                 .query_heads = layer.query_heads,
                 .kv_heads = layer.kv_heads,
                 .group = layer.query_heads / layer.kv_heads,
                 .head_width = layer.head_width,
                 .padded_width = padded_width(layer.head_width),
                 .gated = layer.gated,
                 .score_scale = kLog2E / std::sqrt(static_cast<float>(layer.head_width))};
  const auto rows = static_cast<size_t>(batch.row_count);
  args.queries = context.scratch<Bf16>(rows * args.query_heads * args.padded_width);
  if (layer.index_heads == 0) return args;
  args.index_heads = layer.index_heads;
  args.block_shift = std::countr_zero<unsigned>(layer.index_block);
  args.budget_blocks = layer.index_budget / layer.index_block;
  args.first_sparse = (args.budget_blocks + 1) * layer.index_block - 1;
  args.index_queries = context.scratch<Bf16>(rows * args.index_heads * kIndexWidth);
  args.chosen = context.scratch<int32_t>(rows * (args.budget_blocks + 1));
  return args;
}

void prepare(Context& context, const Attention& layer, const Arguments& args) {
  const auto view = [](const Norm& norm) { return HeadNorm{norm.weight.data<float>(), norm.epsilon}; };
  const int key_tasks = layer.kv_heads + (layer.index_heads > 0 ? 1 : 0);
  const Preparation how{.query_norm = view(layer.query_norm),
                        .key_norm = view(layer.key_norm),
                        .index_query_norm = view(layer.index_query_norm),
                        .index_key_norm = view(layer.index_key_norm),
                        .frequencies = layer.frequencies.data<float>(),
                        .rotary_pairs = layer.rotary_width / 2,
                        .rotary_scale = layer.rotary_scale,
                        .spatial = layer.spatial,
                        .index_width = layer.index_width,
                        .tasks = key_tasks + (args.out.empty() ? 0 : layer.query_heads + layer.index_heads),
                        .early = !args.out.empty() && capacity(args.batch) > args.first_sparse};
  launch(context, Prepare{{}, args, how}, dim3(args.batch.row_count, ceil_div(how.tasks, kPrepareWarps)));
}

// A long pass is taken in ranges of rows, to bound the scores' memory.
void choose_blocks(Context& context, const Arguments& args) {
  const int rows = args.batch.row_count;
  const int stride = round_up(capacity(args.batch) >> args.block_shift, Score::kThreads);
  const int range_rows = static_cast<int>(std::clamp<size_t>(kMostScoreBytes / sizeof(float) / stride, 1, rows));
  float* values = context.scratch<float>(static_cast<size_t>(range_rows) * stride);
  const int query_bytes = args.index_heads * Score::kChunks * 16;
  const int tile_rows = std::min({32, round_up(rows, 8), Score::kMaxSharedBytes / query_bytes / 8 * 8});
  for (int first = 0; first < rows; first += range_rows) {
    const Scores scores{values, stride, {first, std::min(first + range_rows, rows), tile_rows}};
    const int tiles = scores.tiling.tiles(args.batch);
    const int shares = std::min(std::max(2 * context.multiprocessors() / tiles, 16), stride / Score::kThreads);
    launch(context, Score{{}, args, scores}, dim3(tiles, shares), static_cast<size_t>(tile_rows) * query_bytes);
    const int selects = scores.tiling.end_row - first;
    if (rows <= context.multiprocessors()) {
      launch(context, Select<1024>{{}, args, scores}, selects);
    } else {
      launch(context, Select<256>{{}, args, scores}, selects);
    }
  }
}

template <typename K>
void launch_spans(Context& context, K kernel, dim3 grid) {
  const bool lone = static_cast<int64_t>(grid.x) * grid.y * grid.z <= context.multiprocessors();
  kernel.stages = context.hopper() ? 3 : 2;
  const int deep_bytes = lone ? K::kHopperSharedBytes : K::kDeepSharedBytes;
  launch(context, kernel, grid, context.hopper() ? deep_bytes : K::kMaxSharedBytes);
}

template <int Width>
void attend_spans(Context& context, const Arguments& args) {
  const Batch& batch = args.batch;
  const Tiling tiling{0, batch.row_count, kSharingTeams * kTeamPairs / args.group};
  const bool shares_tiles = tiling.tile_rows > 1 && batch.row_count > std::max(kFewRows, batch.segment_count);
  const bool takes_single_rows = !shares_tiles || capacity(batch) > args.first_sparse;
  const int row_teams = batch.row_count * ceil_div(args.group, kTeamPairs);

  const int spans = span_of(std::min(capacity(batch), args.first_sparse) - 1) + 1;
  const auto shares_for = [&](int blocks) {
    return std::clamp(context.multiprocessors() / (blocks * args.kv_heads), 1, spans);
  };
  int row_shares = shares_for(row_teams);
  int tile_shares = 1;
  if (shares_tiles) {
    tile_shares = shares_for(std::max(batch.segment_count, ceil_div(batch.row_count, tiling.tile_rows)));
  }
  const size_t results = static_cast<size_t>(batch.row_count) * args.query_heads * spans;
  const size_t most_results = kMostPartialBytes / sizeof(float) / Width;
  const bool merges = results <= most_results && (shares_tiles ? tile_shares : row_shares) > 1;
  Partials partials;
  if (merges || context.sizing()) {
    const size_t held = std::min(results, most_results);
    partials = {context.scratch<float>(held * Width), context.scratch<Softmax>(held), spans};
  } else {
    row_shares = tile_shares = 1;
  }

  if (takes_single_rows) {
    launch_spans(context, Spans<Width, 1>{{}, args, partials, tiling, shares_tiles ? args.first_sparse : 0},
                 dim3(row_teams, row_shares, args.kv_heads));
  }
  if (shares_tiles) {
    launch_spans(context, Spans<Width, kSharingTeams>{{}, args, partials, tiling, 0},
                 dim3(tiling.tiles(batch), tile_shares, args.kv_heads));
  }
  if (!merges) return;
  launch(context, Merge{{}, args, partials, batch.row_count <= kEarlyRows},
         dim3(batch.row_count, ceil_div(args.query_heads, Merge::kHeads)));
}

}  // namespace
}  // namespace attention

LayerBytes layer_bytes(const Attention& layer) {
  attention::expect_width("head_dim", layer.head_width, attention::kMaxHeadWidth, layer.rotary_width);
  if (layer.kv_heads <= 0 || layer.query_heads <= 0 || layer.query_heads % layer.kv_heads != 0) {
    fail("num_attention_heads: expected a multiple of the {} KV heads, found {}", layer.kv_heads, layer.query_heads);
  }
  int values = kPageTokens * layer.kv_heads * 2 * attention::padded_width(layer.head_width);
  if (layer.index_heads > 0) {
    attention::expect_indexer(layer);
    values += (kPageTokens + kPageTokens / layer.index_block) * attention::kIndexWidth;
  }
  return {.page = values * sizeof(Bf16)};
}

void run(Context& context, const op::Attend& call) {
  const auto& [layer, batch, projected, out] = call;
  const attention::Arguments args = attention::arguments_of(context, layer, batch, projected, out);
  attention::prepare(context, layer, args);
  if (out.empty()) return;
  if (attention::capacity(batch) > args.first_sparse) attention::choose_blocks(context, args);
  if (args.padded_width == 64) return attention::attend_spans<64>(context, args);
  if (args.padded_width == 128) return attention::attend_spans<128>(context, args);
  attention::attend_spans<256>(context, args);
}

}  // namespace lockstep::cuda
