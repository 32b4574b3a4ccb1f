#include <algorithm>
#include <numeric>
#include <sstream>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "cli/loading.h"
#include "diagnostics/bench/bench_report.h"
#include "engine/round/rehearsal.h"

namespace lockstep {
namespace {

// Reading more before the timing would take longer than the timing itself.
constexpr int64_t kMostReadTokens = 1 << 18;

void declare_list(Options& options, const std::string& name, std::vector<int>& target, const std::string& help,
                  int least, int most) {
  options.add({name, "N,...", help, [=, &target](const std::string& text) {
                 target.clear();
                 std::istringstream items(text + ",");
                 for (std::string item; std::getline(items, item, ',');)
                   target.push_back(parse_integer(name, item, least, most));
               }});
}

double median_of(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

class BenchCommand : public Command {
 public:
  void declare(Options& options) override {
    flags_.declare_some(options, {"MODEL", "--backend", "--threads", "--gpu-memory-gib", "--prompt-chunk", "--ablate",
                                  "--tp", "--rank", "--master", "--master-port"});
    flags_.ranks.may_run_alone = true;
    declare_list(options, "--lanes", lanes_, "Streams in a round (default 1)", 1, 4096);
    declare_list(options, "--rows", rows_, "Rows a lane: 1 is plain, 4 has three drafts (default 1,4)", 1,
                 kMaxDrafts + 1);
    declare_list(options, "--context", contexts_, "Tokens that each lane already holds (default 1024)", 0, 1 << 24);
    declare_list(options, "--prompt-rows", prompt_rows_, "Also time one lane's prompt chunks of these sizes", 1,
                 1 << 20);
    options.integer("--repeats", repeats_, "Rounds of each kind; times are their medians (default 9)", 1, 10000);
    options.real("--temperature", settings_.temperature, "Of every lane (default 0)", 0, 1e6);
    options.integer("--top-k", settings_.top_k, "Of every lane (default 0)");
    options.real("--top-p", settings_.top_p, "Of every lane (default 1)", 0, 1);
    options.example("lockstep bench synthetic:flash-next-fp4 --lanes 1,16 --rows 1,4");
  }

  int run() override {
    flags_.engine = engine_options();
    const LoadedModel loaded(flags_);
    bytes_per_second_ = loaded.backend->device.measure_bandwidth();
    fmt::print("{} on {}, which reads {:.1f} GB/s. Tokens are random, so no draft is kept.\n",
               loaded.checkpoint->name(), loaded.backend->device.info().name, bytes_per_second_ / 1e9);
    Meter meter(*loaded.backend, loaded.model->info().layers);
    Workspace workspace(meter.backend(), *loaded.model, flags_.engine);
    for (const int context : contexts_) {
      for (const int lanes : lanes_) {
        const bool is_read = int64_t{lanes} * context <= kMostReadTokens;
        Rehearsal rehearsal(workspace, lanes, context, is_read);
        for (const int rows : rows_) {
          measure(fmt::format("lanes {}, rows {}, context {}{}", lanes, rows, context, is_read ? "" : " of zeros"),
                  {.lanes = lanes, .rows = lanes * rows, .depth = rows - 1, .settings = settings_}, rehearsal, meter,
                  workspace);
        }
      }
      if (prompt_rows_.empty()) continue;
      Rehearsal rehearsal(workspace, 1, context, true);
      for (const int rows : prompt_rows_) {
        measure(fmt::format("prompt rows {}, context {}", rows, context),
                {.rows = rows, .prompt = true, .settings = settings_}, rehearsal, meter, workspace);
      }
    }
    print_round_totals(rounds_, bytes_per_second_);
    return 0;
  }

 private:
  [[nodiscard]] EngineOptions engine_options() const {
    EngineOptions options = flags_.engine;
    const int longest_chunk = prompt_rows_.empty() ? 0 : std::ranges::max(prompt_rows_);
    options.parallel = std::ranges::max(lanes_);
    options.drafts = std::ranges::max(rows_) - 1;
    options.context = std::ranges::max(contexts_) + std::max(longest_chunk, 2 * *options.drafts + 1);
    options.prompt_chunk = std::max(options.prompt_chunk, longest_chunk);
    options.prompt_cache_gib = 0;
    return options;
  }

  void measure(std::string title, const RehearsalShape& shape, Rehearsal& rehearsal, Meter& meter,
               Workspace& workspace) {
    Round& round = *workspace.round;
    MeasuredRound& measured = rounds_.emplace_back(MeasuredRound{std::move(title), shape.rows});
    rehearsal.time(shape);             // the first round of a shape is recorded
    constexpr int kWarmingRows = 128;  // for the expert cache
    for (int rows = shape.rows; workspace.link && rows < kWarmingRows; rows += shape.rows) rehearsal.time(shape);
    workspace.link.take_traffic();
    std::vector<double> served(repeats_);
    for (double& microseconds : served) microseconds = 1e6 * rehearsal.time(shape);
    if (workspace.link) print_traffic(measured.title, workspace.link, std::reduce(served.begin(), served.end()) / 1e6);
    measured.served_microseconds = median_of(served);
    measured.costs = meter.count([&] { round.run(rehearsal.next(shape)); });

    std::vector<std::vector<LaunchTime>> profiles(repeats_);
    for (std::vector<LaunchTime>& profile : profiles) profile = round.profile(rehearsal.next(shape));
    measured.launches = profiles.front();
    for (size_t launch = 0; launch < measured.launches.size(); ++launch) {
      std::vector<double> times;
      times.reserve(profiles.size());
      for (const std::vector<LaunchTime>& profile : profiles) times.push_back(profile.at(launch).microseconds);
      measured.launches[launch].microseconds = median_of(times);
    }
    print_round_by_op(measured, bytes_per_second_);
    if (flags_.ranks.count > 1) print_exchanges(measured, workspace.backend.place.exchange == nullptr);
  }

  static void print_exchanges(const MeasuredRound& measured, bool are_left_out) {
    OpCost all;
    for (const OpCost& cost : measured.costs) {
      all.exchanges += cost.exchanges;
      all.received_bytes += cost.received_bytes;
    }
    fmt::print("{} exchanges{} bring a rank {:.3f} MB\n", all.exchanges, are_left_out ? ", left out here," : "",
               all.received_bytes / 1e6);
  }

  // Means, since the misses vary from round to round.
  void print_traffic(const std::string& title, ExpertLink& link, double seconds) const {
    const ExpertTraffic traffic = link.take_traffic();
    const auto looked_up = static_cast<double>(traffic.hits + traffic.misses);
    fmt::print("\n{}: of {:.3f} ms, {:.1f} MB of experts take {:.3f} ms at the link's {:.1f} GB/s; {}\n", title,
               1e3 * seconds / repeats_, static_cast<double>(traffic.fetched_bytes) / 1e6 / repeats_,
               1e3 * link.seconds(traffic) / repeats_, link.bytes_per_second() / 1e9,
               looked_up > 0 ? fmt::format("{:.1f}% hit, and {:.1f}% were foreseen",
                                           100 * static_cast<double>(traffic.hits) / looked_up,
                                           100 * static_cast<double>(traffic.foreseen) / looked_up)
                             : "all are fetched ahead");
  }

  ServeFlags flags_;
  std::vector<int> lanes_ = {1};
  std::vector<int> rows_ = {1, 4};
  std::vector<int> contexts_ = {1024};
  std::vector<int> prompt_rows_;
  int repeats_ = 9;
  SamplingSettings settings_ = {.temperature = 0};
  double bytes_per_second_ = 0;
  std::vector<MeasuredRound> rounds_;
};

const CommandEntry kBenchEntry("bench", "Time a round op by op, against the memory's limit",
                               make_command<BenchCommand>);

}  // namespace
}  // namespace lockstep
