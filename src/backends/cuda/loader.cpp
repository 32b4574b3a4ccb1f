#include "backends/cuda/loader.h"

#include <algorithm>

#include "backends/cuda/packing_plan.h"
#include "backends/cuda/probes.h"
#include "base/error.h"

namespace lockstep::cuda {
namespace {

using Kind = MatrixLayout::Kind;

constexpr size_t kKeptStagingBytes = Uploader::kWindowBytes * 5 / 4;  // with room to expand compressed scales
constexpr size_t kMostBatchParts = 256;
// Room for a batch's lists of parts and recipes.
constexpr size_t kListBytes = kMostBatchParts * (sizeof(StoredPart) + 4 * sizeof(RecipeFill)) + 512;

size_t staged_bytes(size_t size_bytes) { return round_up<size_t>(size_bytes, 256); }

size_t stored_bytes(const MatrixSource& part) {
  return staged_bytes(part.codes.size_bytes) + staged_bytes(part.scales.size_bytes) +
         staged_bytes(part.biases.size_bytes) + staged_bytes(part.scale_exceptions.size_bytes);
}

size_t expanded_bytes(const MatrixSource& part) {
  return part.compressed_scales ? staged_bytes(static_cast<size_t>(part.rows) * part.columns / 16) : 0;
}

// How many of the first parts one window holds; at least one.
size_t batch_parts(std::span<const MatrixSource> parts) {
  size_t count = 0;
  for (size_t total = kListBytes; count < std::min(parts.size(), kMostBatchParts); ++count) {
    total += stored_bytes(parts[count]);
    if (total > Uploader::kWindowBytes) break;
  }
  return std::max<size_t>(count, 1);
}

// Hands out staging memory: what is uploaded from its start, and what the GPU makes from its end.
class StagingPlan {
 public:
  explicit StagingPlan(const Buffer& memory) : memory_(memory.data()), made_from_(memory.size_bytes()) {}

  StoredPart place(const MatrixSource& part, const Placement& placement) {
    StoredPart stored{.codes = bring(part.codes),
                      .scales = bring(part.scales),
                      .biases = bring(part.biases),
                      .format = part.format,
                      .scale_type = part.scale_type,
                      .bits = part.bits,
                      .group = part.group,
                      .rows = part.rows,
                      .columns = part.columns,
                      .placement = placement};
    if (!part.compressed_scales) return stored;
    stored.compressed_scales = std::exchange(stored.scales, reserve(expanded_bytes(part)));
    stored.exceptions = reinterpret_cast<const uint32_t*>(bring(part.scale_exceptions));
    stored.exception_count = static_cast<int>(part.scale_exceptions.size_bytes / sizeof(uint32_t));
    return stored;
  }

  template <typename T>
  StagedList<T> place(const std::vector<T>& list) {
    return {list, reinterpret_cast<const T*>(upload(std::as_bytes(std::span(list))))};
  }

  [[nodiscard]] const std::vector<Uploader::Range>& ranges() const { return ranges_; }
  [[nodiscard]] const std::vector<RecipeFill>& fills() const { return fills_; }

 private:
  uint8_t* reserve(size_t size_bytes) {
    made_from_ -= staged_bytes(size_bytes);
    return reinterpret_cast<uint8_t*>(memory_ + made_from_);
  }

  uint8_t* upload(std::span<const std::byte> bytes) {
    ranges_.push_back({bytes, uploaded_});
    uploaded_ += staged_bytes(bytes.size());
    return reinterpret_cast<uint8_t*>(memory_ + ranges_.back().offset);
  }

  uint8_t* bring(const ByteSource& source) {
    if (!source.recipe) return upload({source.mapped, source.size_bytes});
    uint8_t* at = reserve(source.size_bytes);
    const auto words = static_cast<int64_t>(ceil_div(source.size_bytes, sizeof(uint64_t)));
    fills_.push_back({*source.recipe, reinterpret_cast<uint64_t*>(at), words});
    return at;
  }

  std::byte* memory_;
  size_t uploaded_ = 0;
  size_t made_from_;
  std::vector<Uploader::Range> ranges_;
  std::vector<RecipeFill> fills_;
};

void allocate_zeros(Context& context, Band& band) {
  band.data = allocate_device(band.packed.bank_bytes() * band.packed.banks);
  band.packed.data = band.data.data();
  check(cudaMemsetAsync(band.packed.data, 0, band.data.size_bytes(), context.stream()), "clearing a matrix");
}

void load_row_scales(Context& context, Band& band, std::span<const MatrixSource> parts,
                     std::span<const Placement> placements) {
  Packed& packed = band.packed;
  const bool is_unsigned = packed.has_group_scales() && packed.layout.codes == ScaledLayout::Codes::kUnsigned;
  const float makeup = packed.format == Format::kNvfp4 ? kNvfp4Makeup : is_unsigned ? kUnsignedMakeup : 1;
  packed.scale = parts.front().global_scale * makeup;
  if (std::ranges::all_of(parts,
                          [&](const MatrixSource& part) { return part.global_scale == parts[0].global_scale; })) {
    return;
  }
  packed.tiles_share_scales = placements.front().layout.kind != Kind::kHcDown;
  std::vector<float> scales(static_cast<size_t>(packed.tiles_share_scales ? packed.banks : packed.tiles) * kTileRows);
  for (size_t i = 0; i < parts.size(); ++i) {
    const int rows = packed.tiles_share_scales ? std::min(parts[i].rows, kTileRows) : parts[i].rows;
    for (int row = 0; row < rows; ++row) {
      const int packed_row = placements[i].packed_row(row, parts[i].rows);
      const int index =
          packed.tiles_share_scales ? placements[i].bank * kTileRows + packed_row % kTileRows : packed_row;
      scales[index] = parts[i].global_scale * makeup;
    }
  }
  band.scales = allocate_device(scales.size() * sizeof(float));
  packed.scales = band.scales.data<float>();
  check(cudaMemcpyAsync(band.scales.data(), scales.data(), band.scales.size_bytes(), cudaMemcpyHostToDevice,
                        context.stream()),
        "uploading scales");
}

}  // namespace

Loader::Loader(Context& context)
    : context_(context), uploader_(context, times_), unfit_(allocate_device(sizeof(int32_t))) {}

void Loader::wait() {
  add_time(times_.waiting_seconds, [&] { check(cudaStreamSynchronize(context_.stream()), "packing weights"); });
}

void Loader::pack(std::span<const MatrixSource> parts, std::span<const Placement> placements, const Packed& packed) {
  size_t needed = staged_bytes(kListBytes);
  for (const MatrixSource& part : parts) needed += stored_bytes(part) + expanded_bytes(part);
  Staging& staging = staging_.at(batches_++ % staging_.size());
  if (needed > staging.memory.size_bytes()) {
    wait();
    add_time(times_.allocating_seconds, [&] {
      staging.memory = {};
      staging.memory = allocate_device(std::max(needed, kKeptStagingBytes));
    });
  }
  StagingPlan plan(staging.memory);
  std::vector<StoredPart> stored;
  stored.reserve(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) stored.push_back(plan.place(parts[i], placements[i]));
  const StagedParts staged = plan.place(stored);
  const StagedList<RecipeFill> fills = plan.place(plan.fills());
  uploader_.upload(plan.ranges(), staging.memory.data(), staging.packed);
  fill_from_recipes(context_, fills);
  repack(context_, staged, packed, unfit_.data<int32_t>());
  check(cudaEventRecord(staging.packed.get(), context_.stream()), "packing weights");
}

void Loader::expect_fit(std::span<const MatrixSource> parts) {
  wait();
  int32_t unfit = 0;
  check(cudaMemcpyAsync(&unfit, unfit_.data(), sizeof unfit, cudaMemcpyDeviceToHost, context_.stream()),
        "packing weights");
  check(cudaStreamSynchronize(context_.stream()), parts.front().name);
  if (unfit == 0) return;
  fail("{}{}: expected {}", parts.front().name, parts.size() > 1 ? " or a matrix joined to it" : "",
       parts.front().format == WeightFormat::kMxfp8 ? "MXFP8 weights with no NaN and with scales up to 2^7"
                                                    : "block FP8 weights with no NaN");
}

Band Loader::load_band(std::span<const MatrixSource> parts, MatrixLayout layout) {
  const size_t parts_per_bank = parts.size() / std::max(layout.experts, 1);
  Band band{.packed = plan_packing(parts, layout), .rows = total_rows(parts.first(parts_per_bank))};
  std::vector<Placement> placements;
  for (size_t i = 0; i < parts.size(); ++i) {
    const size_t place = i % parts_per_bank;
    const int first_row =
        layout.kind == Kind::kGated ? 8 * static_cast<int>(place) : total_rows(parts.subspan(i - place, place));
    placements.push_back({layout, static_cast<int>(i / parts_per_bank), first_row});
  }
  add_time(times_.allocating_seconds, [&] {
    load_row_scales(context_, band, parts, placements);
    allocate_zeros(context_, band);
  });

  check(cudaMemsetAsync(unfit_.data(), 0, sizeof(int32_t), context_.stream()), "packing weights");
  for (size_t first = 0; first < parts.size();) {
    const size_t count = batch_parts(parts.subspan(first));
    pack(parts.subspan(first, count), std::span(placements).subspan(first, count), band.packed);
    first += count;
  }
  mark_end(context_);  // a product reads its weights while the kernel before it still runs

  // As a rule nothing waits for the GPU, so the next matrix is read while this one is packed.
  const bool e4m3 = band.packed.format == Format::kMxfp8 || band.packed.layout.codes == ScaledLayout::Codes::kE4m3;
  if (e4m3) expect_fit(parts);
  for (Staging& staging : staging_) {
    if (staging.memory.size_bytes() <= kKeptStagingBytes) continue;
    wait();
    add_time(times_.allocating_seconds, [&] { staging.memory = {}; });
  }
  return band;
}

MatrixPtr Loader::load(std::span<const MatrixSource> parts, MatrixLayout layout) {
  const size_t parts_per_bank = parts.size() / std::max(layout.experts, 1);
  if (parts_per_bank == 0) fail("load: a matrix needs at least one part");
  if (layout.streams > 8) fail("{}: the CUDA backend takes up to 8 streams, found {}", parts[0].name, layout.streams);
  if (layout.experts > 0 && layout.kind == Kind::kStacked && parts_per_bank > 1) {
    fail("{}: expected one part for each expert, found {}", parts[0].name, parts_per_bank);
  }
  auto matrix = std::make_unique<PackedMatrix>(total_rows(parts.first(parts_per_bank)), parts.front().columns);
  const bool banded = layout.kind == Kind::kStacked && layout.experts == 0;
  for (size_t first = 0; first < parts.size();) {
    size_t end = first + 1;
    while (end < parts.size() && (!banded || alike(parts[end], parts[first]))) ++end;
    matrix->bands.push_back(load_band(parts.subspan(first, end - first), layout));
    matrix->bands.back().first_row = total_rows(parts.first(first));
    first = end;
  }
  return matrix;
}

MatrixPtr make_subset(Context& context, const Matrix& full, int rows, Fidelity fidelity) {
  if (bands_of(full).size() != 1 || packed_of(full).scales != nullptr) fail("a subset needs a matrix of one part");
  auto subset = std::make_unique<PackedMatrix>(rows, full.columns());
  Band& band = subset->bands.emplace_back(Band{.packed = packed_of(full), .rows = rows});
  band.packed.tiles = ceil_div(rows, kTileRows);
  ScaledLayout layout = band.packed.layout;
  layout.scale_rows = kTileRows / 2;
  const bool narrowed = fidelity == Fidelity::kCoarse && band.packed.format == Format::kBf16;
  band.packed.set_format(narrowed ? Format::kMxfp8 : band.packed.format, layout);
  allocate_zeros(context, band);
  return subset;
}

void fill_subset(Context& context, Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) {
  if (first < 0 || first + count > subset.rows()) {
    fail("fill_subset: rows {} to {} are not among its {}", first, first + count, subset.rows());
  }
  copy_packed_rows(context, packed_of(subset), packed_of(full), first, rows, count);
  mark_end(context);  // a product reads its weights while the kernel before it still runs
}

}  // namespace lockstep::cuda
