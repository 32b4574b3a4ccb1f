#include "diagnostics/contract/trial.h"

#include <algorithm>
#include <array>

namespace lockstep::contract {

const char* gate_name(Gate gate) {
  constexpr std::array kNames = {"reference", "invariance", "repeat", "bounds", "containment", "limits"};
  return kNames.at(static_cast<int>(gate) - 1);
}

Trial::Trial(Backend& device, ThreadPool& threads, const Settings& chosen)
    : backend(device), pool(threads), settings(chosen) {}

Trial::~Trial() = default;

void Trial::launch(const std::function<void()>& work, bool profiled) {
  backend.ops.reserve_scratch(work, RunKind::kReal);
  if (!profiled) {
    work();
    return backend.device.wait();
  }
  for (const LaunchTime& time : backend.device.profile(work)) kernels.insert(time.kernel);
}

void Trial::add_breach(Gate gate, const std::string& message) {
  breaches.push_back({gate, shape.empty() ? message : shape + ": " + message});
}

Buffer Trial::constant(const std::string& name, std::span<const float> values) {
  constants_.push_back(std::make_unique<GuardedBytes>(*this, name, std::as_bytes(values)));
  return {constants_.back()->data(), values.size_bytes(), [](void* /*owned_by_the_trial*/) {}};
}

void Trial::check_constants() {
  shape = "after all shapes";
  for (const auto& weights : constants_) weights->expect_unchanged();
}

void Trial::note_bits(std::span<const std::byte> bytes) {
  for (size_t at = 0; at < bytes.size(); at += sizeof(uint64_t)) {
    uint64_t word = 0;
    memcpy(&word, &bytes[at], std::min(sizeof word, bytes.size() - at));
    digest = recipe_random(digest, word);
  }
}

GuardedBytes::GuardedBytes(Trial& trial, std::string name, size_t size_bytes)
    : trial_(&trial),
      name_(std::move(name)),
      size_bytes_(size_bytes),
      dirt_(trial.dirt),
      buffer_(trial.backend.device.allocate(size_bytes + 2 * kGuardBytes)) {
  // One piece is uploaded and then doubled, which is faster than uploading it all.
  const size_t total = buffer_.size_bytes();
  const std::vector<uint8_t> piece(std::min<size_t>(total, 1 << 16), dirt_);
  trial.backend.device.upload(buffer_.data(), piece.data(), piece.size());
  for (size_t done = piece.size(); done < total; done *= 2) {
    trial.backend.device.copy(buffer_.data() + done, buffer_.data(), std::min(done, total - done));
  }
}

GuardedBytes::GuardedBytes(Trial& trial, std::string name, std::span<const std::byte> contents)
    : GuardedBytes(trial, std::move(name), contents.size()) {
  contents_.assign(contents.begin(), contents.end());
  if (!contents.empty()) trial.backend.device.upload(data(), contents.data(), contents.size());
}

void GuardedBytes::read_into(void* host) const {
  std::array<uint8_t, 2 * kGuardBytes> guards{};
  Backend& backend = trial_->backend;
  backend.device.download(guards.data(), buffer_.data(), kGuardBytes);
  backend.device.download(guards.data() + kGuardBytes, data() + size_bytes_, kGuardBytes);
  if (size_bytes_ > 0) backend.device.download(host, data(), size_bytes_);
  backend.device.wait();
  const size_t at = std::ranges::find_if(guards, [&](uint8_t byte) { return byte != dirt_; }) - guards.begin();
  if (at < kGuardBytes) {
    trial_->breach(Gate::kBounds, "{} was written {} bytes before its start", name_, kGuardBytes - at);
  } else if (at < guards.size()) {
    trial_->breach(Gate::kBounds, "{} was written {} bytes past its end", name_, at - kGuardBytes);
  }
}

void GuardedBytes::expect_unchanged() const {
  const std::vector<std::byte> found = read<std::byte>();
  if (contents_.empty() || memcmp(found.data(), contents_.data(), size_bytes_) == 0) return;
  trial_->breach(Gate::kBounds, "the input {} was changed at byte {}", name_,
                 std::ranges::mismatch(found, contents_).in1 - found.begin());
}

}  // namespace lockstep::contract
