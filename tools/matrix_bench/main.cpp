// Times the CUDA backend's matrix product beside cuBLAS in BF16, on the dense matrices of a Flash Next round.
//
// Usage: matrix_bench [ROWS]...      (default: 1 4 64 256 8192)
//
// Both run as a graph of dependent products over copies of the matrix that together overflow the L2 cache, as a
// round's layers do. A round itself fuses the hyper-connection and shared-expert products with their neighbours.
#include <cublas_v2.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdlib>

#include "backends/cuda/cuda.h"
#include "base/error.h"
#include "base/log.h"
#include "checkpoint/formats/matrices.h"
#include "checkpoint/synthetic/synthetic_tensors.h"

namespace lockstep {
namespace {

struct DenseShape {
  const char* name;
  int outputs;
  int inputs;
  int uses;  // in one pass of the trunk
  bool is_mxfp8;
  int most_rows = INT32_MAX;
};

constexpr std::array<DenseShape, 10> kShapes = {{{"deltanet in", 16480, 2560, 36, true},
                                                 {"attention in", 13952, 2560, 12, true},
                                                 {"mixer out", 2560, 6144, 48, true},
                                                 {"hc down", 324, 10240, 97, false},
                                                 {"hc up", 10240, 320, 97, false},
                                                 {"router", 513, 2560, 48, false},
                                                 {"shared gate, up", 1280, 2560, 48, true},
                                                 {"shared down", 2560, 640, 48, true},
                                                 {"n-gram", 12800, 2560, 1, false},
                                                 // More rows than this are a prompt, which needs no logits.
                                                 {"lm_head", 248320, 2560, 1, false, 512}}};
constexpr size_t kCycledBytes = size_t{256} << 20;
constexpr int kLeastProducts = 32;  // in a graph, so that starting it and waiting for it hardly count

template <typename Status>
void expect_success(Status status, const char* what) {
  if (status != Status{}) fail("{} failed with status {}", what, static_cast<int>(status));
}

double median_microseconds(const std::function<void()>& run_and_wait) {
  std::array<double, 5> times{};
  run_and_wait();
  for (double& time : times) {
    const auto start = std::chrono::steady_clock::now();
    run_and_wait();
    time = std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(times);
  return times[times.size() / 2];
}

class MatrixBench {
 public:
  MatrixBench() : backend_(make_cuda_backend()), workspace_(backend_->device.allocate(size_t{32} << 20)) {
    expect_success(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking), "cudaStreamCreate");
    expect_success(cublasCreate(&cublas_), "cublasCreate");
    expect_success(cublasSetStream(cublas_, stream_), "cublasSetStream");
    expect_success(cublasSetWorkspace(cublas_, workspace_.data(), workspace_.size_bytes()), "cublasSetWorkspace");
  }
  MatrixBench(const MatrixBench&) = delete;
  MatrixBench& operator=(const MatrixBench&) = delete;
  ~MatrixBench() {
    cublasDestroy(cublas_);
    cudaStreamDestroy(stream_);
  }

  void run(int rows) {
    fmt::print("\n{} rows on {}, microseconds a product\n{:<36}{:>6}{:>18}{:>12}{:>14}\n", rows,
               backend_->device.info().name, "matrix", "uses", "ours, as stored", "ours, BF16", "cuBLAS, BF16");
    std::array<double, 3> totals{};
    for (const DenseShape& shape : kShapes) {
      if (rows > shape.most_rows) continue;
      const int stride = round_up(shape.outputs, kRowAlignment);
      const Buffer input = random_values(static_cast<size_t>(rows) * shape.inputs);
      const Buffer output = backend_->device.allocate(sizeof(Bf16) * rows * stride);
      const RowsView in{input.data<Bf16>(), rows, shape.inputs, shape.inputs};
      const RowsView out{output.data<Bf16>(), rows, shape.outputs, stride};
      const double bf16 = time_ours(shape, false, in, out);
      const std::array times = {shape.is_mxfp8 ? time_ours(shape, true, in, out) : bf16, bf16, time_cublas(in, out)};
      fmt::print(
          "{:<36}{:>6}{:>18.2f}{:>12.2f}{:>14.2f}\n",
          fmt::format("{} [{}, {}] {}", shape.name, shape.outputs, shape.inputs, shape.is_mxfp8 ? "MXFP8" : "BF16"),
          shape.uses, times[0], times[1], times[2]);
      for (size_t i = 0; i < totals.size(); ++i) totals.at(i) += shape.uses * times.at(i);
    }
    fmt::print("{:<42}{:>18.0f}{:>12.0f}{:>14.0f}\n", "a round's dense products", totals[0], totals[1], totals[2]);
  }

 private:
  // Zeros would draw less power, and so run at a higher clock.
  Buffer random_values(size_t count) {
    static const std::vector<std::byte> pattern = [] {
      std::vector<std::byte> bytes(size_t{8} << 20);
      read_bytes({.recipe = normal_recipe("values", ElementType::kBf16, 1)}, 0, bytes);
      return bytes;
    }();
    Buffer values = backend_->device.allocate(count * sizeof(Bf16));
    backend_->device.upload(values.data(), pattern.data(), std::min(pattern.size(), values.size_bytes()));
    for (size_t done = pattern.size(); done < values.size_bytes(); done *= 2) {
      backend_->device.copy(values.data() + done, values.data(), std::min(done, values.size_bytes() - done));
    }
    backend_->device.wait();
    return values;
  }

  double time_ours(const DenseShape& shape, bool as_mxfp8, RowsView in, RowsView out) {
    TensorStore store;
    if (as_mxfp8) {
      RecipeWriter(store).mxfp8("matrix", shape.outputs, shape.inputs, 1);
    } else {
      RecipeWriter(store).normal("matrix.weight", ElementType::kBf16, {shape.outputs, shape.inputs}, 1);
    }
    const MatrixSource source = take_matrix(store, "matrix", shape.outputs, shape.inputs);
    std::vector<MatrixPtr> copies(ceil_div(kCycledBytes, loaded_bytes(source)));
    for (MatrixPtr& copy : copies) copy = backend_->weights.load({&source, 1}, {});
    const size_t products = round_up<size_t>(kLeastProducts, copies.size());
    const auto work = [&] {
      for (size_t i = 0; i < products; ++i) backend_->ops.run(op::Linear{*copies[i % copies.size()], in, out});
    };
    backend_->ops.reserve_scratch(work, RunKind::kReal);
    ++graph_key_;
    return median_microseconds([&] {
             backend_->device.replay(graph_key_, work);
             backend_->device.wait();
           }) /
           static_cast<double>(products);
  }

  double time_cublas(RowsView in, RowsView out) {
    const size_t values = static_cast<size_t>(in.width) * out.width;
    const size_t copies = ceil_div(kCycledBytes, values * sizeof(Bf16));
    const size_t products = round_up<size_t>(kLeastProducts, copies);
    const Buffer weights = random_values(copies * values);
    const auto multiply = [&](size_t copy) {
      const float one = 1;
      const float zero = 0;
      expect_success(
          cublasGemmEx(cublas_, CUBLAS_OP_T, CUBLAS_OP_N, out.width, in.count, in.width, &one,
                       weights.data<Bf16>() + copy * values, CUDA_R_16BF, in.width, in.data, CUDA_R_16BF, in.stride,
                       &zero, out.data, CUDA_R_16BF, out.stride, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT),
          "cublasGemmEx");
    };
    multiply(0);  // loads the kernel, which a capture may not do
    cudaGraph_t graph = nullptr;
    cudaGraphExec_t executable = nullptr;
    expect_success(cudaStreamBeginCapture(stream_, cudaStreamCaptureModeRelaxed), "cudaStreamBeginCapture");
    for (size_t i = 0; i < products; ++i) multiply(i % copies);
    expect_success(cudaStreamEndCapture(stream_, &graph), "cudaStreamEndCapture");
    expect_success(cudaGraphInstantiate(&executable, graph, 0), "cudaGraphInstantiate");
    const double microseconds = median_microseconds([&] {
      expect_success(cudaGraphLaunch(executable, stream_), "cudaGraphLaunch");
      expect_success(cudaStreamSynchronize(stream_), "cudaStreamSynchronize");
    });
    cudaGraphExecDestroy(executable);
    cudaGraphDestroy(graph);
    return microseconds / static_cast<double>(products);
  }

  std::unique_ptr<Backend> backend_;
  Buffer workspace_;
  cudaStream_t stream_ = nullptr;
  cublasHandle_t cublas_ = nullptr;
  uint64_t graph_key_ = 0;
};

std::vector<int> parse_row_counts(std::span<char*> arguments) {
  std::vector<int> counts;
  for (const char* argument : arguments) {
    char* end = nullptr;
    const long count = std::strtol(argument, &end, 10);
    if (*end != 0 || count < 1 || count > 65536) fail("expected row counts from 1 to 65536, found {}", argument);
    counts.push_back(static_cast<int>(count));
  }
  return counts.empty() ? std::vector{1, 4, 64, 256, 8192} : counts;
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  try {
    const std::vector<int> row_counts = lockstep::parse_row_counts({argv + 1, argv + argc});
    lockstep::MatrixBench bench;
    for (const int rows : row_counts) bench.run(rows);
    return 0;
  } catch (const std::exception& error) {
    lockstep::log_line(std::string("error: ") + error.what());
  }
  return 1;
}
