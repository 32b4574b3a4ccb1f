#include "ranks/leader.h"

#include "base/error.h"
#include "ranks/led_model.h"

namespace lockstep {
namespace {

class LedDevice final : public Device {
 public:
  using Kind = RankCall::Kind;
  using Work = std::function<void()>;

  LedDevice(Caller& caller, int on_this_machine)
      : caller_(caller), team_(caller.team()), own_(team_.backend().device), on_this_machine_(on_this_machine) {}

  // Every rank allocates the same, so the one with the least room decides. Those on one machine share its memory.
  [[nodiscard]] DeviceInfo info() const override {
    const auto held = caller_.lock();
    DeviceInfo least = own_.info();
    least.name = fmt::format("{} ranks of {}", team_.backend().place.ranks, least.name);
    if (caller_.is_silent()) return least;
    caller_.tell({Kind::kDescribe});
    for (int link = 0; link < caller_.links().count(); ++link) {
      const auto room = caller_.links().receive_value<RankRoom>(link);
      least.free_bytes = std::min(least.free_bytes, room.free_bytes);
      least.host_free_bytes = std::min(least.host_free_bytes, room.host_free_bytes);
    }
    least.host_free_bytes /= on_this_machine_;
    if (least.shares_host_memory()) least.free_bytes /= on_this_machine_;
    return least;
  }

  Buffer allocate(size_t size_bytes) override { return caller_.mirror_buffer(own_.allocate(size_bytes)); }
  Buffer allocate_staging(size_t size_bytes) override { return own_.allocate_staging(size_bytes); }

  void upload(void* device, const void* host, size_t size_bytes) override {
    if (size_bytes == 0) return;
    caller_.mirror(
        {.kind = Kind::kUpload, .size = size_bytes, .to = device}, [&] { own_.upload(device, host, size_bytes); },
        [&] {
          caller_.links().send({static_cast<const std::byte*>(host), size_bytes});
        });
  }
  void download(void* host, const void* device, size_t size_bytes) override {
    // Into memory that is not for staging, it waits for all that is queued.
    caller_.mirror({Kind::kNothing}, [&] { own_.download(host, device, size_bytes); });
  }
  void copy(void* to, const void* from, size_t size_bytes) override {
    caller_.mirror({.kind = Kind::kCopy, .size = size_bytes, .to = to, .from = from},
                   [&] { own_.copy(to, from, size_bytes); });
  }
  void upload_shares(void* device, const void* host, size_t size_bytes) override {
    caller_.mirror({.kind = Kind::kUploadShares, .size = size_bytes, .to = device}, [&] {
      team_.upload_shares(static_cast<std::byte*>(device), static_cast<const std::byte*>(host), size_bytes);
    });
  }
  void download_shares(void* host, const void* device, size_t size_bytes) override {
    caller_.mirror({.kind = Kind::kDownloadShares, .size = size_bytes, .from = device}, [&] {
      team_.download_shares(static_cast<std::byte*>(host), static_cast<const std::byte*>(device), size_bytes);
    });
  }
  void wait() override {
    caller_.mirror({Kind::kWait}, [&] { team_.wait(); });
  }
  void expect_working() override { caller_.links().expect_working(); }

  void replay(uint64_t key, const Work& work) override {
    caller_.mirror_work({.kind = Kind::kReplay, .size = key}, work, [&](const Work& all) { own_.replay(key, all); });
  }
  void record(uint64_t key, const Work& work) override {
    caller_.mirror_work({.kind = Kind::kRecord, .size = key}, work, [&](const Work& all) { own_.record(key, all); });
  }
  void forget(uint64_t key_bits) override {
    caller_.mirror({.kind = Kind::kForget, .size = key_bits}, [&] { own_.forget(key_bits); });
  }
  std::vector<LaunchTime> profile(const Work& work) override {
    std::vector<LaunchTime> times;
    caller_.mirror_work({Kind::kProfile}, work, [&](const Work& all) { times = own_.profile(all); });
    return times;
  }
  double measure_bandwidth() override { return own_.measure_bandwidth(); }

 private:
  Caller& caller_;
  Team& team_;
  Device& own_;
  int on_this_machine_;
};

// Each rank loads its own weights. Only the copies of lm_head are made by the engine.
class LedWeights final : public WeightStore {
 public:
  using Kind = RankCall::Kind;

  explicit LedWeights(Caller& caller) : caller_(caller), own_(caller.team().backend().weights) {}

  [[nodiscard]] bool is_subset(const Matrix& matrix) const { return &matrix == subset_; }

  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) override { return own_.load(parts, layout); }
  Buffer load(std::span<const float> values) override { return own_.load(values); }
  [[nodiscard]] MatrixPtr outline(std::span<const MatrixSource> parts, MatrixLayout layout) const override {
    return own_.outline(parts, layout);
  }

  MatrixPtr make_subset(const Matrix& full, int rows, Fidelity fidelity, RunKind kind) override {
    MatrixPtr subset = own_.make_subset(full, rows, fidelity, kind);
    if (kind == RunKind::kDry) return subset;
    caller_.tell({Kind::kMakeSubset, {rows, static_cast<int32_t>(fidelity)}});
    subset_ = subset.get();
    return subset;
  }
  void fill_subset(Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) override {
    caller_.mirror({.kind = Kind::kFillSubset, .numbers = {first, count}, .from = rows},
                   [&] { own_.fill_subset(subset, full, first, rows, count); });
  }
  MatrixPtr make_screen(const Matrix& full, RunKind kind) override {
    MatrixPtr screen = own_.make_screen(full, kind);
    if (kind == RunKind::kReal) caller_.tell({Kind::kMakeScreen});
    return screen;
  }

  // A new model's lm_head may lie where an old subset did.
  void forget_subset() { subset_ = nullptr; }

 private:
  Caller& caller_;
  WeightStore& own_;
  const Matrix* subset_ = nullptr;
};

class LedOps final : public Ops {
 public:
  using Kind = RankCall::Kind;

  LedOps(Caller& caller, const LedWeights& weights)
      : caller_(caller), weights_(weights), own_(caller.team().backend().ops) {}

  [[nodiscard]] LayerBytes layer_bytes(const DeltaNet& layer) const override { return own_.layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Attention& layer) const override { return own_.layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Ngram& layer) const override { return own_.layer_bytes(layer); }
  [[nodiscard]] std::vector<std::string> kernel_names() const override { return own_.kernel_names(); }

  size_t reserve_scratch(const std::function<void()>& largest, RunKind kind) override {
    size_t size_bytes = 0;
    const auto reserve = [&](const std::function<void()>& work) { size_bytes = own_.reserve_scratch(work, kind); };
    if (kind == RunKind::kDry) {
      caller_.silently([&] { reserve(largest); });
    } else {
      caller_.mirror_work({Kind::kReserveScratch}, largest, reserve);
    }
    return size_bytes;
  }

 private:
  void queue(const Op& call) override {
    const auto held = caller_.lock();
    if (caller_.is_silent()) return own_.run(call);
    caller_.mirror(std::visit([this](const auto& own) { return call_of(own); }, call), [&] { own_.run(call); });
  }

  // The ops that the engine calls itself. Its products are with lm_head, or with a copy of that.
  static RankCall call_of(const auto& call) { fail("{} runs on several ranks only within a model", call.kName); }
  static RankCall call_of(const op::Gather& call) {
    return {.kind = Kind::kGather, .numbers = {call.step}, .from = call.rows, .in = call.in, .out = call.out};
  }
  [[nodiscard]] RankCall call_of(const op::Linear& call) const {
    return {
        .kind = Kind::kLinear, .numbers = {weights_.is_subset(call.matrix) ? 1 : 0}, .in = call.in, .out = call.out};
  }
  static RankCall call_of(const op::ScreenLogits& call) {
    return {.kind = Kind::kScreenLogits, .in = call.in, .out = call.out, .sampling = call.sampling};
  }
  static RankCall call_of(const op::Sample& call) {
    return {.kind = Kind::kSample, .in = call.logits, .sampling = call.sampling};
  }
  static RankCall call_of(const op::Accept& call) {
    return {.kind = Kind::kAccept, .from = call.drawn, .batch = call.batch, .chain = call.chain};
  }
  static RankCall call_of(const op::Extend& call) {
    return {.kind = Kind::kExtend, .from = call.drawn, .chain = call.chain};
  }

  Caller& caller_;
  const LedWeights& weights_;
  Ops& own_;
};

struct Leader final : RankLoader {
  Leader(const Backend& own, Followers followers)
      : team(own, std::move(followers.sockets)), device(caller, followers.on_this_machine) {}

  std::unique_ptr<Model> load(Checkpoint& checkpoint, const ExpertPlacer& place) override {
    weights.forget_subset();
    return load_led_model(caller, checkpoint, place, device.info());
  }

  Team team;
  Caller caller{team};
  LedDevice device;
  LedWeights weights{caller};
  LedOps ops{caller, weights};
};

}  // namespace

std::unique_ptr<Backend> lead_ranks(const Backend& own, Followers followers) {
  const auto leader = std::make_shared<Leader>(own, std::move(followers));
  return std::make_unique<Backend>(
      Backend{leader->device, leader->weights, leader->ops, leader, leader->team.backend().place, leader.get()});
}

}  // namespace lockstep
