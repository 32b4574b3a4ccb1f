#include "backends/cuda/trellis/turn.cuh"

#include <algorithm>

#include "backends/cuda/primitives/halves.cuh"

namespace lockstep::cuda {
namespace {

// Grid: the rows of both tasks; jobs, a warp each.
struct RowKernel : Kernel {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  TrellisTasks tasks;

  struct Row {
    const TrellisTask& task;
    int index;
    const std::byte* bank;  // null in a row of padding
  };

  [[nodiscard]] __device__ Row own_row() const {
    const int past = static_cast<int>(blockIdx.x) - tasks.at[0].rows();
    const TrellisTask& task = tasks.at[past < 0 ? 0 : 1];
    const int index = past < 0 ? static_cast<int>(blockIdx.x) : past;
    const int expert = task.is_grouped() ? task.groups.experts[index] : 0;
    return {task, index, expert == kNone ? nullptr : task.bank_of(expert)};
  }
  __device__ static int job() { return static_cast<int>(blockIdx.y) * kWarps + warp_index(); }

  template <typename Jobs>
  [[nodiscard]] dim3 grid(const Jobs& jobs_of) const {
    return dim3(tasks.at[0].rows() + tasks.at[1].rows(),
                ceil_div(std::max(jobs_of(tasks.at[0]), jobs_of(tasks.at[1])), kWarps));
  }
};

// A job is up to `Runs` of one part.
template <int Runs>
struct TurnInputs : RowKernel {
  // The launch before an expert's first product chooses the experts. That product reads them before its own wait.
  [[nodiscard]] LOCKSTEP_HOST_DEVICE bool follows_routing() const {
    return tasks.at[0].is_grouped() && tasks.at[0].halves() == 2;
  }

  [[nodiscard]] Footprint footprint() const {
    const TrellisTask early = follows_routing() ? TrellisTask{} : tasks.at[0];
    return {.early_reads = {early.groups.experts, early.product.weights.bank_offsets},
            .writes = {tasks.at[0].turned, tasks.at[1].turned},
            .releases_early = !follows_routing()};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    if (follows_routing()) turn.wait();
    const auto [task, row, bank] = own_row();
    const int part_jobs = ceil_div(task.input_runs(), Runs);
    const int part = small_quotient(job(), part_jobs);
    const int first = (job() - part * part_jobs) * Runs;
    if (bank == nullptr || part >= task.product.weights.trellis.parts) return follows_routing() ? void() : turn.wait();
    const int count = task.input_runs() - first;
    const uint2* own_scales = task.own_scales(bank, TrellisPlace::slot_of(bank, part), first);
    uint2 scales[Runs];
#pragma unroll
    for (int i = 0; i < Runs; ++i) scales[i] = own_scales[32 * min(i, count - 1)];
    const int column = first * kTurnedValues + 4 * thread_in_warp();
    const int columns = task.product.weights.columns - column;
    const Bf16* from = task.product.in.row(small_quotient(row, task.groups.pairs_per_row)) + column;
    // Thread 8 q + 2 i + h has word i of threads 2 h and 2 h + 1.
    const bool are_few = tasks.at[0].has_few_tokens();
    const unsigned thread = threadIdx.x % 32;
    uint32_t* to = reinterpret_cast<uint32_t*>(task.turned + (task.first_turned(part, row) + 16 * first)) +
                   (are_few ? thread / 8 * 16 + thread % 2 * 8 + thread % 8 / 2 : 2 * thread);
    compute_now(from);
    compute_now(to);
    if (!follows_routing()) turn.wait();
    uint2 bits[Runs] = {};
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      if (i * kTurnedValues < columns) bits[i] = *reinterpret_cast<const uint2*>(from + i * kTurnedValues);
    }
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      RunShare values{{low_float(bits[i].x), high_float(bits[i].x), low_float(bits[i].y), high_float(bits[i].y)}};
      values.scale(RunShare::of_f16(scales[i]));
      values.turn();
      if (i >= count) continue;
      const uint2 four{pack_f16(values.at[0], values.at[1]), pack_f16(values.at[2], values.at[3])};
      if (are_few) {
        to[64 * i] = four.x;
        to[64 * i + 4] = four.y;
      } else {
        *reinterpret_cast<uint2*>(to + 64 * i) = four;
      }
    }
  }
};

// A job is a run.
struct TurnOutputs : RowKernel {
  [[nodiscard]] Footprint footprint() const {
    const TrellisTask& first = tasks.at[0];
    return {.early_reads = {first.groups.experts, first.product.weights.bank_offsets},
            .writes = {first.product.written(first.groups.pairs_per_row), tasks.at[1].product.written()},
            .releases_early = true};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    const auto [task, row, bank] = own_row();
    const int runs = task.product.weights.trellis.runs;
    if (bank == nullptr || job() >= runs) return turn.wait();
    const RunWriter writer(task, bank, job());
    const Partials partials{task.sums, task.slices_apart, task.rows(), task.all_runs() * kTurnedValues};
    const int column = job() * kTurnedValues + 4 * thread_in_warp();
    turn.wait();
    const float4 sums = add_partials(partials, 0, row, column);
    writer.write(row, sums, task.halves() == 2 ? add_partials(partials, 0, row, runs * kTurnedValues + column) : sums);
  }
};

template <int Runs>
void launch_inputs(Context& context, const TrellisTasks& tasks) {
  const TurnInputs<Runs> kernel{{{}, tasks}};
  launch(context, kernel, kernel.grid([](const TrellisTask& task) {
    return task.product.weights.trellis.parts * ceil_div(task.input_runs(), Runs);
  }));
}

}  // namespace

void turn_inputs(Context& context, TrellisTasks& tasks) {
  constexpr int kStepChunks = 8;  // which a product reads ahead
  for (TrellisTask& task : tasks.at) {
    const size_t runs = size_t{1} * task.product.weights.trellis.parts * task.rows() * task.input_runs();
    if (runs > 0) task.turned = context.scratch<uint4>(16 * runs + kStepChunks);
  }
  // Few rows would leave most multiprocessors idle.
  (tasks.at[0].rows() <= 64 ? launch_inputs<1> : launch_inputs<5>)(context, tasks);
}

void turn_outputs(Context& context, const TrellisTasks& tasks) {
  const TurnOutputs kernel{{{}, tasks}};
  launch(context, kernel, kernel.grid([](const TrellisTask& task) { return task.product.weights.trellis.runs; }));
}

}  // namespace lockstep::cuda
