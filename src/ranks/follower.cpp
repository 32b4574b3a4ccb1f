#include "ranks/follower.h"

#include <map>
#include <optional>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "media/picture.h"
#include "ranks/call.h"
#include "ranks/team.h"

namespace lockstep {
namespace {

class Follower {
 public:
  Follower(Team& team, std::unique_ptr<Checkpoint> checkpoint)
      : team_(team), links_(team.links()), backend_(team.backend()), checkpoint_(std::move(checkpoint)) {}

  [[noreturn]] void run() {
    for (;;) {
      const RankCall call = next_call();
      std::optional<Links::DeviceWait> waiting;
      if (team_.is_on_gpus()) waiting.emplace(links_);
      obey(call);
    }
  }

 private:
  using Kind = RankCall::Kind;

  RankCall next_call() {
    auto call = links_.receive_value<RankCall>();
    links_.count_call();
    call.change_pointers([this](uintptr_t travelling) {
      const size_t number = travelling >> kRegionShift;
      const std::byte* start = number <= RankCall::kResults ? results_.at(number - 1) : buffers_.at(number).data();
      return std::bit_cast<uintptr_t>(start) + (travelling - (number << kRegionShift));
    });
    return call;
  }

  void expect_call(Kind kind) {
    if (next_call().kind != kind) fail("it is out of step with rank 0");
  }

  Model& model() {
    if (!model_) fail("it has no weights loaded");
    return *model_;
  }

  void obey(const RankCall& call) {
    if (call.kind < Kind::kOpenForward) {
      if (const RowsView rows = run_pass(call); !rows.empty())
        results_.at(static_cast<size_t>(call.kind)) = reinterpret_cast<std::byte*>(rows.data);
    } else if (call.kind < Kind::kDescribe) {
      obey_model(call);
    } else if (call.kind < Kind::kReplay) {
      obey_device(call);
    } else if (call.kind < Kind::kBegin) {
      run_work(call);
    } else {
      obey_op(call);
    }
  }

  RowsView run_pass(const RankCall& call) {
    Ops& ops = backend_.ops;
    if (call.kind == Kind::kForward) return model().forward(ops, call.batch);
    if (call.kind == Kind::kFinishForward) return model().finish_forward(ops, call.batch);
    if (call.kind == Kind::kAbsorb) return model().absorb(ops, call.batch, call.numbers[0] != 0);
    if (call.kind == Kind::kStartChain) return model().start_chain(ops, call.batch, call.chain);
    return model().step_chain(ops, call.chain);
  }

  void obey_model(const RankCall& call) {
    switch (call.kind) {
      case Kind::kOpenForward:
        return model().open_forward(backend_.ops, call.batch);
      case Kind::kReserve: {
        Allocator allocator(backend_.device, static_cast<RunKind>(call.numbers[2]));
        return model().reserve(allocator, call.numbers[0], call.numbers[1]);
      }
      case Kind::kPrepare:
        return model().prepare(backend_.device, receive_segments(call.size));
      case Kind::kPrepareAhead:
        return model().prepare_ahead(receive_segments(call.size));
      case Kind::kRunTower: {
        const auto& [height, width, frames, piece, shelf_row] = call.numbers;
        Picture picture{{height, width}, std::vector<Image>(frames)};
        for (int frame = 0; piece == 0 && frame < frames; ++frame)
          picture.frames[frame].rgb = links_.receive_list<std::vector<uint8_t>>();
        return model().run_tower(backend_, picture, piece, shelf_row);
      }
      case Kind::kCallLargestPicture:
        return model().call_largest_picture(backend_.ops);
      case Kind::kBringAdapter: {
        const Adapter adapter{links_.receive_list<std::vector<Adapter::Change>>(),
                              links_.receive_list<std::vector<Bf16>>()};
        model().bring_adapter(backend_.device, adapter,
                              {static_cast<Bf16*>(call.to), static_cast<LowRank*>(call.table), call.numbers[0]});
        return;
      }
      case Kind::kDropAdapters:
        return model().drop_adapters();
      case Kind::kLoad:
        return load();
      default:
        subset_.reset();
        screen_.reset();
        model_.reset();
    }
  }

  void obey_device(const RankCall& call) {
    Device& device = backend_.device;
    switch (call.kind) {
      case Kind::kDescribe: {
        const DeviceInfo info = device.info();
        return links_.send_value(RankRoom{info.free_bytes, info.host_free_bytes});
      }
      case Kind::kAllocate:
        buffers_[call.numbers[0]] = device.allocate(call.size);
        return;
      case Kind::kFree:
        buffers_.erase(call.numbers[0]);
        return;
      case Kind::kUpload:
        uploaded_.resize(call.size);
        links_.receive(0, uploaded_);
        return device.upload(call.to, uploaded_.data(), call.size);
      case Kind::kCopy:
        return device.copy(call.to, call.from, call.size);
      case Kind::kUploadShares:
        return team_.upload_shares(static_cast<std::byte*>(call.to), nullptr, call.size);
      case Kind::kDownloadShares:
        return team_.download_shares(nullptr, static_cast<const std::byte*>(call.from), call.size);
      case Kind::kWait:
        return team_.wait();
      case Kind::kForget:
        return device.forget(call.size);
      default:
        return;
    }
  }

  void run_work(const RankCall& call) {
    const auto work = [this] {
      expect_call(Kind::kBegin);
      for (RankCall inner = next_call(); inner.kind != Kind::kEnd; inner = next_call()) obey(inner);
    };
    if (call.kind == Kind::kReplay) backend_.device.replay(call.size, work);
    if (call.kind == Kind::kRecord) backend_.device.record(call.size, work);
    if (call.kind == Kind::kProfile) backend_.device.profile(work);
    if (call.kind == Kind::kReserveScratch) backend_.ops.reserve_scratch(work, RunKind::kReal);
    expect_call(Kind::kDone);
  }

  void obey_op(const RankCall& call) {
    const Matrix& lm_head = model().lm_head();
    const auto* rows = static_cast<const int32_t*>(call.from);
    const auto* drawn = static_cast<const Drawn*>(call.from);
    Ops& ops = backend_.ops;
    switch (call.kind) {
      case Kind::kMakeSubset:
        subset_.reset();
        subset_ = backend_.weights.make_subset(lm_head, call.numbers[0], static_cast<Fidelity>(call.numbers[1]),
                                               RunKind::kReal);
        return;
      case Kind::kFillSubset:
        return backend_.weights.fill_subset(*subset_, lm_head, call.numbers[0], rows, call.numbers[1]);
      case Kind::kMakeScreen:
        screen_.reset();
        screen_ = backend_.weights.make_screen(lm_head, RunKind::kReal);
        return;
      case Kind::kGather:
        return ops.run(op::Gather{call.in, rows, call.numbers[0], call.out});
      case Kind::kLinear:
        return ops.run(op::Linear{call.numbers[0] != 0 ? *subset_ : lm_head, call.in, call.out});
      case Kind::kScreenLogits:
        return ops.run(op::ScreenLogits{lm_head, *screen_, call.sampling, call.in, call.out});
      case Kind::kSample:
        return ops.run(op::Sample{call.sampling, call.in});
      case Kind::kAccept:
        return ops.run(op::Accept{call.batch, drawn, call.chain});
      case Kind::kExtend:
        return ops.run(op::Extend{drawn, call.chain});
      default:
        fail("it is out of step with rank 0");
    }
  }

  std::vector<SegmentTokens> receive_segments(size_t count) {
    tokens_.resize(count);
    std::vector<SegmentTokens> segments;
    for (std::vector<Token>& tokens : tokens_) {
      const auto [first_row, rows] = links_.receive_value<std::array<int, 2>>();
      tokens = links_.receive_list<std::vector<Token>>();
      segments.push_back({tokens, first_row, rows});
    }
    return segments;
  }

  // A failure is only reported, since rank 0 may go back to the weights that it had.
  void load() {
    const auto split = links_.receive_value<ExpertSplit>();
    const std::filesystem::path folder = links_.receive_list<std::string>();
    const auto identity = links_.receive_list<std::string>();
    std::string failure;
    try {
      choose_checkpoint(folder, identity);
      model_ = load_model(*checkpoint_, backend_, [&](const ModelSurvey&, const DeviceInfo&) { return split; });
      static_cast<void>(checkpoint_->weights_identity());  // throws if a file has changed meanwhile
    } catch (const std::exception& error) {
      failure = error.what();
    }
    links_.send_list(failure);
    links_.send_value(model_ ? shape_of(*model_) : RankShape{});
  }

  void choose_checkpoint(const std::filesystem::path& folder, const std::string& identity) {
    const auto is_it = [&](const std::unique_ptr<Checkpoint>& held) {
      try {
        return held && held->update_folder() == folder && held->weights_identity() == identity;
      } catch (const Error&) {
        if (folder.empty()) throw;
        return false;  // its files have been written again
      }
    };
    if (is_it(checkpoint_)) return;
    if (is_it(earlier_)) return checkpoint_.swap(earlier_);
    auto next = std::make_unique<Checkpoint>(folder, *checkpoint_);
    if (next->weights_identity() != identity) fail("the checkpoint in {} differs from rank 0's", folder.string());
    earlier_ = std::exchange(checkpoint_, std::move(next));
  }

  Team& team_;
  Links& links_;
  const Backend& backend_;
  std::unique_ptr<Checkpoint> earlier_;
  std::unique_ptr<Checkpoint> checkpoint_;
  std::unique_ptr<Model> model_;
  MatrixPtr subset_;
  MatrixPtr screen_;
  std::array<std::byte*, RankCall::kResults> results_{};
  std::map<size_t, Buffer> buffers_;
  std::vector<std::byte> uploaded_;
  std::vector<std::vector<Token>> tokens_;
};

}  // namespace

void follow_leader(const Backend& own, std::unique_ptr<Checkpoint> checkpoint, RankSockets sockets) {
  std::vector<RankSockets> only;
  only.push_back(std::move(sockets));
  Team team(own, std::move(only));
  // It outlives the loss: freeing its memory waits for the GPU, which may be waiting for another rank.
  Follower follower(team, std::move(checkpoint));
  try {
    follower.run();
  } catch (const std::exception& error) {
    if (team.links().is_dismissed()) return;
    team.links().lose(fmt::format("rank {} has failed: {}", own.place.rank, error.what()));
    team.links().expect_working();
  }
}

}  // namespace lockstep
