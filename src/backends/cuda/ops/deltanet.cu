#include <algorithm>
#include <cmath>

#include "backends/cuda/ops/deltanet_prompt.cuh"
#include "backends/cuda/ops/deltanet_window.cuh"
#include "backends/cuda/ops/ops.h"

namespace lockstep::cuda {
namespace delta_net {
namespace {

constexpr int kMostScanLayers = 8;
constexpr int kEarlyRows = 8;  // so few leave the memory idle, for the next launch's weights

void expect_head_width(const char* key, int width) {
  if (width <= 0 || width > kWidth || width % kRowAlignment != 0) {
    fail("{}: the CUDA backend needs a multiple of {} up to {}, found {}", key, kRowAlignment, kWidth, width);
  }
}

void read_windows(Context& context, const Arguments& args) {
  const Batch& batch = args.batch;
  const Window kernel{{}, args, batch.row_count <= kEarlyRows};
  // Few rows gain more from starting beside the launch before.
  const bool lone = context.hopper() && batch.segment_count * args.value_heads <= context.multiprocessors() &&
                    batch.row_count > kEarlyRows;
  launch(context, kernel, dim3(args.value_heads / args.key_heads, args.key_heads, batch.segment_count),
         lone ? kLoneBlockSharedBytes : Window::kMaxSharedBytes);
}

void read_prompts(Context& context, const Arguments& args) {
  const int chunks = ceil_div(args.batch.row_count, kChunk);
  const Prepared prepared{context.scratch<PreparedKeys>(static_cast<size_t>(chunks) * args.key_heads),
                          context.scratch<PreparedHead>(static_cast<size_t>(chunks) * args.value_heads),
                          context.scratch<Outputs>(static_cast<size_t>(chunks) * args.value_heads)};
  launch(context, Prepare{{}, args, prepared}, dim3(args.key_heads, chunks));
  launch(context, Scan{{}, args, prepared},
         dim3(args.value_heads * kScanBlocksPerHead, std::min(args.batch.segment_count, kMostScanLayers)),
         context.hopper() ? Scan::kHopperSharedBytes : Scan::kMaxSharedBytes);
  launch(context, Finish{{}, args, prepared}, dim3(ceil_div(args.value_heads, Finish::kWarps), chunks));
}

}  // namespace
}  // namespace delta_net

LayerBytes layer_bytes(const DeltaNet& layer) {
  delta_net::expect_head_width("linear_key_head_dim", layer.key_width);
  delta_net::expect_head_width("linear_value_head_dim", layer.value_width);
  if (layer.key_heads <= 0 || layer.value_heads <= 0 || layer.value_heads % layer.key_heads != 0) {
    fail("linear_num_value_heads: expected a multiple of the {} key heads, found {}", layer.key_heads,
         layer.value_heads);
  }
  const size_t logged = 2 * layer.key_heads * layer.key_width + layer.value_heads * (layer.value_width + 2);
  return {.slot = round_up<size_t>(sizeof(delta_net::SavedHead) * layer.value_heads, 256),
          .log_row = round_up<size_t>(logged * sizeof(Bf16), 256)};
}

void run(Context& context, const op::Recur& call) {
  const auto& [layer, batch, projected, out] = call;
  const delta_net::Arguments args{
      .batch = batch,
      .projected = projected,
      .out = out,
      .offset = layer.offset,
      .convolution = layer.convolution.data<float4>(),
      .a_log = layer.a_log.data<float>(),
      .dt_bias = layer.dt_bias.data<float>(),
      .norm = layer.norm.weight.data<float>(),
      .epsilon = layer.norm.epsilon,
      .query_scale = 1 / std::sqrt(static_cast<float>(layer.key_width)),
      .key_heads = layer.key_heads,
      .value_heads = layer.value_heads,
      .key_width = layer.key_width,
      .value_width = layer.value_width,
      .key_head_step = layer.value_width * (layer.deals_heads ? 1 : layer.value_heads / layer.key_heads),
      .value_head_step = layer.value_width * (layer.deals_heads ? layer.key_heads : 1),
      .sigmoid_gate = layer.sigmoid_gate,
      // Rounds that only decode stay under this, and do not pay for three empty launches.
      .splits_prompts = batch.row_count > 56 + 8 * batch.segment_count};
  delta_net::read_windows(context, args);
  // The largest pass may have so many segments that it is not split, while a smaller one is.
  if (args.splits_prompts || context.sizing()) delta_net::read_prompts(context, args);
}

}  // namespace lockstep::cuda
