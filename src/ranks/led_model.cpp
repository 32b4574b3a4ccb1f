#include "ranks/led_model.h"

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "media/picture.h"

namespace lockstep {
namespace {

class LedModel final : public Model {
 public:
  using Kind = RankCall::Kind;

  LedModel(Caller& caller, std::unique_ptr<Model> own) : caller_(caller), own_(std::move(own)) {}
  LedModel(const LedModel&) = delete;
  LedModel& operator=(const LedModel&) = delete;
  ~LedModel() override {
    const auto held = caller_.lock();
    caller_.forget_results();
    caller_.tell({Kind::kUnload});
    caller_.links().flush();
  }

  [[nodiscard]] const ModelInfo& info() const override { return own_->info(); }
  [[nodiscard]] const Matrix& lm_head() const override { return own_->lm_head(); }
  [[nodiscard]] const Tower* tower() const override { return own_->tower(); }

  void reserve(Allocator& allocator, int rows, int segments) override {
    const auto held = caller_.lock();
    caller_.forget_results();
    caller_.silently([&] { own_->reserve(allocator, rows, segments); });
    // A dry run frees the activations too.
    caller_.tell({Kind::kReserve, {rows, segments, static_cast<int32_t>(allocator.kind())}});
  }

  void prepare(Device& device, std::span<const SegmentTokens> segments) override {
    with_segments(Kind::kPrepare, segments, [&] { own_->prepare(device, segments); });
  }
  void prepare_ahead(std::span<const SegmentTokens> segments) override {
    with_segments(Kind::kPrepareAhead, segments, [&] { own_->prepare_ahead(segments); });
  }

  RowsView forward(Ops& ops, const Batch& batch) override {
    return caller_.mirror_rows({.kind = Kind::kForward, .batch = batch}, [&] { return own_->forward(ops, batch); });
  }
  void open_forward(Ops& ops, const Batch& batch) override {
    caller_.mirror({.kind = Kind::kOpenForward, .batch = batch}, [&] { own_->open_forward(ops, batch); });
  }
  RowsView finish_forward(Ops& ops, const Batch& batch) override {
    return caller_.mirror_rows({.kind = Kind::kFinishForward, .batch = batch},
                               [&] { return own_->finish_forward(ops, batch); });
  }
  RowsView absorb(Ops& ops, const Batch& batch, bool cache_only) override {
    return caller_.mirror_rows({.kind = Kind::kAbsorb, .numbers = {cache_only ? 1 : 0}, .batch = batch},
                               [&] { return own_->absorb(ops, batch, cache_only); });
  }
  RowsView start_chain(Ops& ops, const Batch& batch, const Chain& chain) override {
    return caller_.mirror_rows({.kind = Kind::kStartChain, .batch = batch, .chain = chain},
                               [&] { return own_->start_chain(ops, batch, chain); });
  }
  RowsView step_chain(Ops& ops, const Chain& chain) override {
    return caller_.mirror_rows({.kind = Kind::kStepChain, .chain = chain},
                               [&] { return own_->step_chain(ops, chain); });
  }

  void run_tower(const Backend& backend, const Picture& picture, int piece, int shelf_row) override {
    const auto frames = static_cast<int32_t>(picture.frames.size());
    caller_.mirror(
        {Kind::kRunTower, {picture.size.height, picture.size.width, frames, piece, shelf_row}},
        [&] { own_->run_tower(backend, picture, piece, shelf_row); },
        [&] {
          for (int frame = 0; piece == 0 && frame < frames; ++frame)
            caller_.links().send_list(picture.frames[frame].rgb);
        });
  }
  void call_largest_picture(Ops& ops) override {
    caller_.mirror({Kind::kCallLargestPicture}, [&] { own_->call_largest_picture(ops); });
  }

  bool bring_adapter(Device& device, const Adapter& adapter, AdapterRoom room) override {
    bool reaches_further = false;
    caller_.mirror(
        {.kind = Kind::kBringAdapter, .numbers = {room.index}, .to = room.values, .table = room.table},
        [&] { reaches_further = own_->bring_adapter(device, adapter, room); },
        [&] {
          caller_.links().send_list(adapter.changes);
          caller_.links().send_list(adapter.values);
        });
    return reaches_further;
  }
  void drop_adapters() override {
    own_->drop_adapters();
    caller_.tell({Kind::kDropAdapters});
  }

 private:
  // The others get only the tokens that choose rows of the host's table.
  void with_segments(Kind kind, std::span<const SegmentTokens> segments, const std::function<void()>& own) {
    if (info().host_table_bytes == 0) return own();
    caller_.mirror({.kind = kind, .size = segments.size()}, own, [&] {
      for (const SegmentTokens& segment : segments) {
        caller_.links().send_value(std::array{segment.first_row, segment.rows});
        caller_.links().send_list(segment.with_history(info().table_history));
      }
    });
  }

  Caller& caller_;
  std::unique_ptr<Model> own_;
};

// The first failure of a follower, or else nothing.
std::string await_loads(Links& links, const Model* own) {
  links.is_patient = true;
  std::string failure;
  for (int link = 0; link < links.count(); ++link) {
    std::string reason = links.receive_list<std::string>(link);
    const auto shape = links.receive_value<RankShape>(link);
    if (reason.empty() && own != nullptr && shape != shape_of(*own)) reason = "its checkpoint has another MTP head";
    if (failure.empty() && !reason.empty()) failure = fmt::format("rank {}: {}", link + 1, reason);
  }
  links.is_patient = false;
  return failure;
}

}  // namespace

std::unique_ptr<Model> load_led_model(Caller& caller, Checkpoint& checkpoint, const ExpertPlacer& place,
                                      const DeviceInfo& device) {
  const auto held = caller.lock();
  Links& links = caller.links();
  bool is_asked = false;
  const auto place_and_ask = [&](const ModelSurvey& survey, const DeviceInfo& /*own*/) {
    const ExpertSplit split = place ? place(survey, device) : ExpertSplit{};
    const std::string identity = checkpoint.weights_identity();
    caller.tell({RankCall::Kind::kLoad});
    links.send_value(split);
    links.send_list(checkpoint.update_folder().string());
    links.send_list(identity);
    links.flush();
    is_asked = true;
    return split;
  };
  try {
    std::unique_ptr<Model> own = load_model(checkpoint, caller.team().backend(), place_and_ask);
    is_asked = false;
    const std::string failure = await_loads(links, own.get());
    auto model = std::make_unique<LedModel>(caller, std::move(own));
    if (!failure.empty()) throw Error(failure);
    return model;
  } catch (...) {
    if (is_asked) {
      await_loads(links, nullptr);
      caller.tell({RankCall::Kind::kUnload});
    }
    throw;
  }
}

}  // namespace lockstep
