// Part of simd.cpp: a panel of weights times some inputs.
//
// A lane owns one output, and adds its terms in column order whatever tile it falls in. A few inputs meet each weight
// as it is decoded, and memory limits them. More share a chunk that is decoded into the first cache, and arithmetic
// does.

HWY_BEFORE_NAMESPACE();
namespace lockstep::HWY_NAMESPACE {

constexpr int kPanelVectors = kPanelRows / kWideLanes;
// A full tile's sums fill three quarters of the registers.
constexpr int kFullTileVectors = std::min(kPanelVectors, kRegisters == 32 ? 4 : 2);
constexpr int kFullTileInputs = kRegisters * 3 / 4 / kFullTileVectors;

// Few inputs take more vectors, so that their sums hide each other's latency.
constexpr int tile_vectors(int inputs) { return inputs <= 2 ? std::min(kPanelVectors, 4) : kFullTileVectors; }

struct Chunk {
  const uint32_t* words;
  const float* scales;  // [group][scale, bias][kPanelRows]
  int columns;
  int span;    // columns that are summed before their scale is applied, or all
  int planes;  // what is then applied: nothing, a scale, or a scale and a bias
};

// Bytes that a later step needs, to be fetched at an even pace.
struct Ahead {
  const std::byte* next;
  int size_bytes;
};

template <typename Codes, int Vectors, typename Sink, int... Index>
HWY_INLINE void decode_unit(const uint32_t* unit, const float* scales, Sink& sink,
                            std::integer_sequence<int, Index...> /*terms*/) {
  const auto hand_over = [&]<int Term>() HWY_ATTR __attribute__((always_inline)) {
    Wide weights[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) {
      weights[v] = decode_term<Codes, Term>(unit + v * kWideLanes, scales + v * kWideLanes);
    }
    sink.take(weights);
  };
  (hand_over.template operator()<Index>(), ...);
}

// Hands `sink` some columns of `Vectors` vectors of the chunk's rows, in order. A last column of padding is among them
// if the count is odd.
template <typename Codes, int Vectors, typename Sink>
HWY_INLINE void decode_columns(const Chunk& chunk, int first_row, unsigned first, unsigned end, Sink& sink) {
  const uint32_t* unit = chunk.words + first / Codes::kCodes * Codes::kWords * kPanelRows + first_row;
#pragma GCC unroll 1
  for (unsigned column = first; column < end; column += Codes::kCodes, unit += Codes::kWords * kPanelRows) {
    const float* scales = chunk.scales + column / std::max(Codes::kFoldedColumns, 1) * kPanelRows + first_row;
    sink.begin_unit();
    decode_unit<Codes, Vectors>(unit, scales, sink, std::make_integer_sequence<int, Codes::kCodes / kTermColumns>());
  }
}

template <int Inputs, int Vectors, int Fetches>
struct SumTile {
  static constexpr int kInputStride = sizeof(InputChunk) / sizeof(float);

  // An implicit constructor would not be compiled for the target, and so could not make NEON's vectors.
  HWY_INLINE SumTile(const std::byte* first_ahead, int64_t step) : ahead(first_ahead), ahead_step(step) {}

  HWY_INLINE void begin_unit() {
#pragma GCC unroll 16
    for (int line = 0; line < Fetches; ++line, ahead += ahead_step) __builtin_prefetch(ahead, 0, 2);
  }

  HWY_INLINE void take(const Wide* weights) {
#pragma GCC unroll 12
    for (int i = 0; i < Inputs; ++i) {
      const Wide input = hn::Set(kWide, in[i * kInputStride]);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) sums[i * Vectors + v] = add_term(input, weights[v], sums[i * Vectors + v]);
    }
    ++in;
  }

  static constexpr int offset_of(int t) { return t / Vectors * kSumStride + t % Vectors * kWideLanes; }

  const float* in;
  const std::byte* ahead;
  int64_t ahead_step;
  Wide sums[Inputs * Vectors];
};

// Adds a chunk's terms to the totals of `Inputs` inputs.
template <typename Codes, int Inputs>
void multiply_tile(const Chunk& chunk, const InputChunk* in, float* totals, Ahead ahead) {
  constexpr int kVectors = tile_vectors(Inputs);
  constexpr int kTiles = kPanelVectors / kVectors;
  constexpr int kSums = Inputs * kVectors;
  // A unit's cache lines, and in a format with scales one more for those.
  constexpr int kFetches = Codes::kCodes == 2 ? ceil_div(2, kTiles) : ceil_div(2 * Codes::kWords, kTiles) + 1;
  const int fetches = kTiles * ceil_div(chunk.columns, Codes::kCodes) * kFetches;
  SumTile<Inputs, kVectors, kFetches> tile(ahead.next, ceil_div(ahead.size_bytes, fetches));
  for (int row = 0; row < kPanelRows; row += kVectors * kWideLanes, totals += kVectors * kWideLanes) {
    const float* scales = chunk.scales + row;
    int group = kChunkColumns / chunk.span;  // the index of its sum
    for (int first = 0; first < chunk.columns; first += chunk.span, scales += chunk.planes * kPanelRows, ++group) {
#pragma GCC unroll 24
      for (int t = 0; t < kSums; ++t) {
        tile.sums[t] = chunk.planes == 0 ? hn::Load(kWide, totals + tile.offset_of(t)) : hn::Zero(kWide);
      }
      tile.in = in->terms + first / kTermColumns;
      decode_columns<Codes, kVectors>(chunk, row, first, std::min(first + chunk.span, chunk.columns), tile);
      const int planes = chunk.planes;
#pragma GCC unroll 24
      for (int t = 0; t < kSums; ++t) {
        float* stored = totals + tile.offset_of(t);
        const float* scale = scales + t % kVectors * kWideLanes;
        Wide total = tile.sums[t];
        if (planes > 0) total = hn::MulAdd(hn::Load(kWide, scale), total, hn::Load(kWide, stored));
        if (planes > 1) {
          total = hn::MulAdd(hn::Load(kWide, scale + kPanelRows), hn::Set(kWide, in[t / kVectors].sums[group]), total);
        }
        hn::Store(total, kWide, stored);
      }
    }
  }
}

struct DecodedColumns {
  HWY_INLINE void begin_unit() {}
  HWY_INLINE void take(const Wide* weights) {
    for (int v = 0; v < 2; ++v) hn::Store(hn::BitCast(kWideBits, weights[v]), kWideBits, out + v * kWideLanes);
    out += kPanelRows;
  }

  uint32_t* out;
};

template <typename Codes>
void decode_chunk(const Chunk& stored, uint32_t* out) {
  const Chunk chunk = stored;  // a copy, which the stores cannot alias
  for (int row = 0; row < kPanelRows; row += 2 * kWideLanes) {
    DecodedColumns sink{out + row};
    decode_columns<Codes, 2>(chunk, row, 0, chunk.columns, sink);
  }
}

using TileKernel = void (*)(const Chunk& chunk, const InputChunk* in, float* totals, Ahead ahead);

struct FormatKernels {
  void (*decode)(const Chunk& chunk, uint32_t* out);
  int direct_inputs;                  // more are served from a decoded chunk
  TileKernel tiles[kFullTileInputs];  // for one input, two, and so on
};

template <typename Codes, int... Index>
constexpr FormatKernels list_tiles(int direct_inputs, std::integer_sequence<int, Index...> /*tiles*/) {
  return {decode_chunk<Codes>, direct_inputs, {multiply_tile<Codes, Index + 1>...}};
}

template <typename Codes, int Inputs>
constexpr FormatKernels kFormatKernels =
    list_tiles<Codes>(Inputs, std::make_integer_sequence<int, std::min(Inputs, kFullTileInputs)>());

inline const FormatKernels& kernels_for(const PanelLayout& layout) {
  // Bf16 costs so little to decode that doing it for each of a few tiles beats storing it.
  constexpr int kDirectBf16Inputs = kTermColumns == 2 ? INT_MAX : kRegisters == 32 ? 3 * kFullTileInputs : 4;
  // Each tile costs build time, so only the common affine widths have more than one or two.
  constexpr int kDirectAffineInputs = kRegisters == 32 ? 8 : 2;
  if (layout.format == WeightFormat::kBf16) return kFormatKernels<Bf16Codes, kDirectBf16Inputs>;
  if (layout.format == WeightFormat::kNvfp4 || layout.format == WeightFormat::kMxfp4)
    return kFormatKernels<Nvfp4Codes, 2>;
  if (layout.format == WeightFormat::kMxfp8) return kFormatKernels<E4m3Codes<32>, 2>;
  if (layout.format == WeightFormat::kBlockFp8) return kFormatKernels<E4m3Codes<0>, 2>;
  if (layout.form.codes != BlockForm::Codes::kLinear) return kFormatKernels<AffineCodes<8>, kDirectAffineInputs>;
  if (layout.code_bits == 2) return kFormatKernels<AffineCodes<2>, 1>;
  if (layout.code_bits == 3) return kFormatKernels<AffineCodes<3>, 1>;
  if (layout.code_bits == 4) return kFormatKernels<AffineCodes<4>, kDirectAffineInputs>;
  if (layout.code_bits == 5) return kFormatKernels<AffineCodes<5>, 1>;
  if (layout.code_bits == 6) return kFormatKernels<AffineCodes<6>, 1>;
  return kFormatKernels<AffineCodes<8>, kDirectAffineInputs>;
}

inline void multiply_panel(const Panel& panel, PackedInputs in, int count, float* sums, const std::byte* ahead) {
  const PanelLayout layout = panel.layout;
  const FormatKernels& own = kernels_for(layout);
  // A unit of 3-bit codes has 32 columns, and no scale can be applied within it.
  const bool direct = count <= own.direct_inputs && (layout.code_bits != 3 || layout.group >= 32);
  const TileKernel* tiles = direct ? own.tiles : kFormatKernels<DecodedCodes, kFullTileInputs>.tiles;
  const int tile_count = ceil_div(count, kFullTileInputs);
  const int tile_inputs = count / tile_count;
  const int larger_tiles = count % tile_count;
  const int planes = layout.has_strips() ? 2 : layout.scale_bytes > 1 ? layout.planes() : 0;
  const int scale_bytes = layout.chunk_scale_bytes();
  const int chunk_bytes = layout.chunk_bytes();
  alignas(64) float scales[2 * kChunkColumns / 16 * kPanelRows];
  alignas(64) uint32_t widened[kChunkColumns / 4 * kPanelRows];
  alignas(64) uint32_t decoded[kChunkColumns / kTermColumns * kPanelRows];

  for (int i = 0; i < count; ++i) std::fill_n(sums + i * kSumStride, kPanelRows, 0.0F);
  const std::byte* stored = panel.data;
  for (int first = 0; first < layout.columns; first += kChunkColumns, stored += chunk_bytes) {
    float* scale = scales;
    if (layout.has_strips()) decode_records(layout.form, stored, scales);
    for (int at = 0; !layout.has_strips() && at < scale_bytes;
         at += kWideLanes * layout.scale_bytes, scale += kWideLanes) {
      hn::Store(load_scales(layout, stored + at), kWide, scale);
    }
    for (float* group = scales; layout.has_zero_points && group < scale; group += 2 * kPanelRows) {
      for (float* at = group; at < group + kPanelRows; at += kWideLanes) {
        hn::Store(hn::Mul(hn::Load(kWide, at), hn::Load(kWide, at + kPanelRows)), kWide, at + kPanelRows);
      }
    }
    Chunk chunk{reinterpret_cast<const uint32_t*>(stored + scale_bytes), scales,
                std::min(kChunkColumns, layout.columns - first), planes > 0 ? layout.group : kChunkColumns, planes};
    if (layout.form.codes != BlockForm::Codes::kLinear) {
      widen_strip(layout, stored, chunk.columns, widened);
      chunk.words = widened;
    }
    if (!direct) {
      own.decode(chunk, decoded);
      chunk.words = decoded;
    }
    const int share = (scale_bytes + (chunk_bytes - scale_bytes) / kChunkColumns * chunk.columns) / tile_count;
    for (int tile = 0, done = 0; tile < tile_count; ++tile, ahead += share) {
      const int inputs = tile_inputs + (tile < larger_tiles ? 1 : 0);
      tiles[inputs - 1](chunk, in.chunk_at(first) + done, sums + done * kSumStride, {ahead, share});
      done += inputs;
    }
  }
  if (panel.global_scale == 1) return;
  for (int i = 0; i < count; ++i) {
    for (float& sum : std::span(sums + i * kSumStride, kPanelRows)) sum *= panel.global_scale;
  }
}

inline void pack_input(const Bf16* in, int columns, bool with_sums, PackedInputs out) {
  for (int first = 0; first < columns; first += kChunkColumns) {
    InputChunk& chunk = *out.chunk_at(first);
    const int count = std::min(kChunkColumns, columns - first);
    store_terms(in + first, count, chunk.terms);
    if (!with_sums) continue;
    for (int quarter = 0; quarter < 4; ++quarter) {
      Wide parts = hn::Zero(kWide);
      for (int at = 32 * quarter; at < std::min(32 * (quarter + 1), count); at += kWideLanes) {
        parts = hn::Add(parts, load_bf16(kWide, in + first + at));
      }
      chunk.sums[4 + quarter] = total_of(parts);
    }
    for (int eighth = 0; eighth < 8; ++eighth) {
      Wide parts = hn::Zero(kWide);
      for (int at = 16 * eighth; at < std::min(16 * (eighth + 1), count); at += kWideLanes) {
        parts = hn::Add(parts, load_bf16(kWide, in + first + at));
      }
      chunk.sums[8 + eighth] = total_of(parts);
    }
    for (int node = 3; node > 0; --node) chunk.sums[node] = chunk.sums[2 * node] + chunk.sums[2 * node + 1];
  }
}

inline void round_sums(const float* sums, bool gated, RowsView out) {
  Bf16 spare[kPanelRows];
  for (int i = 0; i < out.count; ++i, sums += kSumStride) {
    Bf16* rounded = out.width == kPanelRows ? out.row(i) : spare;
    for (int at = 0; at < kPanelRows; at += kWideLanes) {
      Wide sum = hn::Load(kWide, sums + at);
      if (gated) sum = hn::Mul(hn::Mul(sum, sigmoid_of(sum)), hn::Load(kWide, sums + kPanelRows + at));
      store_bf16(sum, rounded + at);
    }
    if (rounded == spare) std::copy_n(spare, out.width, out.row(i));
  }
}

}  // namespace lockstep::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();
