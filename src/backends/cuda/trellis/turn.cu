#include "backends/cuda/trellis/turn.cuh"

#include <algorithm>

#include "backends/cuda/primitives/halves.cuh"

namespace lockstep::cuda {
namespace {

// Where a thread's shares of a row's turned inputs go, from one run on.
class InputWriter {
 public:
  // With few tokens, thread 8 q + 2 i + h has word i of threads 2 h and 2 h + 1.
  __device__ __forceinline__ InputWriter(uint4* first_run, bool are_few) : are_few_(are_few) {
    const unsigned thread = threadIdx.x % 32;
    to_ = reinterpret_cast<uint32_t*>(first_run) +
          (are_few ? thread / 8 * 16 + thread % 2 * 8 + thread % 8 / 2 : 2 * thread);
    compute_now(to_);
  }

  // Of four bf16, in F16.
  __device__ __forceinline__ static uint2 turned(uint2 bits, uint2 scales) {
    RunShare values{{low_float(bits.x), high_float(bits.x), low_float(bits.y), high_float(bits.y)}};
    values.scale(RunShare::of_f16(scales));
    values.turn();
    return {pack_f16(values.at[0], values.at[1]), pack_f16(values.at[2], values.at[3])};
  }

  __device__ __forceinline__ void write(int run, uint2 four) const {
    if (are_few_) {
      to_[64 * run] = four.x;
      to_[64 * run + 4] = four.y;
    } else {
      *reinterpret_cast<uint2*>(to_ + 64 * run) = four;
    }
  }

 private:
  uint32_t* to_;
  bool are_few_;
};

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
    return {task, index, task.bank_of_row(index)};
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
#if __CUDA_ARCH__ < 1000
  // So that a round's blocks all run at once. Later GPUs would spill with so few registers.
  static constexpr int kBlocksPerMultiprocessor = 12;
#endif
  bool are_ready;

  // The launch before an expert's first product makes the groups. That product reads them before its own wait.
  [[nodiscard]] Footprint footprint() const {
    const TrellisTask& first = tasks.at[0];
    return {.early_reads = {first.groups.experts, first.product.weights.bank_offsets,
                            are_ready ? first.product.in : Region{}, are_ready ? tasks.at[1].product.in : Region{}},
            .writes = {first.turned, tasks.at[1].turned},
            .releases_early = !first.is_grouped() || first.halves() == 1};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    const auto [task, row, bank] = own_row();
    const int part_jobs = ceil_div(task.input_runs(), Runs);
    const int part = small_quotient(job(), part_jobs);
    const int first = (job() - part * part_jobs) * Runs;
    if (bank == nullptr || part >= task.product.weights.trellis.parts) return turn.wait();
    const int count = task.input_runs() - first;
    const uint2* own_scales = task.own_scales(bank, TrellisPlace::slot_of(bank, part), first);
    uint2 scales[Runs];
#pragma unroll
    for (int i = 0; i < Runs; ++i) scales[i] = own_scales[32 * min(i, count - 1)];
    const int column = first * kTurnedValues + 4 * thread_in_warp();
    const int columns = task.product.weights.columns - column;
    const Bf16* from = task.product.in.row(small_quotient(row, task.groups.pairs_per_row)) + column;
    const InputWriter writer(task.turned + (task.first_turned(part, row) + 16 * first), tasks.at[0].has_few_tokens());
    compute_now(from);
    if (!are_ready) turn.wait();
    uint2 bits[Runs] = {};
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      if (i * kTurnedValues < columns) bits[i] = *reinterpret_cast<const uint2*>(from + i * kTurnedValues);
    }
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      bits[i] = InputWriter::turned(bits[i], scales[i]);
      compute_now(bits[i].x);
      compute_now(bits[i].y);
    }
    if (are_ready) turn.wait();
#pragma unroll
    for (int i = 0; i < Runs; ++i) {
      if (i < count) writer.write(i, bits[i]);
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
    turn.wait();
    const float4 sums = task.own_sums(row, job());
    writer.write(row, sums, task.halves() == 2 ? task.own_sums(row, runs + job()) : sums);
  }
};

// A warp takes one run of one row. Without slices to add it has so few registers that all warps run at once.
template <bool AreApart>
struct TurnBetween : Kernel {
  static constexpr int kWarps = 4;
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kBlocksPerMultiprocessor = 6;  // so that one fits beside the product
  TrellisTasks gated;
  TrellisTasks next;

  [[nodiscard]] LOCKSTEP_HOST_DEVICE int jobs(int which) const {
    return gated.at[which].rows() * gated.at[which].product.weights.trellis.runs;
  }

  [[nodiscard]] Footprint footprint() const {
    const TrellisTask& first = gated.at[0];
    return {.early_reads = {first.groups.experts, first.product.weights.bank_offsets,
                            next.at[0].product.weights.bank_offsets},
            .writes = {first.product.written(first.groups.pairs_per_row), gated.at[1].product.written(),
                       next.at[0].turned, next.at[1].turned},
            .releases_early = true};
  }

  __device__ void run(Turn turn) const {
    turn.release_early();
    int job = static_cast<int>(blockIdx.x) * kWarps + warp_index();
    const int which = job < jobs(0) ? 0 : 1;
    job -= which * jobs(0);
    if (job >= jobs(which)) return turn.wait();
    const TrellisTask& task = gated.at[which];
    const TrellisTask& reader = next.at[which];
    const int runs = task.product.weights.trellis.runs;
    const int row = job / runs;
    const int run = job - row * runs;
    const std::byte* bank = task.bank_of_row(row);
    const std::byte* next_bank = reader.bank_of_row(row);
    if (bank == nullptr) return turn.wait();
    const TrellisSlot next_slot = TrellisPlace::slot_of(next_bank, 0);
    const RunWriter outputs(task, bank, run);
    const uint2 scales = *reader.own_scales(next_bank, next_slot, run);
    const InputWriter inputs(reader.turned + (reader.first_turned(0, row) + 16 * run), true);
    const bool is_padding = run * kTurnedValues + 4 * thread_in_warp() >= reader.product.weights.columns;
    turn.wait();
    const RunShare hidden =
        outputs.write(row, task.own_sums<AreApart>(row, run), task.own_sums<AreApart>(row, runs + run));
    inputs.write(0, InputWriter::turned(is_padding ? uint2{} : hidden.as_bf16(), scales));
  }
};

template <bool AreApart>
void launch_between(Context& context, const TrellisTasks& gated, const TrellisTasks& next) {
  const TurnBetween<AreApart> kernel{{}, gated, next};
  launch(context, kernel, ceil_div(kernel.jobs(0) + kernel.jobs(1), kernel.kWarps));
}

template <int Runs>
void launch_inputs(Context& context, const TrellisTasks& tasks, bool are_ready) {
  const TurnInputs<Runs> kernel{{{}, tasks}, are_ready};
  launch(context, kernel, kernel.grid([](const TrellisTask& task) {
    return task.product.weights.trellis.parts * ceil_div(task.input_runs(), Runs);
  }));
}

void make_room_for_inputs(Context& context, TrellisTasks& tasks) {
  constexpr int kStepChunks = 8;  // which a product reads ahead
  for (TrellisTask& task : tasks.at) {
    const size_t runs = size_t{1} * task.product.weights.trellis.parts * task.rows() * task.input_runs();
    if (runs > 0) task.turned = context.scratch<uint4>(16 * runs + kStepChunks);
  }
}

}  // namespace

void turn_inputs(Context& context, TrellisTasks& tasks, bool are_ready) {
  make_room_for_inputs(context, tasks);
  // Few rows would leave most multiprocessors idle.
  (tasks.at[0].rows() <= 64 ? launch_inputs<1> : launch_inputs<5>)(context, tasks, are_ready);
}

void turn_outputs(Context& context, const TrellisTasks& tasks) {
  if (tasks.at[0].sums == nullptr) return;
  const TurnOutputs kernel{{{}, tasks}};
  launch(context, kernel, kernel.grid([](const TrellisTask& task) { return task.product.weights.trellis.runs; }));
}

void turn_between(Context& context, const TrellisTasks& gated, TrellisTasks& next) {
  make_room_for_inputs(context, next);
  (gated.are_apart() ? launch_between<true> : launch_between<false>)(context, gated, next);
}

}  // namespace lockstep::cuda
