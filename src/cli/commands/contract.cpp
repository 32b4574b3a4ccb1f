#include "diagnostics/contract/contract.h"

#include <malloc.h>

#include <cstdio>

#include "cli/command.h"
#include "cli/flags.h"
#include "cli/loading.h"

namespace lockstep {
namespace {

class ContractCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.text("FILTER", settings_.filter, "Only the cases whose names hold this, or one of several split by commas");
    device_.declare(options);
    options.choice("--widths", widths_, {"small", "published"},
                   "published adds the full-size model's shapes (the default on CUDA)");
    options.integer("--max-rows", settings_.max_rows, "Leave out passes of more rows than this", 8);
    options.flag("--quick", settings_.quick, "Only enough to launch every kernel and compare its results");
    options.text("--model", settings_.model,
                 "A model with an MTP head, for the cases that need one (default: synthetic)");
    options.example("lockstep contract");
    options.example("lockstep contract linear,attend --backend cpu --max-rows 17");
  }

  int run() override {
    // The cases make and drop thousands of large buffers. Kept on the heap, their pages are not faulted in again.
    mallopt(M_MMAP_MAX, 0);
    mallopt(M_TRIM_THRESHOLD, std::numeric_limits<int>::max());

    const std::unique_ptr<Backend> backend = open_backend(device_);
    const DeviceInfo device = backend->device.info();
    settings_.published = widths_.empty() ? device.backend == "cuda" : widths_ == "published";
    const auto print = [](const std::string& line) {
      std::puts(line.c_str());
      std::fflush(stdout);
    };
    print(fmt::format("The kernel contract on {} ({}), at {} widths", device.backend, device.name,
                      settings_.published ? "small and published" : "small"));
    const std::vector<contract::Case> cases = contract::list_cases(settings_.published);
    return contract::run_contract(*backend, settings_, cases, cuda_kernel_limits(), print) ? 0 : 1;
  }

 private:
  BackendFlags device_;
  std::string widths_;
  contract::Settings settings_;
};

const CommandEntry kContractEntry("contract", "Check every kernel against its reference and for exactness",
                                  make_command<ContractCommand>);

}  // namespace
}  // namespace lockstep
