#include <gmock/gmock.h>

#include "backends/cpu/cpu.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/tensors.h"
#include "diagnostics/verify/forwarding_backend.h"
#include "models/model.h"
#include "models/toy_copy.h"

namespace lockstep {
namespace {

class HintedBackend : public ForwardingBackend {
 public:
  HintedBackend(Backend& inner, size_t free_bytes) : ForwardingBackend(inner), free_bytes_(free_bytes) {}

  [[nodiscard]] DeviceInfo info() const override { return {.name = "a small GPU", .free_bytes = free_bytes_}; }
  void read_ahead(const ByteSource& codes) override { hinted.push_back(codes.mapped); }
  using ForwardingBackend::load;
  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) override {
    loaded.push_back(parts.front().codes.mapped);
    return ForwardingBackend::load(parts, layout);
  }

  std::vector<const std::byte*> hinted;
  std::vector<const std::byte*> loaded;

 private:
  size_t free_bytes_;
};

TEST(ReadAhead, TakesTheMatricesThatAreLoadedFirst) {
  const std::unique_ptr<Backend> cpu = make_cpu_backend(1);
  for (const char* toy : {"flash-next", "qwen3.5", "tiny-llama"}) {
    Checkpoint checkpoint(toy_folder(toy));
    HintedBackend ops(*cpu, size_t{1} << 30);
    load_model(checkpoint, ops);
    ops.loaded.resize(checkpoint.tensors().has("lm_head.weight") ? 2 : 1);
    EXPECT_EQ(ops.hinted, ops.loaded) << toy;
  }
}

TEST(ReadAhead, LeavesAFullDeviceToTheRefusalThatNamesTheSizes) {
  const std::unique_ptr<Backend> cpu = make_cpu_backend(1);
  Checkpoint checkpoint(toy_folder("tiny-llama"));
  HintedBackend ops(*cpu, checkpoint.tensors().find("model.embed_tokens.weight")->bytes.size_bytes);
  EXPECT_THAT([&] { load_model(checkpoint, ops); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("does not fit in memory")));
  EXPECT_THAT(ops.hinted, testing::IsEmpty());
  EXPECT_THAT(ops.loaded, testing::IsEmpty());
}

}  // namespace
}  // namespace lockstep
