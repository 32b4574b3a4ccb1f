#include <fmt/core.h>

#include "cli/command.h"
#include "cli/fetching.h"

namespace lockstep {
namespace {

class PullCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.model(model_, "OWNER/NAME[@REVISION] on the hub");
    options.example("lockstep pull Qwen/Qwen3.5-0.8B");
  }

  int run() override {
    fmt::print("{}\n", pull_checked(model_).string());
    return 0;
  }

 private:
  std::string model_;
};

const CommandEntry kPullEntry("pull", "Download a model into the Hugging Face cache", make_command<PullCommand>);

}  // namespace
}  // namespace lockstep
