// `lockstep doctor`: whether this machine gives right and exact results, in a form that is fit to pass on.
#include <algorithm>
#include <chrono>
#include <utility>
#include <vector>

#include "base/error.h"
#include "base/progress.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"
#include "checkpoint/hub/hub_settings.h"
#include "cli/fetching.h"
#include "cli/loading.h"
#include "cli/version.h"
#include "diagnostics/doctor/machine_facts.h"
#include "diagnostics/doctor/quick_checks.h"
#include "diagnostics/verify/equalities.h"
#include "engine/round/workspace.h"

namespace lockstep {
namespace {

// Every kind of layer at the published widths, in under 5 GiB.
constexpr const char* kDoctorModel = "synthetic:flash-next-fp4,layers=4,experts=64";
// Holds verify's longest prompt.
constexpr int kDoctorContext = 4096;

// Paths say who the user is, and messages quote them.
std::string without_private_paths(std::string text, const std::string& model) {
  std::vector<std::pair<std::string, std::string>> names = {{hub_cache_folder().string(), "HUB_CACHE"},
                                                            {environment("HOME"), "~"}};
  if (model.starts_with('/')) names.emplace(names.begin(), model.substr(0, model.find_last_not_of('/') + 1), "MODEL");
  for (const auto& [path, name] : names) {
    if (path.size() < 2) continue;
    for (size_t at = text.find(path); at != std::string::npos; at = text.find(path, at + name.size()))
      text.replace(at, path.size(), name);
  }
  return text;
}

class DoctorCommand final : public Command {
 public:
  void declare(Options& options) override {
    options.model(model_, "A model to verify and time (default on a GPU: a small synthetic one)", false);
    device_.declare(options);
    options.example("lockstep doctor");
    options.example("lockstep doctor Qwen/Qwen3.5-0.8B");
  }

  int run() override {
    const auto start = std::chrono::steady_clock::now();
    line("lockstep", std::string(program_version()));
    for (const MachineFact& fact : machine_facts()) line(fact.name, fact.value);
    step("backend", [&] { return open_device(); });
    if (backend_) {
      step("contract", [&] { return run_quick_contract(*backend_, printer("contract")); });
      step("model", [&] { return check_model(); });
    }
    const std::chrono::duration<double> taken = std::chrono::steady_clock::now() - start;
    line("result",
         fmt::format("{}, in {:.0f} s", failed_.empty() ? "no fault found" : "FAILED: " + failed_, taken.count()));
    return failed_.empty() ? 0 : 1;
  }

 private:
  void line(const std::string& name, const std::string& value) const {
    fmt::print("{:<11}{}\n", name, without_private_paths(value, model_));
  }

  [[nodiscard]] LinePrinter printer(const char* name) const {
    return [this, name](const std::string& value) { line(name, value); };
  }

  // A failure is part of the report, and the next step is still tried.
  void step(const char* name, const std::function<bool()>& work) {
    try {
      if (work()) return;
    } catch (const std::exception& error) {
      line(name, fmt::format("FAIL    {}", error.what()));
    }
    failed_ += fmt::format("{}{}", failed_.empty() ? "" : ", ", name);
  }

  bool open_device() {
    std::unique_ptr<Backend> backend = open_backend(device_);
    const DeviceInfo device = backend->device.info();
    line("backend", fmt::format("{} ({}), with {} of {} free{}", device.backend, device.generation,
                                format_bytes(device.free_bytes), format_bytes(device.total_bytes),
                                device.is_integrated ? ", shared with the host" : ""));
    bytes_per_second_ = backend->device.measure_bandwidth();
    line("bandwidth", fmt::format("{:.1f} GB/s", bytes_per_second_ / 1e9));
    backend_ = std::move(backend);
    return true;
  }

  bool check_model() {
    if (model_.empty() && backend_->device.info().is_host) {
      line("model", "none: on the CPU, name one to have it verified and timed");
      return true;
    }
    const std::string name = model_.empty() ? kDoctorModel : model_;
    fetch_checked(name);
    Checkpoint checkpoint(name);
    const std::unique_ptr<Model> model = load_for_engine(checkpoint, *backend_, {});
    const ModelInfo& info = model->info();
    line("model", fmt::format("{}: {}, {} layers, {}", checkpoint.name(), info.architecture, info.layers,
                              format_bytes(info.weight_bytes)));
    step("verify", [&] { return verify(*model); });
    step("round", [&] {
      time_rounds(*backend_, *model, bytes_per_second_, printer("round"));
      return true;
    });
    return true;
  }

  bool verify(Model& model) {
    const auto show = [&](const EqualityRow& row) {
      const std::string detail = row.verdict == Verdict::kEqual ? "" : ": " + row.detail;
      line("verify", fmt::format("{:<20}{}{}", row.name, verdict_word(row.verdict), detail));
    };
    const EngineOptions options{.context = std::min(kDoctorContext, model.info().max_positions)};
    const std::vector<EqualityRow> rows = verify_equalities(*backend_, model, options, {.show = show});
    return std::ranges::count(rows, Verdict::kDiffers, &EqualityRow::verdict) == 0;
  }

  std::string model_;
  BackendFlags device_;
  std::unique_ptr<Backend> backend_;
  double bytes_per_second_ = 0;
  std::string failed_;  // the steps' names
};

const CommandEntry kDoctorEntry("doctor", "Describe and check this machine, for a report", make_command<DoctorCommand>);

}  // namespace
}  // namespace lockstep
