#include <fmt/core.h>

#include "cli/command.h"
#include "cli/fetching.h"
#include "cli/loading.h"

namespace lockstep {
namespace {

class PullCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.model(model_, "OWNER/NAME[@REVISION][:CHOICE] on the hub, where CHOICE picks a GGUF file");
    options.example("lockstep pull Qwen/Qwen3.5-0.8B");
  }

  int run() override {
    try {
      fmt::print("{}\n", pull_checked(model_).string());
    } catch (const GgufChoiceNeeded& needed) {
      offer_choice(needed, {.model = model_}, *open_backend({}));
    }
    return 0;
  }

 private:
  std::string model_;
};

const CommandEntry kPullEntry("pull", "Download a model into the Hugging Face cache", make_command<PullCommand>);

}  // namespace
}  // namespace lockstep
