// The exchange between GPUs. NCCL is opened only when it is asked for, so these few types stand for its header.
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <thread>

#include "backends/cuda/nccl.h"
#include "base/error.h"

namespace lockstep {
namespace cuda {
namespace {

struct Nccl {
  using Ticket = std::array<char, 128>;
  static constexpr int kBytesType = 1;

  Nccl() : library(dlopen("libnccl.so.2", RTLD_NOW)) {
    if (library == nullptr) {
      fail("several GPUs need NCCL: install libnccl2, or put the folder of libnccl.so.2 in LD_LIBRARY_PATH ({})",
           dlerror());  // NOLINT(concurrency-mt-unsafe): glibc keeps one for each thread
    }
    find(get_version, "ncclGetVersion");
    find(get_ticket, "ncclGetUniqueId");
    find(join, "ncclCommInitRank");
    find(all_gather, "ncclAllGather");
    find(get_late_error, "ncclCommGetAsyncError");
    find(abort, "ncclCommAbort");
    find(error_text, "ncclGetErrorString");
  }

  template <typename Function>
  void find(Function*& function, const char* name) {
    function = reinterpret_cast<Function*>(dlsym(library, name));
    if (function == nullptr) fail("libnccl.so.2 has no {}: install a newer one", name);
  }

  void check(int status, std::string_view action) const {
    if (status != 0) fail("NCCL, while {}: {}. NCCL_DEBUG=WARN says more", action, error_text(status));
  }

  void* library;
  int (*get_version)(int*) = nullptr;
  int (*get_ticket)(Ticket*) = nullptr;
  int (*join)(void**, int, Ticket, int) = nullptr;
  int (*all_gather)(const void*, void*, size_t, int, void*, cudaStream_t) = nullptr;
  int (*get_late_error)(void*, int*) = nullptr;
  int (*abort)(void*) = nullptr;
  const char* (*error_text)(int) = nullptr;
};

const Nccl& nccl() {
  static const Nccl opened;
  return opened;
}

// The group lasts as long as the process: NCCL would wait to close it until every graph that uses it is gone.
class NcclExchange final : public Exchange {
 public:
  NcclExchange(Context& context, const RankPlace& place, const std::string& ticket) : context_(context) {
    Nccl::Ticket own{};
    ticket.copy(own.data(), own.size());
    nccl().check(nccl().join(&group_, place.ranks, own, place.rank), "joining the ranks");
  }

  void gather(const void* own, void* all, size_t size_bytes) override {
    expect_open();
    nccl().check(nccl().all_gather(own, all, size_bytes, Nccl::kBytesType, group_, context_.queue_between_kernels()),
                 "gathering");
    constexpr size_t kCountedBytes = size_t{4} << 20;  // in a smaller pass, counting would take time that shows
    const auto count = [](void* counter) { ++*static_cast<std::atomic<uint64_t>*>(counter); };
    if (size_bytes >= kCountedBytes) check(cudaLaunchHostFunc(context_.queue(), count, &gathered()), "gathering");
  }

  [[nodiscard]] uint64_t progress() const override { return gathered(); }

  void expect_working() override {
    expect_open();
    int status = 0;
    nccl().check(nccl().get_late_error(group_, &status), "gathering");
    nccl().check(status, "gathering");
  }

  // The kernels end at once, but the call may never return. So the process must end before CUDA is torn down under it.
  void abort() override {
    if (is_aborted_.exchange(true)) return;
    on_exit(
        [](int status, void* /*unused*/) {
          static_cast<void>(std::fflush(nullptr));
          std::_Exit(status);
        },
        nullptr);
    std::thread(nccl().abort, group_).detach();
  }

 private:
  // It outlives whatever is queued.
  static std::atomic<uint64_t>& gathered() {
    static std::atomic<uint64_t> count = 0;
    return count;
  }

  void expect_open() const {
    if (is_aborted_) fail("the ranks have parted");
  }

  Context& context_;
  void* group_ = nullptr;
  std::atomic<bool> is_aborted_ = false;
};

}  // namespace

std::unique_ptr<Exchange> join_nccl(Context& context, const RankPlace& place, const std::string& ticket) {
  return std::make_unique<NcclExchange>(context, place, ticket);
}

}  // namespace cuda

std::string nccl_version() {
  int version = 0;
  cuda::nccl().check(cuda::nccl().get_version(&version), "reading its version");
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

std::string make_nccl_ticket() {
  cuda::Nccl::Ticket ticket{};
  cuda::nccl().check(cuda::nccl().get_ticket(&ticket), "opening its port");
  return {ticket.begin(), ticket.end()};
}

}  // namespace lockstep
