#include "base/log.h"
#include "base/progress.h"
#include "cli/serving.h"
#include "server/batch_file.h"

namespace lockstep {
namespace {

constexpr int kInterruptedStatus = 130;

class BatchCommand final : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare(options);
    options.required("INPUT", input_, "Requests in OpenAI's batch format, one a line");
    options.required("OUTPUT", output_, "Where records are appended; lines that it answers are not run again");
    options.example("lockstep batch Qwen/Qwen3.5-0.8B requests.jsonl replies.jsonl --parallel 32");
  }

  int run() override {
    BatchFile batch(input_, output_);
    const BatchCounts& counts = batch.counts();
    if (counts.left() > 0) {
      ServedModel served(flags_);
      ProgressBar bar("batch", counts.lines, ProgressBar::Unit::kCount);
      // Twice the lanes, so that the next prompt is already queued when one frees.
      batch.run(served.service, 2 * flags_.engine.parallel, stop_signal(),
                [&bar](const BatchCounts& now) { bar.show(now.lines - now.left()); });
    }
    log_info("{} lines: {} done before, {} done now ({} with an error), {} left", counts.lines, counts.earlier,
             counts.answered, counts.failed, counts.left());
    return counts.left() > 0 ? kInterruptedStatus : 0;
  }

 private:
  ServeFlags flags_;
  std::string input_;
  std::string output_;
};

const CommandEntry kBatchEntry("batch", "Answer a file of requests offline", make_command<BatchCommand>);

}  // namespace
}  // namespace lockstep
