// The three sides of a backend, on one GPU.
#include <chrono>
#include <cstring>
#include <unordered_map>

#include "backends/cuda/context.h"
#include "backends/cuda/cuda.h"
#include "backends/cuda/experts/expert_cache.h"
#include "backends/cuda/nccl.h"
#include "backends/cuda/ops/ops.h"
#include "backends/cuda/probes.h"
#include "backends/cuda/screen/screen.h"
#include "backends/cuda/weights/loader.h"
#include "backends/cuda/weights/packing_plan.h"
#include "base/error.h"
#include "base/host_memory.h"

namespace lockstep {
namespace cuda {
namespace {

cudaDeviceProp device_properties() {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, 0), "reading the GPU's properties");
  return properties;
}

// What the driver takes for a process: its own tables and our code, and a stack for each thread that can run at once.
// The free memory cannot tell, since other programs change it too.
size_t context_bytes(const cudaDeviceProp& properties) {
  constexpr size_t kStackBytes = 1200;
  return (size_t{300} << 20) + kStackBytes * properties.multiProcessorCount * properties.maxThreadsPerMultiProcessor;
}

class CudaDevice final : public Device {
 public:
  explicit CudaDevice(size_t most_bytes)
      : most_bytes_(most_bytes), properties_(device_properties()), context_(properties_) {}

  Context& context() { return context_; }

  [[nodiscard]] DeviceInfo info() const override {
    DeviceInfo info{"cuda", properties_.name, fmt::format("sm_{}{}", properties_.major, properties_.minor)};
    if (const int other = stand_in_architecture(); other != 0)
      info.name += fmt::format(" with the code of sm_{}", other);
    check(cudaMemGetInfo(&info.free_bytes, &info.total_bytes), "reading the GPU's free memory");
    info.is_integrated = properties_.integrated != 0;
    info.host_free_bytes = host_memory().available_bytes;
    // There the runtime does not count the file cache as free, though it gives way.
    if (info.is_integrated) info.free_bytes = std::max(info.free_bytes, info.host_free_bytes);
    if (most_bytes_ > 0) {
      const size_t taken = context_bytes(properties_) + allocated_device_bytes();
      info.free_bytes = std::min(info.free_bytes, most_bytes_ - std::min(most_bytes_, taken));
      info.total_bytes = std::min(info.total_bytes, most_bytes_);
    }
    return info;
  }

  Buffer allocate(size_t size_bytes) override { return allocate_device(size_bytes); }
  Buffer allocate_staging(size_t size_bytes) override { return allocate_pinned(size_bytes); }

  void upload(void* device, const void* host, size_t size_bytes) override {
    queue_copy(device, host, size_bytes, cudaMemcpyHostToDevice);
  }
  void download(void* host, const void* device, size_t size_bytes) override {
    queue_copy(host, device, size_bytes, cudaMemcpyDeviceToHost);
  }
  void copy(void* to, const void* from, size_t size_bytes) override {
    queue_copy(to, from, size_bytes, cudaMemcpyDeviceToDevice);
  }
  void wait() override { check(cudaStreamSynchronize(context_.ordered_queue()), "running queued work"); }

  void record(uint64_t key, const std::function<void()>& work) override {
    if (!graphs_.contains(key)) graphs_.emplace(key, capture(work));
  }
  void replay(uint64_t key, const std::function<void()>& work) override {
    if (capturing_ || context_.sizing()) return work();
    record(key, work);
    check(cudaGraphLaunch(graphs_.at(key).get(), context_.ordered_queue()), "launching a graph");
  }

  void forget(uint64_t key_bits) override {
    wait();
    std::erase_if(graphs_, [&](const auto& graph) { return (graph.first & key_bits) == key_bits; });
    if (key_bits == 0) context_.shrink_scratch();
  }

  std::vector<LaunchTime> profile(const std::function<void()>& work) override {
    context_.begin_timeline();
    try {
      const GraphExec graph = capture([&] {
        work();
        mark_end(context_);
      });
      check(cudaGraphLaunch(graph.get(), context_.ordered_queue()), "launching a graph");
      wait();
    } catch (...) {
      context_.end_timeline();
      throw;
    }
    return context_.end_timeline();
  }

  double measure_bandwidth() override {
    constexpr int kPasses = 4;
    const Buffer memory = allocate(std::min<size_t>(size_t{2} << 30, info().free_bytes / 2));
    read_memory(context_, memory);
    wait();
    const auto start = std::chrono::steady_clock::now();
    for (int pass = 0; pass < kPasses; ++pass) read_memory(context_, memory);
    wait();
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    return static_cast<double>(kPasses * memory.size_bytes()) / seconds.count();
  }

 private:
  void queue_copy(void* to, const void* from, size_t size_bytes, cudaMemcpyKind kind) {
    if (size_bytes == 0 || context_.sizing()) return;
    check(cudaMemcpyAsync(to, from, size_bytes, kind, context_.ordered_queue()), "copying memory");
  }

  Graph end_capture() {
    capturing_ = false;
    cudaGraph_t graph = nullptr;
    cudaStreamEndCapture(context_.ordered_queue(), &graph);
    return Graph(graph);
  }

  GraphExec capture(const std::function<void()>& work) {
    check(cudaStreamBeginCapture(context_.ordered_queue(), cudaStreamCaptureModeRelaxed), "recording a graph");
    capturing_ = true;
    try {
      work();
    } catch (...) {
      end_capture();
      cudaGetLastError();
      throw;
    }
    const Graph graph = end_capture();
    check(cudaGetLastError(), "recording a graph");
    cudaGraphExec_t built = nullptr;
    check(cudaGraphInstantiate(&built, graph.get(), 0), "building a graph");
    GraphExec exec(built);
    check(cudaGraphUpload(built, context_.ordered_queue()), "uploading a graph");
    return exec;
  }

  size_t most_bytes_;  // 0: no cap
  cudaDeviceProp properties_;
  Context context_;
  std::unordered_map<uint64_t, GraphExec> graphs_;
  bool capturing_ = false;
};

class CudaWeights final : public WeightStore {
 public:
  explicit CudaWeights(Context& context) : context_(context), loader_(context) {}

  LoadTimes take_load_times() { return loader_.take_times(); }

  MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) override {
    return loader_.load(parts, layout);
  }
  Buffer load(std::span<const float> values) override { return load_values(context_, values); }
  [[nodiscard]] MatrixPtr outline(std::span<const MatrixSource> parts, MatrixLayout layout) const override {
    return plan_matrix(parts, layout);
  }
  void load_together(const std::function<void()>& loads) override { loader_.load_together(loads); }
  void read_ahead(const ByteSource& codes) override { loader_.read_ahead(codes); }
  MatrixPtr make_subset(const Matrix& full, int rows, Fidelity fidelity, RunKind kind) override {
    return cuda::make_subset(context_, full, rows, fidelity, kind);
  }
  void fill_subset(Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) override {
    cuda::fill_subset(context_, subset, full, first, rows, count);
  }
  MatrixPtr make_screen(const Matrix& full, RunKind kind) override { return cuda::make_screen(context_, full, kind); }
  std::shared_ptr<ExpertCache> make_expert_cache(const ExpertSplit& split) override {
    return std::make_shared<GpuExpertCache>(context_, split);
  }

 private:
  Context& context_;
  Loader loader_;
};

class CudaOps final : public Ops {
 public:
  explicit CudaOps(Context& context) : context_(context) {}

  [[nodiscard]] LayerBytes layer_bytes(const DeltaNet& layer) const override { return cuda::layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Attention& layer) const override { return cuda::layer_bytes(layer); }
  [[nodiscard]] LayerBytes layer_bytes(const Ngram& layer) const override { return cuda::layer_bytes(layer); }

  size_t reserve_scratch(const std::function<void()>& largest, RunKind kind) override {
    return context_.reserve_scratch(largest, kind);
  }

  [[nodiscard]] std::vector<std::string> kernel_names() const override {
    std::vector<std::string> names;
    for (const KernelEntry& kernel : registered_kernels()) {
      const bool runs_here = kernel.can_run && (context_.hopper() || !kernel.hopper_only);
      if (runs_here && !kernel.loads_weights) names.push_back(kernel.name);
    }
    return names;
  }

 private:
  void queue(const Op& call) override {
    context_.begin_op(name_of(call));
    std::visit([&](const auto& own) { cuda::run(context_, own); }, call);
  }

  Context& context_;
};

struct CudaParts {
  explicit CudaParts(size_t most_bytes) : device(most_bytes) {}

  CudaDevice device;
  CudaWeights weights{device.context()};
  CudaOps ops{device.context()};
};

}  // namespace
}  // namespace cuda

std::string cuda_unavailable_reason() {
  int devices = 0;
  const cudaError_t status = cudaGetDeviceCount(&devices);
  if (status == cudaErrorInsufficientDriver) return "no NVIDIA driver was found, or it is too old for this build";
  if (status == cudaErrorNoDevice || (status == cudaSuccess && devices == 0)) return "no NVIDIA GPU was found";
  if (status != cudaSuccess) return fmt::format("CUDA does not start: {}", cudaGetErrorString(status));
  cudaFuncAttributes attributes{};
  const cudaError_t loaded = cudaFuncGetAttributes(&attributes, cuda::registered_kernels().front().function);
  if (loaded == cudaSuccess) return {};
  cudaGetLastError();
  const cudaDeviceProp properties = cuda::device_properties();
  return fmt::format("this build's kernels do not load on the {} (sm_{}{}): {}; see LOCKSTEP_CUDA_ARCHITECTURES",
                     static_cast<const char*>(properties.name), properties.major, properties.minor,
                     cudaGetErrorString(loaded));
}

int cuda_device_count() {
  int devices = 0;
  return cudaGetDeviceCount(&devices) == cudaSuccess ? devices : 0;
}

std::unique_ptr<Exchange> make_nccl_exchange(const Backend& backend, const std::string& ticket) {
  return cuda::join_nccl(dynamic_cast<cuda::CudaDevice&>(backend.device).context(), backend.place, ticket);
}

LoadTimes take_cuda_load_times(Backend& backend) {
  auto* cuda = dynamic_cast<cuda::CudaWeights*>(&backend.weights);
  return cuda != nullptr ? cuda->take_load_times() : LoadTimes{};
}

std::unique_ptr<Backend> make_cuda_backend(size_t most_bytes) {
  if (const std::string reason = cuda_unavailable_reason(); !reason.empty()) fail("{}", reason);
  const auto parts = std::make_shared<cuda::CudaParts>(most_bytes);
  return std::make_unique<Backend>(Backend{parts->device, parts->weights, parts->ops, parts});
}

}  // namespace lockstep
