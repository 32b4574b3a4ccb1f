#include <gmock/gmock.h>

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/tensors.h"
#include "forwarding_device.h"
#include "models/model.h"
#include "models/toy_copy.h"

namespace lockstep {
namespace {

// A device with so much free, and a store that notes what it is asked for.
class HintedBackend : public ForwardingDevice, public WeightStore {
 public:
  HintedBackend(const Backend& inner, size_t free_bytes)
      : ForwardingDevice(inner), weights_(inner.weights), free_bytes_(free_bytes) {}

  void load(Checkpoint& checkpoint) { load_model(checkpoint, {*this, *this, backend().ops}); }

  [[nodiscard]] DeviceInfo info() const override { return {.name = "a small GPU", .free_bytes = free_bytes_}; }
  void read_ahead(const ByteSource& codes) override { hinted.push_back(codes.mapped); }
  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) override {
    loaded.push_back(parts.front().codes.mapped);
    return weights_.load(parts, layout);
  }
  Buffer load(std::span<const float> values) override { return weights_.load(values); }
  [[nodiscard]] MatrixPtr outline(std::span<const MatrixSource> parts, MatrixLayout layout) const override {
    return weights_.outline(parts, layout);
  }
  MatrixPtr make_subset(const Matrix& /*full*/, int /*rows*/, Fidelity /*fidelity*/, RunKind /*kind*/) override {
    return nullptr;
  }
  void fill_subset(Matrix& /*subset*/, const Matrix& /*full*/, int /*first*/, const int32_t* /*rows*/,
                   int /*count*/) override {}

  std::vector<const std::byte*> hinted;
  std::vector<const std::byte*> loaded;

 private:
  WeightStore& weights_;
  size_t free_bytes_;
};

TEST(ReadAhead, TakesTheMatricesThatAreLoadedFirst) {
  const std::unique_ptr<Backend> cpu = make_cpu_backend(1);
  for (const char* toy : {"flash-next", "qwen3.5", "tiny-llama"}) {
    Checkpoint checkpoint(toy_folder(toy));
    HintedBackend backend(*cpu, size_t{1} << 30);
    backend.load(checkpoint);
    backend.loaded.resize(checkpoint.tensors().has("lm_head.weight") ? 2 : 1);
    EXPECT_EQ(backend.hinted, backend.loaded) << toy;
  }
}

TEST(ReadAhead, LeavesAFullDeviceToTheRefusalThatNamesTheSizes) {
  const std::unique_ptr<Backend> cpu = make_cpu_backend(1);
  Checkpoint checkpoint(toy_folder("tiny-llama"));
  HintedBackend backend(*cpu, checkpoint.tensors().find("model.embed_tokens.weight")->bytes.size_bytes);
  EXPECT_THAT([&] { backend.load(checkpoint); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("does not fit in memory")));
  EXPECT_THAT(backend.hinted, testing::IsEmpty());
  EXPECT_THAT(backend.loaded, testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep
