// tower_bench MODEL IMAGE ROWS: times a model's tower on an image, and writes the rows that it makes as bf16.
#include <algorithm>
#include <chrono>
#include <fstream>
#include <map>

#include "backends/cpu/cpu.h"
#include "backends/cuda/cuda.h"
#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/files.h"
#include "media/image_file.h"
#include "media/resize.h"
#include "models/model.h"
#include "models/tower.h"

namespace lockstep {
namespace {

void time_tower(const std::string& name, const std::string& image_path, const std::string& rows_path) {
  constexpr int kRuns = 9;
  const std::unique_ptr<Backend> backend =
      cuda_unavailable_reason().empty() ? make_cuda_backend() : make_cpu_backend(0);
  Checkpoint checkpoint(name);
  const std::unique_ptr<Model> model = load_model(checkpoint, *backend);
  if (model->tower() == nullptr) fail("{} has no tower", name);
  const Tower& tower = *model->tower();
  Allocator allocator(backend->device);
  model->reserve(allocator, backend->device.info().traits.prompt_rows, 1);
  backend->ops.reserve_scratch([&] { tower.call_largest(backend->ops); }, RunKind::kReal);
  const Image image = decode_image(map_file(image_path).text());
  const PicturePtr picture = make_picture({resized(image, fit_image(image.size, checkpoint.size_rules()))});

  // As the engine does, it uploads the pixels and waits after each piece.
  std::vector<double> milliseconds(kRuns);
  for (double& time : milliseconds) {
    const auto start = std::chrono::steady_clock::now();
    for (int piece = 0; piece < tower.pieces(*picture); ++piece) {
      tower.run(*backend, *picture, piece, 0);
      backend->device.wait();
    }
    time = std::chrono::duration<double, std::milli>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(milliseconds);
  fmt::print("{:.2f} ms for {} rows on {}\n", milliseconds[kRuns / 2], picture->rows(), backend->device.info().name);
  const std::vector<Bf16> rows =
      backend->device.fetch(tower.shelf().data, size_t{1} * picture->rows() * tower.shelf().stride);
  std::ofstream(rows_path, std::ios::binary).write(reinterpret_cast<const char*>(rows.data()), 2 * std::ssize(rows));

  std::map<std::string, double> microseconds;
  const auto later_pieces = [&] {
    for (int piece = 1; piece < tower.pieces(*picture); ++piece) tower.run(*backend, *picture, piece, 0);
  };
  for (const LaunchTime& launch : backend->device.profile(later_pieces))
    microseconds[launch.kernel] += launch.microseconds;
  for (const auto& [kernel, time] : microseconds) fmt::print("{:8.2f} ms  {}\n", time / 1000, kernel);
}

}  // namespace
}  // namespace lockstep

int main(int count, char** words) try {
  if (count != 4) lockstep::fail("usage: tower_bench MODEL IMAGE ROWS");
  lockstep::time_tower(words[1], words[2], words[3]);
} catch (const std::exception& error) {
  fmt::print(stderr, "error: {}\n", error.what());
  return 1;
}
