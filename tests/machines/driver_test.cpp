#include "backends/cuda/driver.h"

#include <gmock/gmock.h>

#include <fstream>

#include "checkpoint/scratch_folder.h"

namespace lockstep {
namespace {

using testing::AllOf;
using testing::HasSubstr;

std::string explanation(int capability, int driver_cuda, const CudaBuild& build) {
  return explain_unusable_gpu({.driver_cuda = driver_cuda, .gpus = {{"Card", capability}}}, build, "it is busy");
}

TEST(UnusableGpu, EachCauseHasItsRemedy) {
  EXPECT_THAT(explanation(121, 13000, {}), AllOf(HasSubstr("Card (sm_121)"), HasSubstr("nvcc"), HasSubstr("12.9")));
  EXPECT_THAT(explanation(75, 13000, {}), HasSubstr("sm_80"));
  EXPECT_THAT(explanation(120, 13000, {13000, "90a"}), HasSubstr("LOCKSTEP_CUDA_ARCHITECTURES=120"));
  EXPECT_THAT(explanation(86, 13000, {13000, "89 100 PTX"}), HasSubstr("LOCKSTEP_CUDA_ARCHITECTURES=86"));
  EXPECT_THAT(explanation(89, 12040, {13000, "89"}), AllOf(HasSubstr("up to 12.4"), HasSubstr("newer driver")));
  EXPECT_THAT(explanation(130, 13000, {13020, "120 PTX"}), HasSubstr("newer driver"));
  EXPECT_THAT(explain_unusable_gpu({.has_hardware = true}, {13000, "89"}, ""), HasSubstr("--gpus all"));
  EXPECT_THAT(explain_unusable_gpu({.has_hardware = true, .driver_cuda = 13000}, {}, ""),
              AllOf(HasSubstr("reboot"), HasSubstr("nvcc")));
}

TEST(UnusableGpu, ASoundBuildAndDriverAreNotBlamed) {
  EXPECT_THAT(explanation(89, 12040, {12080, "86"}), HasSubstr("it is busy"));
  EXPECT_THAT(explanation(130, 13020, {13000, "120 PTX"}), HasSubstr("it is busy"));
}

TEST(UnusableGpu, IsSeenWithoutADriver) {
  const ScratchFolder root;
  const auto plug_in = [&](const char* slot, const char* vendor, const char* kind) {
    const std::filesystem::path device = root.path / "sys/bus/pci/devices" / slot;
    std::filesystem::create_directories(device);
    std::ofstream(device / "vendor") << vendor << '\n';
    std::ofstream(device / "class") << kind << '\n';
    return find_nvidia_setup(root.path).has_hardware;
  };
  EXPECT_FALSE(plug_in("0000:00:01.0", "0x8086", "0x030000"));  // another maker's GPU
  EXPECT_FALSE(plug_in("0000:00:02.0", "0x10de", "0x060400"));  // NVIDIA's bridge
  EXPECT_TRUE(plug_in("0000:00:03.0", "0x10de", "0x030200"));
}

}  // namespace
}  // namespace lockstep
