// The hyper-connection read of a few rows and four streams, with bf16 weights or group scales: write-back, norm and
// down projection in one launch, and the up projection with the mix in another. Their own instructions limit both.
#include "backends/cuda/matmul/narrow.cuh"
#include "backends/cuda/ops/hc.cuh"

namespace lockstep::cuda {
namespace {

constexpr int kStreams = 4;
constexpr int kDownWarps = 12;
constexpr int kDownTokens = 4;
constexpr int kSumsBytes = kDownWarps * 4;  // of one row's sums of squares

// Group scales take more registers.
constexpr int down_warps(bool is_scaled) { return is_scaled ? 10 : kDownWarps; }

// A block takes one stream of up to `Tokens` rows, and some tiles; a thread norms eight columns of each row. Other
// blocks still read the old streams, so the new ones go to scratch, and HcUp moves them.
template <int Tokens, int Held, Twin T = Twin::kNone>
struct HcDown : NarrowKernel<> {
  static constexpr Format kFormat = T == Twin::kNone ? Format::kBf16 : Format::kScaled;
  static constexpr int kThreads = 32 * down_warps(T != Twin::kNone);
  NormTask norm;
  Packed weights;
  NarrowPlan plan;
  Output out;
  bool has_pending;
  bool is_gated;

  [[nodiscard]] Footprint footprint() const {
    return {.writes = {norm.written, norm.normed, static_cast<float*>(out.data)}};
  }

  __device__ __forceinline__ void run(Turn turn) const {
    const SharedAddress base = shared_base();
    const auto stream = static_cast<int>(blockIdx.y);
    const NarrowShare share(plan, static_cast<int>(blockIdx.x), norm.values.count);
    NarrowProduct<kFormat, T, Held, (Held > 0)> narrow(base, weights, plan);
    narrow.take_share(share.part, plan.tile_blocks);
    narrow.start(stream);
    const bool inside = thread_index() * 8 < norm.width;
    const int column = inside ? thread_index() * 8 : 0;
    const int offset = stream * norm.width + column;
    const Octet norm_weights = Octet::load(norm.weight + offset);
    const NarrowInput input(base, kFormat, weights, plan);
    const auto sink = consecutive_rows<RowSink<Output::Kind::kPartial>>(
        out, weights, stream * norm.values.count + share.first, share.count);
    const SharedAddress sums = base + kNarrowOwnOffset;
    if (thread_index() < Tokens * kDownWarps) store_shared(sums + 4 * thread_index(), 0U);
    const Bf16* own = norm.values.row(share.first) + offset;
    const Bf16* waiting = norm.pending.row(share.first) + column;
    const float* old_gates = norm.gates + share.first * kStreams + stream;
    int scratch_offset = share.first * norm.normed.stride + offset;
    compute_now(own);
    compute_now(waiting);
    compute_now(old_gates);
    compute_now(scratch_offset);
    __syncthreads();
    const auto arrive = [&]() LOCKSTEP_INLINED {
      turn.wait();

      // No load is conditional, so that none waits for another. With nothing pending, the streams stand in for it.
      uint4 values[Tokens];
      uint4 pending[Tokens];
      float gates[Tokens];
#pragma unroll
      for (int i = 0; i < Tokens; ++i) {
        const int row = i == 0 ? 0 : min(i, share.count - 1);
        values[i] = load_in_order(reinterpret_cast<const uint4*>(own + row * norm.values.stride));
        pending[i] = load_in_order(reinterpret_cast<const uint4*>(waiting + row * norm.pending.stride));
        gates[i] = load_in_order(old_gates + row * kStreams);
      }
      narrow.prepare();
      float squares[Tokens];
#pragma unroll
      for (int i = 0; i < Tokens; ++i) {
        if (!has_pending) pending[i] = {};
        squares[i] = write_back(values[i], pending[i], is_gated ? gates[i] : 1, inside);
      }
#pragma unroll
      for (int i = 0; i < Tokens; ++i) {
        if (thread_in_warp() == 0) store_shared(sums + i * kSumsBytes + 4 * warp_index(), bits_of(squares[i]));
      }
      __syncthreads();

      // Thread t of each warp finds the factor of row t % Tokens.
      float total = 0;
#pragma unroll
      for (int i = 0; i < kSumsBytes; i += 16) {
        const uint4 groups = load_shared_quad(sums + thread_index() % Tokens * kSumsBytes + i);
        for (const uint32_t group : {groups.x, groups.y, groups.z, groups.w}) total += __uint_as_float(group);
      }
      const float factors = norm_factor(norm, total);
#pragma unroll
      for (int i = 0; i < Tokens; ++i) {
        const uint4 result =
            normed(values[i], Tokens == 1 ? factors : __shfl_sync(kWholeWarp, factors, i), norm_weights);
        const bool live = inside && (i == 0 || i < share.count);
        if (live) store_shared(input.chunk(i, thread_index()), result);
        const int at = scratch_offset + i * norm.normed.stride;
        if (live && share.part == 0) *reinterpret_cast<uint4*>(norm.normed.data + at) = result;
        if (live && share.part == plan.tile_blocks - 1) *reinterpret_cast<uint4*>(norm.written.data + at) = values[i];
      }
      __syncthreads();
    };
    narrow.run_after(arrive, sink);
  }
};

// A tile is four columns of four streams. Thread 4 g + c has stream g % 4 of columns g / 4 and g / 4 + 2.
class MixSink {
 public:
  __device__ MixSink(RowsView normed, RowsView out, const NarrowShare& share, float scale, int tile, int tile_step,
                     int tiles)
      : out_(out.data), scale_(scale), tile_step_(tile_step), tiles_(tiles) {
    const int g = thread_in_warp() / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int token = thread_in_warp() % 4 * 2 + i;
      const int row = share.first + min(token, share.count - 1);
      from_[i] = normed.row(row) + (g % kStreams * out.width + 4 * min(tile, tiles - 1) + g / 4);
      to_[i] = row * out.stride + 4 * tile + g / 4;
      stores_[i] = token < share.count && g % kStreams == 0 ? 1 : 0;
      compute_now(from_[i]);
      compute_now(to_[i]);
      compute_now(stores_[i]);
    }
  }

  __device__ void load() {
#pragma unroll
    for (int i = 0; i < 4; ++i) inputs_[i] = from_[i % 2][i / 2 * 2];
  }

  __device__ __forceinline__ void operator()(int tile, const TileSums& sums) {
    float terms[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) terms[i] = mix_product(scaled(sums.at[i], scale_), to_float(inputs_[i]));
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t own = pack_bf16(terms[2 * half], terms[2 * half + 1]);
      float mixed[2] = {};
#pragma unroll
      for (int stream = 0; stream < kStreams; ++stream) {
        const uint32_t pair = stream == 0 ? own : __shfl_down_sync(kWholeWarp, own, 4 * stream);
        mixed[0] += low_float(pair);
        mixed[1] += high_float(pair);
      }
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        if (stores_[i] != 0) (out_ + to_[i])[2 * half] = to_bf16(mixed[i] * (1.0F / kStreams));
      }
    }
    if (tile + tile_step_ >= tiles_) return;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      from_[i] += 4 * tile_step_;
      to_[i] += 4 * tile_step_;
    }
    load();
  }

 private:
  Bf16* out_;
  float scale_;
  int tile_step_;
  int tiles_;
  const Bf16* from_[2];
  int to_[2];
  int stores_[2];
  Bf16 inputs_[4];
};

template <int Held, Twin T = Twin::kNone>
struct HcUp : NarrowKernel<> {
  static constexpr Format kFormat = T == Twin::kNone ? Format::kBf16 : Format::kScaled;
  static constexpr int kThreads = T != Twin::kNone ? 320 : 384;
  Packed weights;
  NarrowPlan plan;
  Partials partials;
  float down_scale;
  int rank;
  float* gates;
  RowsView normed;
  RowsView written;  // empty if nothing was pending
  RowsView values;
  RowsView out;

  // Four rows of one token's down projection, for one thread.
  struct Quad {
    const float* from;  // null past the block's tokens
    SharedAddress to;
    float* gates;  // where the rows past the rank go
  };

  __device__ Quad quad_at(int index, const NarrowShare& share, const NarrowInput& input) const {
    const int quads = rank / 4 + (gates != nullptr && share.part == 0 ? 1 : 0);
    const int token = small_quotient(index, quads);
    const int quad = index - token * quads;
    const int row = share.first + token;
    return {token < share.count ? partials.data + (row * partials.stride + 4 * quad) : nullptr,
            input.chunk(token, quad / 2) + quad % 2 * 8, 4 * quad == rank ? gates + row * kStreams : nullptr};
  }

  struct Shares {
    uint4 at[kStreams];
  };

  __device__ __forceinline__ Shares load(const float* from) const {
    Shares shares;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      shares.at[stream] =
          load_in_order(reinterpret_cast<const uint4*>(from + stream * partials.tokens * partials.stride));
    }
    return shares;
  }

  __device__ __forceinline__ void finish(const Quad& quad, const Shares& shares) const {
    float4 total{};
#pragma unroll
    for (const uint4 bits : shares.at) {
      total = plus(
          total, {__uint_as_float(bits.x), __uint_as_float(bits.y), __uint_as_float(bits.z), __uint_as_float(bits.w)});
    }
    const auto mean = [&](float sum) { return scaled(sum, down_scale) * (1.0F / kStreams); };
    const Bottleneck four({mean(total.x), mean(total.y), mean(total.z), mean(total.w)});
    if (quad.gates == nullptr) return store_shared(quad.to, four.hidden());
#pragma unroll
    for (int i = 0; i < kStreams; ++i) quad.gates[i] = four.gate(i);
  }

  // The block's share of the new streams, by its last warp, which has no other work.
  __device__ void move_streams(const NarrowShare& share) const {
    const int octets = values.width / 8;
#pragma unroll 1
    for (int i = share.part * 32 + thread_in_warp(); i < share.count * octets; i += plan.tile_blocks * 32) {
      const int token = small_quotient(i, octets);
      reinterpret_cast<uint4*>(values.row(share.first + token))[i - token * octets] =
          reinterpret_cast<const uint4*>(written.row(share.first + token))[i - token * octets];
    }
  }

  [[nodiscard]] Footprint footprint() const { return {.writes = {values, gates, out}, .releases_early = true}; }

  __device__ __forceinline__ void run(Turn turn) const {
    turn.release_early();
    const SharedAddress base = shared_base();
    const NarrowShare share(plan, static_cast<int>(blockIdx.x), out.count);
    NarrowProduct<kFormat, T, Held, (Held > 0)> narrow(base, weights, plan);
    narrow.take_share(share.part, plan.tile_blocks);
    narrow.start(0);
    const NarrowInput input(base, kFormat, weights, plan);
    MixSink sink(normed, out, share, weights.scale, narrow.first_tile(), narrow.tile_step(), weights.tiles);
    Quad quad = quad_at(thread_index(), share, input);
    compute_now(quad.from);
    compute_now(quad.to);
    compute_now(quad.gates);
    const bool more = share.count * (rank / 4 + 1) > static_cast<int>(blockDim.x);
    const auto arrive = [&]() LOCKSTEP_INLINED {
      turn.wait();
      sink.load();
      const Shares shares = load(quad.from != nullptr ? quad.from : partials.data);
      narrow.prepare();
      if (quad.from != nullptr) finish(quad, shares);
#pragma unroll 1
      for (int index = thread_index() + static_cast<int>(blockDim.x); more; index += static_cast<int>(blockDim.x)) {
        quad = quad_at(index, share, input);
        if (quad.from == nullptr) break;
        finish(quad, load(quad.from));
      }
      __syncthreads();
    };
    narrow.run_after(arrive, sink);
    if (thread_index() >= static_cast<int>(blockDim.x) - 32 && !written.empty()) move_streams(share);
  }
};

}  // namespace

bool read_few_rows(Context& context, HcTask task, const Packed& up, RowsView out) {
  NormTask& norm = task.norm;
  const int rows = out.count;
  const auto suits = [](const Packed& weights) {
    return (weights.format == Format::kBf16 || weights.has_group_scales()) && weights.scales == nullptr;
  };
  const int most_down_warps = down_warps(task.down.has_group_scales());
  const bool usual = norm.streams == kStreams && rows <= 3 * kDownTokens && norm.groups() <= most_down_warps &&
                     suits(task.down) && suits(up);
  if (!usual) return false;
  const int most_up_warps = (up.has_group_scales() ? HcUp<0, Twin::kFull>::kThreads : HcUp<0>::kThreads) / 32;
  // Every block norms its rows for itself, so two blocks a multiprocessor with half the rows each are quicker.
  const int block_tokens = rows <= kDownTokens ? 2 : kDownTokens;
  const int down_blocks = std::max(1, context.multiprocessors() / kStreams) * (rows > block_tokens ? 2 : 1);
  const NarrowPlan down_plan =
      plan_narrow(context, task.down, {rows, down_blocks, kDownTokens * kSumsBytes, block_tokens, most_down_warps});
  const NarrowPlan up_plan =
      plan_narrow(context, up, {.tokens = rows, .blocks = context.multiprocessors(), .most_warps = most_up_warps - 1});
  if (!narrow_pays(down_plan, task.down) || up_plan.tokens == 0) return false;

  const int stride = task.down.tiles * kTileRows;
  auto* sums = context.scratch<float>(static_cast<size_t>(kStreams) * rows * stride);
  norm.written = context.scratch_rows(rows, norm.values.width);
  const bool has_pending = !norm.pending.empty();
  const bool is_gated = has_pending && norm.gates != nullptr;
  if (!has_pending) norm.pending = norm.values;
  if (!is_gated) norm.gates = sums;

  const auto launch_down = [&]<int Tokens, int Held, Twin T = Twin::kNone>() {
    const Output partials{Output::Kind::kPartial, sums, stride, stride};
    launch(context, HcDown<Tokens, Held, T>{{}, norm, task.down, down_plan, partials, has_pending, is_gated},
           dim3(down_plan.blocks(), kStreams), down_plan.shared_bytes,
           32 * std::max({down_plan.warps, norm.groups(), 2}));
  };
  if (task.down.has_group_scales()) {
    with_scaled_twin(twin_for(task.down), [&]<Twin T>() {
      rows == 1               ? launch_down.template operator()<1, 0, T>()
      : down_plan.tokens == 2 ? launch_down.template operator()<2, 0, T>()
                              : launch_down.template operator()<kDownTokens, 0, T>();
    });
  } else if (!down_plan.is_short) {
    launch_down.operator()<kDownTokens, 0>();
  } else if (rows == 1) {
    launch_down.operator()<1, 3>();
  } else if (down_plan.tokens == 2) {
    launch_down.operator()<2, 2>();
  } else {
    launch_down.operator()<kDownTokens, 1>();
  }

  const auto launch_up = [&]<int Held, Twin T = Twin::kNone>() {
    const int warps = std::clamp(ceil_div(up_plan.tokens * (task.rank / 4 + 1), 32), up_plan.warps + 1, most_up_warps);
    launch(context,
           HcUp<Held, T>{{},
                         up,
                         up_plan,
                         {sums, 1, rows, stride},
                         task.down.scale,
                         task.rank,
                         task.gates,
                         norm.normed,
                         has_pending ? norm.written : RowsView{},
                         norm.values,
                         out},
           up_plan.blocks(), up_plan.shared_bytes, 32 * warps);
  };
  if (up.has_group_scales()) {
    with_scaled_twin(twin_for(up), [&]<Twin T>() { launch_up.template operator()<0, T>(); });
  } else {
    up_plan.is_short ? launch_up.operator()<2>() : launch_up.operator()<0>();
  }
  return true;
}

}  // namespace lockstep::cuda
