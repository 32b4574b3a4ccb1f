// The weights and shapes that each op takes. Vectors are fp32 in the backend's memory; a norm's vector is the whole
// multiplier, with any "1 +" already added.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "checkpoint/source.h"
#include "ops/adaptation.h"
#include "ops/batch.h"
#include "ops/expert_cache.h"
#include "ops/ranks.h"
#include "ops/tensor.h"

namespace lockstep {

// Which op a matrix serves, and so how its parts are joined. Parts share their column count but not their format.
struct MatrixLayout {
  enum class Kind : int32_t {
    kStacked,  // linear, embed, a router, a down projection: the parts, one under the other
    kGated,    // two parts, gate and up
    kHcDown,   // input_mix_weight_down, then block_inject_weight if there is one
    kHcUp,     // input_mix_weight_up
  };
  Kind kind = Kind::kStacked;
  int streams = 1;               // kHcDown and kHcUp
  int experts = 0;               // above 0, a bank: the parts of expert 0, then of expert 1, and so on
  ExpertCache* cache = nullptr;  // for a bank that is not all on the device
  bool on_host = false;          // for a table of which a pass reads a few rows: it may stay in host memory
};

// A matrix, or a bank of equal ones, packed as its backend likes.
//
// Block FP8, affine weights and GGUF's blocks are not exact in bf16, so a product never forms them. It sums code * x
// over a group of columns in fp32, from zero, and adds the groups in rising order: total = fma(scale, sum, total), and
// for affine weights then total = fma(bias, the group's sum of x, total). A backend may cut groups into equal smaller
// ones. A row that is read out, as by embed, is bf16(fma(scale, code, bias)).
class Matrix {
 public:
  Matrix(int outputs, int inputs) : outputs_(outputs), inputs_(inputs) {}
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;
  virtual ~Matrix() = default;

  [[nodiscard]] int outputs() const { return outputs_; }  // of all parts together; in a bank, of one expert
  [[nodiscard]] int inputs() const { return inputs_; }
  [[nodiscard]] virtual size_t size_bytes() const = 0;

 private:
  int outputs_;
  int inputs_;
};
using MatrixPtr = std::unique_ptr<Matrix>;

// x / sqrt(mean(x^2) + epsilon) * weight
struct Norm {
  Buffer weight;
  float epsilon = 0;
};

// down * (silu(gate * x) . (up * x))
struct Mlp {
  MatrixPtr gate_up;
  MatrixPtr down;
  std::shared_ptr<Adaptation> gate_up_adaptation = std::make_shared<Adaptation>();
  std::shared_ptr<Adaptation> down_adaptation = std::make_shared<Adaptation>();
  ColumnSplit hidden;  // of what `gate_up` makes and `down` takes
};

// Where a layer writes the experts that a row chose, best first. A page holds [position][layer][rank].
struct RouteNotes {
  size_t offset = 0;        // of the layer's, for a page's first position
  int position_values = 0;  // 0: it writes none

  [[nodiscard]] bool applies(const Batch& batch) const { return batch.notes_routes && position_values > 0; }
  [[nodiscard]] LOCKSTEP_HOST_DEVICE uint16_t* of(const Batch& batch, const RowInfo& row) const {
    std::byte* page = batch.memory.page_of(batch.segments[row.segment].lane, row.position);
    return reinterpret_cast<uint16_t*>(page + offset) + ptrdiff_t{row.position % kPageTokens} * position_values;
  }
};

struct Experts {
  MatrixPtr router;  // mlp.gate, then shared_expert_gate as one more row if there is a shared expert
  Mlp routed;        // banks
  Mlp shared;        // may be empty
  int count = 0;
  int chosen = 0;
  bool normalize = true;  // norm_topk_prob
  RouteNotes notes;

  void check() const;
};

struct HyperConnection {
  Norm norm;  // over each stream
  MatrixPtr down;
  MatrixPtr up;
  int streams = 0;
  int rank = 0;  // down has rank + streams rows if it makes gates, and rank rows in a final mixer
};

// The residual streams of a pass. A block's output waits in `pending` until the next op that reads the streams adds
// it: values[s] = bf16(fma(gates[s], pending, values[s])).
struct Residuals {
  RowsView values;         // [rows][streams * width]
  RowsView pending;        // [rows][width]; empty when nothing waits
  float* gates = nullptr;  // [rows][streams]
  bool gated = true;       // false: `pending` is added with gates of 1
};

// Its input row is in_proj_qkv, in_proj_z, in_proj_a, in_proj_b.
struct DeltaNet {
  int key_heads = 0;
  int value_heads = 0;
  int key_width = 0;  // of a head
  int value_width = 0;
  bool sigmoid_gate = false;  // else SiLU
  Buffer convolution;         // [channels][kConvolutionTaps]
  Buffer a_log;
  Buffer dt_bias;
  Norm norm;
  LayerBytes offset;
  // The output has the first value head of every key head, then the second of each, and so on.
  bool deals_heads = false;

  [[nodiscard]] int place_of(int head) const {
    return RowOrder{0, deals_heads ? key_heads : 1, value_heads / key_heads}.stored(head);
  }
};
inline constexpr int kConvolutionTaps = 4;

// Its input row is q_proj (each head's query, then its gate if `gated`), k_proj, v_proj, and with an indexer
// index_qk_proj (the query heads, then the raw key).
struct Attention {
  int query_heads = 0;
  int kv_heads = 0;
  int head_width = 0;
  bool gated = false;
  Norm query_norm;  // both empty in Llama
  Norm key_norm;
  int rotary_width = 0;
  Buffer frequencies;      // [rotary_width / 2]; the angle is the fp32 product with the position
  float rotary_scale = 1;  // multiplies the cosine and the sine
  SpatialPairs spatial;
  int index_heads = 0;  // 0: dense attention
  int index_width = 0;
  int index_block = 0;   // positions in a block; divides kPageTokens
  int index_budget = 0;  // positions
  Norm index_query_norm;
  Norm index_key_norm;
  LayerBytes offset;
};

// Its input row is key_proj * e (one key a stream), then value_proj * e.
struct Ngram {
  int streams = 0;
  int width = 0;     // of a stream
  int dilation = 0;  // positions between the convolution's taps
  Norm key_norm;
  Norm query_norm;
  Norm convolution_norm;
  Buffer convolution;  // [streams * width][kConvolutionTaps]
  LayerBytes offset;
};

struct LayerNorm {
  Buffer weight;
  Buffer bias;
};

struct TowerHeads {
  int count = 0;
  int width = 0;
  Buffer frequencies;  // [width / 4]
};

}  // namespace lockstep
