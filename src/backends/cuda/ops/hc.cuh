// What the two ways to read a hyper-connection share. The down projection adds each stream's slices, and then the
// streams, in order.
#pragma once

#include "backends/cuda/matmul/output.cuh"
#include "backends/cuda/ops/norm.cuh"

namespace lockstep::cuda {

struct HcTask {
  NormTask norm;
  Packed down;
  int rank;
  float* gates;  // null in a final mixer
  float inverse_streams;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int down_rows() const { return rank + (gates != nullptr ? norm.streams : 0); }
};

// Four rows of the down projection, divided by the number of streams: inputs of the up projection, or gates.
class Bottleneck {
 public:
  __device__ explicit Bottleneck(float4 means)
      : means_(means), sigmoids_{sigmoid(means.x), sigmoid(means.y), sigmoid(means.z), sigmoid(means.w)} {}

  [[nodiscard]] __device__ uint2 hidden() const {
    return {pack_bf16(means_.x * sigmoids_[0], means_.y * sigmoids_[1]),
            pack_bf16(means_.z * sigmoids_[2], means_.w * sigmoids_[3])};
  }
  [[nodiscard]] __device__ float gate(int i) const { return 2 * sigmoids_[i]; }

 private:
  float4 means_;
  float sigmoids_[4];
};

// The read in two launches. False, with nothing launched, if the rows are too many or the shape is unusual.
bool read_few_rows(Context& context, HcTask task, const Packed& up, RowsView out);

}  // namespace lockstep::cuda
