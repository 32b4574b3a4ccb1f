#include "backends/cuda/weights/loader.h"

#include <algorithm>

#include "backends/cuda/experts/expert_cache.h"
#include "backends/cuda/probes.h"
#include "backends/cuda/weights/packing_plan.h"
#include "backends/cuda/weights/row_scales.h"
#include "backends/cuda/weights/usual_layouts.h"
#include "base/error.h"
#include "checkpoint/blocks/blocks.h"
#include "checkpoint/formats/affine_view.h"
#include "checkpoint/formats/matrices.h"

namespace lockstep::cuda {
namespace {

using Kind = MatrixLayout::Kind;

constexpr size_t kBatchBytes = size_t{32} << 20;
// Three quarters of it are read ahead, which lasts while the host prepares a layer's experts.
constexpr size_t kRingBytes = size_t{512} << 20;
constexpr size_t kMostOpenBands = 1024;
constexpr size_t kMostBatchParts = 256;
// Room for a batch's lists of parts and recipes.
constexpr size_t kListBytes = kMostBatchParts * (sizeof(StoredPart) + 4 * sizeof(RecipeFill)) + 512;

size_t staged_bytes(size_t size_bytes) { return round_up<size_t>(size_bytes, 256); }

// The bytes of its codes that a part needs. Where rows do not lie one after the other, that is all of them.
struct CodeRange {
  size_t first;
  size_t size_bytes;
};

CodeRange needed_codes(const MatrixSource& part) {
  const bool is_woven =
      part.format == WeightFormat::kTrellis || is_transposed(part.packing) || part.row_order.outer > 1;
  if (is_woven || part.rows == part.stored_rows()) return {0, part.codes.size_bytes};
  const size_t row_bytes = part.codes.size_bytes / part.stored_rows();
  const size_t first = row_bytes * part.rows_before / 256 * 256;
  return {first, row_bytes * (part.rows_before + part.rows) - first};
}

size_t stored_bytes(const MatrixSource& part) {
  return staged_bytes(needed_codes(part).size_bytes) + staged_bytes(part.scales.size_bytes) +
         staged_bytes(part.biases.size_bytes) + staged_bytes(part.scale_exceptions.size_bytes);
}

size_t expanded_bytes(const MatrixSource& part) {
  return part.compressed_scales ? staged_bytes(static_cast<size_t>(part.stored_rows()) * part.columns / 16) : 0;
}

// How many of the first parts one batch holds: a multiple of `step`, and not none.
size_t batch_parts(std::span<const MatrixSource> parts, size_t step) {
  size_t count = 0;
  for (size_t total = kListBytes; count < std::min(parts.size(), kMostBatchParts); ++count) {
    total += stored_bytes(parts[count]);
    if (total > kBatchBytes) break;
  }
  return std::max(count / step * step, step);
}

// Hands out staging memory: what is uploaded from its start, and what the GPU makes from its end.
class StagingPlan {
 public:
  explicit StagingPlan(std::span<std::byte> memory) : memory_(memory.data()), made_from_(memory.size()) {}

  StoredPart place(const MatrixSource& part, const Placement& placement) {
    StoredPart stored{.codes = bring(part.codes, needed_codes(part)),
                      .scales = bring(part.scales),
                      .biases = part.biases.size_bytes > 0 ? bring(part.biases) : nullptr,
                      .format = part.format,
                      .scale_type = part.scale_type,
                      .packing = part.packing,
                      .bits = part.bits,
                      .group = part.group,
                      .rows = part.rows,
                      .rows_before = part.rows_before,
                      .stored_rows = part.stored_rows(),
                      .columns = part.columns,
                      .block = part.block,
                      .form = part.block == BlockType::kPlain ? BlockForm{} : facts_of(part.block).form,
                      .row_order = part.row_order,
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

  void start(Uploader& uploader) const { uploader.start(ranges_, memory_); }
  [[nodiscard]] const std::vector<RecipeFill>& fills() const { return fills_; }

  uint8_t* reserve(size_t size_bytes) {
    made_from_ -= staged_bytes(size_bytes);
    return reinterpret_cast<uint8_t*>(memory_ + made_from_);
  }

 private:
  uint8_t* upload(std::span<const std::byte> bytes) {
    ranges_.push_back({bytes, uploaded_});
    uploaded_ += staged_bytes(bytes.size());
    return reinterpret_cast<uint8_t*>(memory_ + ranges_.back().offset);
  }

  uint8_t* bring(const ByteSource& source) { return bring(source, {0, source.size_bytes}); }

  // Returns where the source's first byte would be.
  uint8_t* bring(const ByteSource& source, CodeRange range) {
    if (!source.recipe) return upload({source.mapped + range.first, range.size_bytes}) - range.first;
    uint8_t* at = reserve(range.size_bytes);
    const auto words = static_cast<int64_t>(ceil_div(range.size_bytes, sizeof(uint64_t)));
    fills_.push_back({*source.recipe, reinterpret_cast<uint64_t*>(at), words, range.first / sizeof(uint64_t)});
    return at - range.first;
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
  check(cudaMemsetAsync(band.packed.data, 0, band.data.size_bytes(), context.queue()), "clearing a matrix");
}

void move_to_host(Context& context, Band& band) {
  Buffer pinned = allocate_pinned(band.data.size_bytes());
  check(cudaMemcpyAsync(pinned.data(), band.data.data(), pinned.size_bytes(), cudaMemcpyDeviceToHost, context.queue()),
        "moving a matrix to the host");
  check(cudaStreamSynchronize(context.queue()), "moving a matrix to the host");
  band.data = std::move(pinned);
  band.packed.data = band.data.data();
}

void load_row_scales(Context& context, Band& band, std::span<const float> scales) {
  band.scales = load_values(context, scales);
  band.packed.scales = band.scales.data<float>();
}

std::string unfit_complaint(std::span<const MatrixSource> parts) {
  const WeightFormat format = parts.front().format;
  return fmt::format("{}{}: expected {} weights with no NaN{}", parts.front().name,
                     parts.size() > 1 ? " or a matrix joined to it" : "", format_name(format),
                     format == WeightFormat::kMxfp8   ? " and with scales up to 2^7"
                     : format == WeightFormat::kMxfp4 ? " and with scales up to 2^9"
                                                      : "");
}

}  // namespace

Loader::Loader(Context& context) : context_(context), unfit_(allocate_device(kMostOpenBands * sizeof(int32_t))) {}

MatrixPtr Loader::load(std::span<const MatrixSource> parts, MatrixLayout layout) {
  MatrixPtr matrix;
  load_together([&] {
    matrix = start_matrix(parts, layout);
    if (!layout.on_host) return;
    finish();
    for (Band& band : static_cast<PackedMatrix&>(*matrix).bands) move_to_host(context_, band);
  });
  return matrix;
}

void Loader::load_together(const std::function<void()>& loads) {
  if (together_) return loads();
  together_ = true;
  try {
    if (!uploader_) uploader_.emplace(context_);
    loads();
    finish();
  } catch (...) {
    // Some matrices are gone by now, so their batches must never be packed.
    uploader_.reset();
    close();
    throw;
  }
  close();
}

void Loader::read_ahead(const ByteSource& codes) {
  if (!together_ || codes.recipe || early_codes_.contains({codes.mapped, codes.size_bytes})) return;
  const Buffer& staged = early_codes_[{codes.mapped, codes.size_bytes}] =
      allocate_device(staged_bytes(codes.size_bytes));
  batches_.push_back({.position = ring_position_});
  const Uploader::Range whole{{codes.mapped, codes.size_bytes}};
  uploader_->start({&whole, 1}, staged.data());
}

Buffer Loader::take_early_codes(const ByteSource& codes) {
  auto entry = early_codes_.extract({codes.mapped, codes.size_bytes});
  return entry ? std::move(entry.mapped()) : Buffer();
}

void Loader::close() {
  batches_.clear();
  early_codes_.clear();
  complaints_.clear();
  packing_ = 0;
  ring_ = {};
  together_ = false;
}

void Loader::finish() {
  while (packing_ < batches_.size()) pack_next();
  mark_end(context_);  // a product reads its weights while the kernel before it still runs
  std::vector<int32_t> unfit(kMostOpenBands);
  check(cudaMemcpyAsync(unfit.data(), unfit_.data(), unfit_.size_bytes(), cudaMemcpyDeviceToHost, context_.queue()),
        "packing weights");
  check(cudaStreamSynchronize(context_.queue()), "packing weights");
  for (size_t band = 0; band < complaints_.size(); ++band) {
    if (unfit[band] != 0) fail("{}", complaints_[band]);
  }
  complaints_.clear();
}

void Loader::pack_next() {
  const Batch& batch = batches_[packing_++];
  uploader_->finish_oldest();
  if (batch.stored.empty()) return;
  fill_from_recipes(context_, batch.staged_fills);
  const Packed& packed = batch.packed;
  if (batch.fill_cache)
    check(cudaMemsetAsync(packed.data, 0, packed.bank_bytes() * packed.banks, context_.queue()), "clearing a matrix");
  repack(context_, batch.staged_parts, packed, batch.unfit);
  if (batch.fill_cache) batch.fill_cache(packed.data, batch.first_bank, packed.banks);
  check(cudaEventRecord(batch.done.get(), context_.queue()), "packing weights");
}

std::span<std::byte> Loader::make_room(Batch& batch, size_t size_bytes) {
  // Not sooner, so that on a full GPU the caller can first say what the model needs.
  if (!ring_) ring_ = allocate_device(kRingBytes);
  // One that gets memory of its own still takes half a lap, so that no more than two such are held.
  const size_t taken_bytes = std::min(size_bytes, kRingBytes / 2);
  const bool fits = taken_bytes == size_bytes;
  if (fits && ring_position_ % kRingBytes + size_bytes > kRingBytes)
    ring_position_ = round_up(ring_position_, kRingBytes);
  batch.position = ring_position_;
  ring_position_ += taken_bytes;
  while (packing_ < batches_.size() && batches_[packing_].position + kRingBytes * 3 / 4 < ring_position_) pack_next();
  for (; !batches_.empty() && batches_.front().position + kRingBytes < ring_position_; --packing_) {
    check(cudaEventSynchronize(batches_.front().done.get()), "packing weights");
    batches_.pop_front();
  }
  if (fits) return {ring_.data() + batch.position % kRingBytes, size_bytes};
  batch.own_staging = allocate_device(size_bytes);
  return {batch.own_staging.data(), size_bytes};
}

void Loader::start_batch(std::span<const MatrixSource> parts, std::span<const Placement> placements,
                         const Packed& packed) {
  Batch batch{.packed = packed, .unfit = unfit_.data<int32_t>() + complaints_.size() - 1};
  if (parts.size() == 1) batch.early_codes = take_early_codes(parts.front().codes);
  MatrixSource rest;
  if (batch.early_codes) {
    rest = parts.front();
    rest.codes = {};
    parts = {&rest, 1};
  }
  size_t needed = staged_bytes(kListBytes);
  for (const MatrixSource& part : parts) needed += stored_bytes(part) + expanded_bytes(part);
  if (const ExpertCache* cache = placements.front().layout.cache) {
    batch.fill_cache = static_cast<const GpuExpertCache*>(cache)->filler();
    batch.first_bank = placements.front().bank;
    batch.packed.banks = placements.back().bank + 1 - batch.first_bank;
    batch.packed.bank_offsets = nullptr;
  }
  const size_t packed_bytes = batch.fill_cache ? packed.bank_bytes() * batch.packed.banks : 0;
  StagingPlan plan(make_room(batch, needed + staged_bytes(packed_bytes)));
  if (batch.fill_cache) batch.packed.data = reinterpret_cast<std::byte*>(plan.reserve(packed_bytes));
  for (size_t i = 0; i < parts.size(); ++i) {
    batch.stored.push_back(plan.place(parts[i], placements[i]));
    batch.stored.back().placement.bank -= batch.first_bank;
  }
  if (batch.early_codes) batch.stored.front().codes = batch.early_codes.data<uint8_t>();
  batch.fills = plan.fills();
  batch.staged_parts = plan.place(batch.stored);
  batch.staged_fills = plan.place(batch.fills);
  batches_.push_back(std::move(batch));
  plan.start(*uploader_);
}

void Loader::start_band(Band& band, std::span<const MatrixSource> parts, MatrixLayout layout) {
  const size_t parts_per_bank = parts.size() / std::max(layout.experts, 1);
  std::vector<Placement> placements;
  for (size_t i = 0; i < parts.size(); ++i) {
    const size_t place = i % parts_per_bank;
    const int first_row =
        layout.kind == Kind::kGated ? 8 * static_cast<int>(place) : total_rows(parts.subspan(i - place, place));
    placements.push_back({layout, static_cast<int>(i / parts_per_bank), first_row, static_cast<int>(place)});
    if (band.packed.is_trellis())
      placements.back().slot = trellis_slots(parts.subspan(i - place, place + 1), layout).back();
  }
  if (band.packed.scales != nullptr) load_row_scales(context_, band, gather_row_scales(band.packed, parts, placements));
  if (layout.cache == nullptr) allocate_zeros(context_, band);

  if (complaints_.size() == kMostOpenBands) finish();
  if (complaints_.empty()) {
    check(cudaMemsetAsync(unfit_.data(), 0, unfit_.size_bytes(), context_.queue()), "packing weights");
  }
  complaints_.push_back(unfit_complaint(parts));
  for (size_t first = 0; first < parts.size();) {
    const size_t count = batch_parts(parts.subspan(first), layout.cache != nullptr ? parts_per_bank : 1);
    start_batch(parts.subspan(first, count), std::span(placements).subspan(first, count), band.packed);
    first += count;
  }
}

MatrixPtr Loader::start_matrix(std::span<const MatrixSource> parts, MatrixLayout layout) {
  std::unique_ptr<PackedMatrix> matrix = plan_matrix(parts, layout);
  if (layout.cache != nullptr) static_cast<GpuExpertCache*>(layout.cache)->add(*matrix);
  for (Band& band : matrix->bands) {
    start_band(band, parts.first(band.parts), layout);
    parts = parts.subspan(band.parts);
  }
  return matrix;
}

// A copy of over 64 KiB would wait until the readers' copies have run dry, and hold up the host as long.
Buffer load_values(Context& context, std::span<const float> values) {
  constexpr size_t kPieceValues = (size_t{32} << 10) / sizeof(float);
  Buffer buffer = allocate_device(values.size_bytes());
  for (size_t first = 0; first < values.size(); first += kPieceValues) {
    const std::span<const float> piece = values.subspan(first, std::min(kPieceValues, values.size() - first));
    check(cudaMemcpyAsync(buffer.data<float>() + first, piece.data(), piece.size_bytes(), cudaMemcpyHostToDevice,
                          context.queue()),
          "uploading weights");
  }
  return buffer;
}

MatrixPtr make_subset(Context& context, const Matrix& full, int rows, Fidelity fidelity, RunKind kind) {
  if (packed_of(full).is_trellis()) return nullptr;
  if (bands_of(full).size() != 1 || packed_of(full).tiles_share_scales) fail("a subset needs a matrix of one part");
  auto subset = std::make_unique<PackedMatrix>(rows, full.inputs());
  Band& band = subset->bands.emplace_back(Band{.packed = packed_of(full), .rows = rows});
  band.packed.tiles = ceil_div(rows, kTileRows);
  HalfLayout half = band.packed.layout.halves[0];
  half.shares_record = false;
  const bool narrowed = fidelity == Fidelity::kCoarse && band.packed.format == Format::kBf16;
  band.packed.set_format(narrowed ? Format::kMxfp8 : band.packed.format, with_usual_index({half, half}));
  if (band.packed.scales != nullptr) outline_row_scales(band);
  if (kind != RunKind::kReal) return subset;
  allocate_zeros(context, band);
  if (band.packed.scales != nullptr) load_row_scales(context, band, std::vector<float>(row_scale_count(band.packed)));
  return subset;
}

void fill_subset(Context& context, Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) {
  if (first < 0 || first + count > subset.outputs()) {
    fail("fill_subset: rows {} to {} are not among its {}", first, first + count, subset.outputs());
  }
  copy_packed_rows(context, packed_of(subset), packed_of(full), first, rows, count);
  mark_end(context);  // a product reads its weights while the kernel before it still runs
}

}  // namespace lockstep::cuda
