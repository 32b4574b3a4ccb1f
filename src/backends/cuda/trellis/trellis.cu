// Products with EXL3's weights: the inputs are turned, multiplied, and the outputs turned back.
#include "backends/cuda/trellis/turn.cuh"

namespace lockstep::cuda {
namespace {

void make_room_for_sums(Context& context, TrellisTask& task, bool is_apart) {
  if (task.rows() == 0) return;
  task.slices_apart = is_apart ? task.product.weights.slices : 1;
  task.sums = context.scratch<float>(size_t{kTurnedValues} * task.slices_apart * task.rows() * task.all_runs());
}

}  // namespace

void multiply_turned(Context& context, TrellisTasks& tasks) {
  TrellisTask& first = tasks.at[0];
  if (first.has_few_tokens()) {
    // Slices go apart where whole rows of tiles are too few to deal out evenly.
    const bool is_apart = first.most_groups(kFewTrellisTokens) * first.all_runs() < 6 * context.multiprocessors();
    for (TrellisTask& task : tasks.at) make_room_for_sums(context, task, is_apart);
    multiply_few_tokens(context, tasks);
  } else {
    if (first.most_groups(kManyTrellisTokens) * first.product.weights.trellis.runs <= context.multiprocessors())
      make_room_for_sums(context, first, true);
    multiply_many_tokens(context, first);
  }
}

void multiply_trellis(Context& context, const Product& product, bool is_ready) {
  TrellisTasks tasks{{{product}}};
  turn_inputs(context, tasks, is_ready);
  multiply_turned(context, tasks);
  turn_outputs(context, tasks);
}

}  // namespace lockstep::cuda
