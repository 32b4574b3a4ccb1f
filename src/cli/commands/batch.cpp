#include <algorithm>

#include "base/log.h"
#include "base/progress.h"
#include "cli/serving.h"
#include "server/batch/batch_run.h"

namespace lockstep {
namespace {

constexpr int kInterruptedStatus = 130;

class BatchCommand final : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare(options);
    options.required("INPUT", input_, "Requests in OpenAI's batch format, one a line; - for standard input");
    options.required("OUTPUT", output_,
                     "Where records go; lines that have a reply there are not run again. - for standard output");
    options.flag("--redo", redo_, "Replace the replies whose line, model or defaults have changed since");
    options.example("lockstep batch Qwen/Qwen3.5-0.8B requests.jsonl replies.jsonl --parallel 32");
  }

  int run() override {
    BatchRun batch(input_, output_, redo_);
    const BatchCounts& counts = batch.counts();
    if (counts.lines == 0) fail("{} holds no line", input_ == "-" ? "standard input" : input_);
    {
      // Even if every line has a reply: it may be another model's.
      ServedModel served(flags_);
      ProgressBar bar("batch", counts.lines, ProgressBar::Unit::kCount);
      // Twice the lanes, so that the next prompt is already queued when one frees.
      batch.run(served.service, 2 * flags_.engine.parallel, stop_signal(),
                [&bar](const BatchCounts& now) { bar.show(now.lines - now.left()); });
    }
    print_summary(counts, batch.output());
    if (counts.left() > 0) return kInterruptedStatus;
    if (counts.failed == counts.lines) fail("no line has a reply: each record's error says why");
    return 0;
  }

 private:
  static void print_summary(const BatchCounts& counts, const BatchOutput& output) {
    const auto& records = output.records();
    const auto is_error = [](const BatchRecord& record) { return record.failed && !record.dropped; };
    log_info("{} lines: {} done before, {} done now, {} left; {} has {} records ({} with an error)", counts.lines,
             counts.earlier, counts.answered, counts.left(), output.name(),
             std::ranges::count(records, false, &BatchRecord::dropped), std::ranges::count_if(records, is_error));
  }

  ServeFlags flags_;
  std::string input_;
  std::string output_;
  bool redo_ = false;
};

const CommandEntry kBatchEntry("batch", "Answer a file of requests offline", make_command<BatchCommand>);

}  // namespace
}  // namespace lockstep
