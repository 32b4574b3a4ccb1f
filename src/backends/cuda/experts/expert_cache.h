// The host's side of the expert cache: its memory, and the copies that run ahead of a wide pass.
#pragma once

#include <array>
#include <memory>
#include <vector>

#include "backends/cuda/experts/expert_moves.h"
#include "backends/cuda/weights/packed.h"

namespace lockstep::cuda {

class GpuExpertCache final : public ExpertCache, public std::enable_shared_from_this<GpuExpertCache> {
 public:
  GpuExpertCache(Context& context, const ExpertSplit& split);

  void set_router(const Matrix& router) override { routers_.push_back(&router); }
  [[nodiscard]] ExpertTraffic traffic() override;
  [[nodiscard]] double measure_link() override;

  // Gives a bank its memory, of which the first layer's sets the transit's size.
  void add(PackedMatrix& matrix);
  // Queues the copies of experts that were packed one after the other, to where they start out.
  [[nodiscard]] std::function<void(const std::byte* packed, int first, int count)> filler() const;

  // Before a layer's two products; `end_product` follows the launch of each.
  void fetch(int layer, const Routing& routing, RowsView in, int logit_stride);
  void end_product();

 private:
  // A wide pass has one of a layer's matrices copied to the transit while it multiplies with the other.
  struct Transit {
    Buffer memory;
    Buffer guessed;     // for even and odd layers
    int layer = kNone;  // whose homes are there, or on their way
    Event arrived = create_event();
  };

  [[nodiscard]] bool guesses_after(int layer, int rows) const;
  void start_copy(int layer, int bank);
  void await_copy(int bank);

  Context& context_;
  ExpertSplit split_;
  std::vector<Buffer> memory_;
  std::vector<CachedLayer> layers_;
  std::vector<const Matrix*> routers_;
  int banks_ = 0;
  Buffer traffic_;

  std::array<Transit, 2> transits_;
  Queue copies_ = create_queue();
  Event transit_read_ = create_event();
  int streamed_layer_ = kNone;
  int ended_products_ = 0;
  uint64_t streamed_bytes_ = 0;
};

}  // namespace lockstep::cuda
