// Brings stored matrices to the GPU and packs them there. Their parts go in batches through a ring of staging memory:
// the newest batches are being read, the older ones packed.
#pragma once

#include <deque>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "backends/cuda/context.h"
#include "backends/cuda/weights/repack.h"
#include "backends/cuda/weights/upload.h"

namespace lockstep::cuda {

class Loader {
 public:
  explicit Loader(Context& context);

  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout);
  void load_together(const std::function<void()>& loads);
  void read_ahead(const ByteSource& codes);
  LoadTimes take_times() { return uploader_ ? uploader_->take_times() : LoadTimes{}; }

 private:
  // One without parts stands for the upload of codes that are read ahead.
  struct Batch {
    size_t position = 0;  // in the ring, counted without wrapping
    Buffer own_staging;   // if it is too large for the ring
    Buffer early_codes;   // of its one part, if they were read ahead
    std::vector<StoredPart> stored;
    std::vector<RecipeFill> fills;
    StagedParts staged_parts;
    StagedList<RecipeFill> staged_fills;
    Packed packed;
    // Cached experts are packed in the ring, as a bank of their own, and then copied out.
    std::function<void(const std::byte*, int, int)> fill_cache;
    int first_bank = 0;
    int32_t* unfit = nullptr;
    Event done = create_event();
  };

  MatrixPtr start_matrix(std::span<const MatrixSource> parts, MatrixLayout layout);
  void start_band(Band& band, std::span<const MatrixSource> parts, MatrixLayout layout);
  void start_batch(std::span<const MatrixSource> parts, std::span<const Placement> placements, const Packed& packed);
  Buffer take_early_codes(const ByteSource& codes);
  std::span<std::byte> make_room(Batch& batch, size_t size_bytes);
  void pack_next();
  void finish();
  void close();

  Context& context_;
  bool together_ = false;
  Buffer ring_;
  size_t ring_position_ = 0;
  std::deque<Batch> batches_;                                          // oldest first
  size_t packing_ = 0;                                                 // how many of them have had their kernels queued
  std::map<std::pair<const std::byte*, size_t>, Buffer> early_codes_;  // by their source, until a batch takes them
  // For each band under way, a flag that its packing may set, and what to say then.
  Buffer unfit_;
  std::vector<std::string> complaints_;
  std::optional<Uploader> uploader_;  // last: its readers must stop before the batches go
};

Buffer load_values(Context& context, std::span<const float> values);
MatrixPtr make_subset(Context& context, const Matrix& full, int rows, Fidelity fidelity, RunKind kind);
void fill_subset(Context& context, Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count);

}  // namespace lockstep::cuda
