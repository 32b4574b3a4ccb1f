// linear, on whole matrices and on subsets of their rows, and mlp.
#include <fmt/format.h>

#include "diagnostics/cases/cases.h"
#include "diagnostics/contract/row_op.h"
#include "diagnostics/matrices/host_matrix.h"
#include "models/shares.h"

namespace lockstep::contract {
namespace {

struct LinearPart {
  Stored stored;
  int rows;
};

struct LinearShape {
  int columns;
  std::vector<LinearPart> parts;
  HostMatrix::Options options;
  int most_rows = 4218;
};

using LinearFault = void (*)(Backend&, const HostMatrix&, RowsView in, RowsView out);

// Gate 1 takes every output of a small matrix. Of a large one it takes both edges and a seeded sample.
Approxes sampled_products(const HostMatrix& part, const Approxes& in, uint64_t seed) {
  constexpr int kSampled = 512;
  constexpr int kEdge = 32;
  if (part.outputs() <= kSampled) return part.times(in);
  Approxes products(part.outputs(), kUnchecked);
  Dice dice(seed);
  for (int at = 0; at < kSampled; ++at) {
    const int row = at < 2 * kEdge ? (part.outputs() - kEdge + at) % part.outputs() : dice.below(part.outputs());
    products[row] = part.times(row, in);
  }
  return products;
}

RowOp matrix_op(int columns, int rows, bool cancels) {
  RowOp op{.fields = {{"in", columns}, {"out", rows, Field::Role::kOutput}}};
  op.shape_input = [=](int row, int /*field*/, std::span<Bf16> values) {
    if (cancels && row % 2 == 1) add_cancelling_terms(values);
  };
  return op;
}

void check_linear(Trial& trial, const LinearShape& shape, LinearFault fault = nullptr) {
  Dice dice(shape.columns);
  std::vector<HostMatrix> parts;
  parts.reserve(shape.parts.size());
  for (const LinearPart& part : shape.parts)
    parts.emplace_back(dice, part.stored, part.rows, shape.columns, shape.options);
  const MatrixPtr matrix = load_parts(trial.backend, parts);
  RowOp op = matrix_op(shape.columns, matrix->outputs(), std::ranges::all_of(parts, &HostMatrix::cancels));
  op.most_rows = shape.most_rows;
  op.launch = [&](const RowPass& pass) { trial.backend.ops.run(op::Linear{*matrix, pass.views[0], pass.views[1]}); };
  op.reference = [&](const RowInputs& in) {
    Approxes out;
    for (const HostMatrix& part : parts) {
      std::ranges::copy(sampled_products(part, in.fields[0], bits_of(in.fields[0][0].value)), std::back_inserter(out));
    }
    for (Approx& sum : out) sum.variance = shape.options.coarse ? 0 : sum.variance;
    return std::vector{Approxes{}, out};
  };
  if (shape.options.coarse) {
    op.shape_input = [](int /*row*/, int /*field*/, std::span<Bf16> values) {
      for (Bf16& value : values) value = to_bf16(std::round(to_float(value)));
      add_cancelling_terms(values);
    };
  }
  MatrixPtr twin;
  if (int64_t{matrix->outputs()} * shape.columns < (1 << 20) && fault == nullptr) {
    std::vector<HostMatrix> twins;
    std::ranges::transform(parts, std::back_inserter(twins), &HostMatrix::plain_twin);
    twin = load_parts(trial.backend, twins);
    op.variant = [&](const RowPass& pass) { trial.backend.ops.run(op::Linear{*twin, pass.views[0], pass.views[1]}); };
  }
  if (fault != nullptr)
    op.tamper = [&](const RowPass& pass) { fault(trial.backend, parts[0], pass.views[0], pass.views[1]); };
  check_row_op(trial, op);
}

// As two ranks hold it: one has the rows before `first`, and the other the rest, in two runs.
void check_shares(Trial& trial, Stored stored, int rows, int columns, HostMatrix::Options options) {
  Dice dice(rows);
  const HostMatrix whole(dice, stored, rows, columns, options);
  const bool is_trellis = whole.source().format == WeightFormat::kTrellis;
  const int first = is_trellis ? kTurnedValues : 24;
  const int second = is_trellis ? kTurnedValues : 16;
  std::array parts = {cut_rows(whole.source(), {0, first}), cut_rows(whole.source(), {first, second}),
                      cut_rows(whole.source(), {first + second, rows - first - second})};
  parts[2].continues = true;
  const MatrixPtr matrix = load_part(trial.backend, whole);
  const MatrixPtr early = trial.backend.weights.load(std::span(parts).first(1), {});
  const MatrixPtr late = trial.backend.weights.load(std::span(parts).last(2), {});
  RowOp op = matrix_op(columns, rows, whole.cancels());
  op.most_rows = kControlRows;
  op.launch = [&](const RowPass& pass) { trial.backend.ops.run(op::Linear{*matrix, pass.views[0], pass.views[1]}); };
  op.variant = [&](const RowPass& pass) {
    trial.backend.ops.run(op::Linear{*early, pass.views[0], pass.views[1].columns(0, first)});
    trial.backend.ops.run(op::Linear{*late, pass.views[0], pass.views[1].columns(first, rows - first)});
  };
  op.reference = [&](const RowInputs& in) { return std::vector{Approxes{}, sampled_products(whole, in.fields[0], 1)}; };
  check_row_op(trial, op);
}

// Filled in two pieces that leave a gap, whose rows must stay zero.
void check_subset(Trial& trial, Stored stored, int full_rows, int columns, int rows) {
  Dice dice(full_rows);
  const HostMatrix full(dice, stored, full_rows, columns);
  const MatrixPtr loaded = load_part(trial.backend, full);
  std::vector<int32_t> taken(rows);
  for (int32_t& row : taken) row = dice.below(full_rows);
  taken.front() = full_rows - 1;
  const GuardedBytes list = guarded(trial, "the subset's rows", taken);
  const int gap_start = rows / 3;
  const int gap_end = gap_start + 5;
  const MatrixPtr subset = trial.backend.weights.make_subset(*loaded, rows, Fidelity::kExact, RunKind::kReal);
  trial.launch([&] {
    trial.backend.weights.fill_subset(*subset, *loaded, 0, list.data<int32_t>(), gap_start);
    trial.backend.weights.fill_subset(*subset, *loaded, gap_end, list.data<int32_t>() + gap_end, rows - gap_end);
  });
  list.expect_unchanged();

  RowOp op = matrix_op(columns, rows, full.cancels());
  op.most_rows = 129;
  op.launch = [&](const RowPass& pass) { trial.backend.ops.run(op::Linear{*subset, pass.views[0], pass.views[1]}); };
  op.reference = [&](const RowInputs& in) {
    Approxes out(rows, kUnchecked);
    for (int row = 0; row < rows; row += row < 100 || row + 100 > rows ? 1 : 97)
      out[row] = full.times(taken[row], in.fields[0]);
    std::fill(out.begin() + gap_start, out.begin() + gap_end, Approx{});
    return std::vector{Approxes{}, out};
  };
  check_row_op(trial, op);
}

struct MlpShape {
  int width;
  int hidden;
  Stored gate;
  Stored up;
  Stored down;
};

void check_mlp(Trial& trial, const MlpShape& shape, bool swapped = false) {
  Dice dice(shape.hidden);
  const HostMatrix gate(dice, shape.gate, shape.hidden, shape.width, {.gain = 2});
  const HostMatrix up(dice, shape.up, shape.hidden, shape.width);
  const HostMatrix down(dice, shape.down, shape.width, shape.hidden);
  const Mlp mlp{
      load_parts(trial.backend, swapped ? std::vector{up, gate} : std::vector{gate, up}, {MatrixLayout::Kind::kGated}),
      load_part(trial.backend, down)};
  RowOp op = matrix_op(shape.width, shape.width, gate.cancels());
  op.referenced_rows = 16;
  if (swapped) op.most_rows = kControlRows;
  op.launch = [&](const RowPass& pass) {
    trial.backend.ops.run(op::ApplyMlp{mlp, pass.batch, pass.views[0], pass.views[1]});
  };
  op.reference = [&](const RowInputs& in) { return std::vector{Approxes{}, gated_mlp(gate, up, down, in.fields[0])}; };
  check_row_op(trial, op);
}

float unrounded(float value) { return value; }

// Computes the product again on the host, in `slices` interleaved sums that `keep` rounds after each term.
void recompute(Backend& backend, const HostMatrix& matrix, RowsView in, RowsView out, int slices, float (*keep)(float),
               float (*keep_weight)(float) = unrounded) {
  for (int row = 0; row < in.count; ++row) {
    const std::vector<float> inputs = read_row(backend, in, row);
    std::vector<float> outputs(out.width);
    for (int column = 0; column < out.width; ++column) {
      const std::vector<float> weights = matrix.row(column);
      for (int slice = 0; slice < slices; ++slice) {
        float sum = 0;
        for (int at = slice; at < in.width; at += slices) sum = keep(sum + keep_weight(weights[at]) * inputs[at]);
        outputs[column] += sum;
      }
    }
    write_row(backend, out, row, outputs);
  }
}

void add_matrix_controls(Cases& cases) {
  cases.add_control("mlp/swapped inputs", Gate::kReference, [](Trial& trial) {
    check_mlp(trial, {64, 32, Stored::kBf16, Stored::kBf16, Stored::kBf16}, true);
  });
  cases.add_control("linear/a sum in bf16", Gate::kReference, [](Trial& trial) {
    check_linear(trial, {128, {{Stored::kBf16, 32}}, {.coarse = true}, kControlRows},
                 [](Backend& backend, const HostMatrix& matrix, RowsView in, RowsView out) {
                   recompute(backend, matrix, in, out, 1, round_to_bf16);
                 });
  });
  for (const auto& [name, stored] : {std::pair{"affine", Stored::kAffine4}, {"block-fp8", Stored::kBlockFp8}}) {
    const LinearShape shape{128, {{stored, 32}}, {}, kControlRows};
    cases.add_control(fmt::format("linear/{} weights rounded to bf16", name), Gate::kReference, [=](Trial& trial) {
      check_linear(trial, shape, [](Backend& backend, const HostMatrix& matrix, RowsView in, RowsView out) {
        recompute(backend, matrix, in, out, 1, unrounded, round_to_bf16);
      });
    });
  }
  cases.add_control("linear/a sum whose order follows the batch size", Gate::kInvariance, [](Trial& trial) {
    check_linear(trial, {256, {{Stored::kBf16, 64}}, {}, kControlRows},
                 [](Backend& backend, const HostMatrix& matrix, RowsView in, RowsView out) {
                   recompute(backend, matrix, in, out, in.count > 1 ? 1 : 2, unrounded);
                 });
  });
}

}  // namespace

void add_linear_cases(Cases& cases) {
  using enum Stored;
  const auto linear = [&](const std::string& name, const LinearShape& shape) {
    cases.add("linear/" + name, [=](Trial& trial) { check_linear(trial, shape); });
  };
  linear("bf16 13x8", {8, {{kBf16, 13}}});
  linear("bf16 141x200", {200, {{kBf16, 141}}});
  linear("bf16 40x2568 recipe", {2568, {{kBf16, 40}}, {.recipe = true}, 513});
  linear("f16 and f32 45x72", {72, {{kF16, 24}, {kF32, 21}}, {}, 129});
  linear("nvfp4 77x208", {208, {{kNvfp4, 77}}});
  linear("nvfp4 compressed 80x224", {224, {{kCompressedNvfp4, 48}, {kCompressedNvfp4, 32}}});
  linear("nvfp4 21x4096", {4096, {{kNvfp4, 21}}, {}, 129});
  linear("mxfp8 77x224", {224, {{kMxfp8, 77}}});
  linear("mixed 171x160", {160, {{kMxfp8, 70}, {kBf16, 6}, {kNvfp4, 41}, {kCompressedNvfp4, 48}, {kBf16, 6}}});
  linear("mixed 88x1120 recipe",
         {1120, {{kCompressedNvfp4, 32}, {kNvfp4, 19}, {kMxfp8, 27}, {kF32, 10}}, {.recipe = true}, 513});
  linear("mxfp8 32x6144", {6144, {{kMxfp8, 32}}, {}, 17});
  linear("mixed 816x512", {512, {{kBf16, 272}, {kMxfp8, 272}, {kNvfp4, 272}}, {}, 513});
  linear("exact sums 72x1024", {1024, {{kBf16, 24}, {kNvfp4, 24}, {kMxfp8, 24}}, {.coarse = true}, 513});
  linear("block-fp8 141x328", {328, {{kBlockFp8, 141}}});
  linear("block-fp8 f32 147x1160 recipe", {1160, {{kBlockFp8F32, 130}, {kBlockFp8, 17}}, {.recipe = true}, 513});
  linear("affine4 77x224", {224, {{kAffine4, 77}}});
  linear("affine2, 3 and 5 69x384", {384, {{kAffine2By64F16, 21}, {kAffine3, 29}, {kAffine5By128F32, 19}}, {}, 513});
  linear("affine6 and 8 71x192", {192, {{kAffine6, 35}, {kAffine8By64, 19}, {kBf16, 6}, {kAffine8F32, 11}}, {}, 513});
  linear("affine 75x1152 recipe",
         {1152, {{kAffine4By64F16, 24}, {kAffine4By128, 19}, {kAffine3, 17}, {kAffine6, 15}}, {.recipe = true}, 513});
  linear("fp8 77x224", {224, {{kFp8, 45}, {kFp8, 32}}, {}, 513});
  linear("fp8 by row 109x1120", {1120, {{kFp8ByRow, 70}, {kFp8ByRow, 33}, {kBf16, 6}}, {}, 513});
  linear("fp8 53x200 recipe", {200, {{kFp8ByRow, 21}, {kFp8, 32}}, {.recipe = true}, 129});
  linear("mxfp4 77x224", {224, {{kMxfp4, 77}}, {}, 513});
  linear("mxfp4 faint 43x160 recipe", {160, {{kMxfp4Faint, 19}, {kMxfp4, 24}}, {.recipe = true}, 129});
  linear("mxfp4 uneven 43x160", {160, {{kMxfp4Uneven, 19}, {kMxfp4, 24}}, {}, 129});
  linear("int4 and 3 123x192", {192, {{kInt4Symmetric, 37}, {kInt4By64, 45}, {kInt3ByRowF32, 41}}, {}, 513});
  linear("gptq and awq 194x512",
         {512, {{kGptq4By128F16, 72}, {kGptq8By256, 37}, {kGptqV2Of3F16, 45}, {kAwqF16, 40}}, {}, 513});
  const auto blocks = [&](int columns, std::initializer_list<const char*> types) {
    LinearShape shape{columns, {}, {}, 129};
    for (const char* type : types) shape.parts.push_back({blocks_of(type), 19});
    linear(fmt::format("{}, {} columns", fmt::join(types, " "), columns), shape);
  };
  blocks(160, {"Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "MXFP4"});
  blocks(192, {"Q2_0", "NVFP4"});
  blocks(256, {"Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"});
  blocks(256, {"IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"});
  blocks(1280, {"Q4_K", "IQ2_S"});
  linear(
      "exl3 beside bf16 299x200",
      {200,
       {{trellis_of(3), 141}, {trellis_of(8, Codebook::kMcg), 24}, {kBf16, 6}, {trellis_of(1, Codebook::k3inst), 128}},
       {},
       129});
  linear("exl3 in half widths 48x128",
         {128, {{trellis_of(1.5), 16}, {trellis_of(2.5), 16}, {trellis_of(3.5), 16}}, {}, 17});
  linear("exl3 40x1664", {1664, {{trellis_of(7), 40}}, {}, 1025});
  linear("Q5_0 in another order of rows 52x96", {96, {{blocks_of("Q5_0"), 52}}, {.row_order = {4, 2, 3, 4}}, 17});

  const auto shares = [&](const std::string& name, Stored stored, int rows, int columns,
                          HostMatrix::Options options = {}) {
    cases.add("linear/shares of " + name, [=](Trial& trial) { check_shares(trial, stored, rows, columns, options); });
  };
  shares("f16", kF16, 77, 72);
  shares("nvfp4", kCompressedNvfp4, 80, 224);
  shares("a recipe", kMxfp8, 77, 96, {.recipe = true});
  shares("block-fp8", kBlockFp8, 152, 200);
  shares("affine3", kAffine3, 77, 96);
  shares("fp8 by row", kFp8ByRow, 77, 96);
  shares("mxfp4", kMxfp4, 77, 96);
  shares("int3", kInt3ByRowF32, 77, 96);
  shares("gptq", kGptqV2Of3F16, 77, 128);
  shares("awq", kAwqF16, 72, 96);
  shares("Q4_K", blocks_of("Q4_K"), 77, 256);
  shares("Q5_0 in another order", blocks_of("Q5_0"), 52, 96, {.row_order = {4, 2, 3, 4}});
  shares("exl3", trellis_of(2.5), 300, 200);
  if (cases.published) {
    shares("published mxfp8", kMxfp8, 16384, 2560);
    shares("published exl3", trellis_of(3), 10240, 1024);
  }

  const auto subset = [&](const std::string& name, Stored stored, int full_rows, int columns, int rows) {
    cases.add("linear/subset " + name, [=](Trial& trial) { check_subset(trial, stored, full_rows, columns, rows); });
  };
  subset("bf16", kBf16, 211, 72, 75);
  subset("nvfp4", kCompressedNvfp4, 208, 96, 75);
  subset("mxfp8", kMxfp8, 211, 96, 75);
  subset("block-fp8", kBlockFp8, 300, 200, 75);
  subset("affine3", kAffine3, 211, 96, 75);
  subset("affine4", kAffine4By64F16, 211, 128, 75);
  subset("fp8 by row", kFp8ByRow, 211, 96, 75);
  subset("mxfp4", kMxfp4Faint, 211, 96, 75);
  subset("gptq", kGptq4By128F16, 211, 256, 75);
  subset("Q6_K", blocks_of("Q6_K"), 211, 256, 75);
  subset("IQ2_XXS", blocks_of("IQ2_XXS"), 211, 256, 75);

  const auto mlp = [&](const std::string& name, const MlpShape& shape) {
    cases.add("mlp/" + name, [=](Trial& trial) { check_mlp(trial, shape); });
  };
  mlp("bf16 136x88", {136, 88, kBf16, kBf16, kBf16});
  mlp("nvfp4 96x80", {96, 80, kCompressedNvfp4, kCompressedNvfp4, kNvfp4});
  mlp("mxfp8 96x160", {96, 160, kMxfp8, kMxfp8, kMxfp8});
  mlp("block-fp8 136x152", {136, 152, kBlockFp8, kBlockFp8, kBlockFp8F32});
  mlp("affine4 and 6 96x160", {96, 160, kAffine4, kAffine4, kAffine6});
  mlp("affine beside others 128x64", {128, 64, kAffine5By128F32, kBf16, kAffine2By64F16});
  mlp("fp8 96x160", {96, 160, kFp8, kFp8ByRow, kFp8ByRow});
  mlp("mxfp4 beside others 128x64", {128, 64, kMxfp4, kNvfp4, kMxfp4});
  mlp("int4 beside others 128x64", {128, 64, kAwqF16, kFp8ByRow, kInt4By64});
  mlp("int4 beside affine 128x64", {128, 64, kInt4By64, kAffine4, kAwqF16});
  mlp("Q4_K beside IQ2_XS 256x64", {256, 64, blocks_of("Q4_K"), blocks_of("IQ2_XS"), blocks_of("IQ4_NL")});
  mlp("exl3 136x152", {136, 152, trellis_of(4), trellis_of(5, Codebook::kMcg), trellis_of(6)});
  mlp("IQ1_S beside bf16 256x32", {256, 32, blocks_of("IQ1_S"), kBf16, blocks_of("Q8_0")});

  if (cases.published) {
    linear("published exl3", {6144, {{trellis_of(5), 2560}}, {}, 513});
    linear("published Q8_0", {2560, {{blocks_of("Q8_0"), 6144}}, {}, 513});
    mlp("published K types", {1024, 3584, blocks_of("Q4_K"), blocks_of("IQ4_XS"), blocks_of("Q6_K")});
    linear("published fp8 by row", {6144, {{kFp8ByRow, 2560}}, {}, 513});
    linear("published gptq", {2560, {{kGptq4By128F16, 640}}, {}, 513});
    linear("published deltanet in", {2560, {{kMxfp8, 10240}, {kMxfp8, 6144}, {kMxfp8, 48}, {kMxfp8, 48}}});
    linear("published attention in", {2560, {{kBf16, 12288}, {kBf16, 512}, {kBf16, 512}, {kBf16, 640}}});
    linear("published out mxfp8", {6144, {{kMxfp8, 2560}}});
    linear("published mxfp8, odd outputs", {2560, {{kMxfp8, 3083}}, {}, 513});  // which the piped product refuses
    linear("published out bf16", {6144, {{kBf16, 2560}}});
    linear("published tall", {512, {{kBf16, 8704}, {kMxfp8, 8704}, {kNvfp4, 8704}}, {}, 513});
    linear("published fc", {2560, {{kBf16, 2560}}});
    linear("published nvfp4", {2560, {{kNvfp4, 6144}}});
    linear("published affine4", {6144, {{kAffine4, 2560}}, {}, 513});
    linear("published lm_head", {2560, {{kBf16, 248320}}, {}, 129});
    subset("published", kBf16, 248320, 2560, 65536 + 1000);
    mlp("published dense", {1024, 3584, kBf16, kBf16, kBf16});
    mlp("published mxfp8", {2560, 640, kMxfp8, kMxfp8, kMxfp8});
  }
  add_matrix_controls(cases);
}

}  // namespace lockstep::contract
