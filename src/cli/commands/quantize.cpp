#include "checkpoint/quantize/quantize.h"

#include <algorithm>
#include <cmath>
#include <csignal>
#include <map>

#include "base/error.h"
#include "base/progress.h"
#include "base/text_file.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub/hub.h"
#include "checkpoint/synthetic/synthetic.h"
#include "cli/commands/quantize_sample.h"
#include "cli/fetching.h"
#include "cli/loading.h"
#include "diagnostics/verify/replies.h"
#include "text/tokenizer/tokenizer.h"

namespace lockstep {
namespace {

constexpr int kScoredWindowTokens = 2048;

std::atomic<bool> quantize_interrupted = false;

// While it lives, a signal to stop lets the writer remove its files first.
class InterruptsDeferred {
 public:
  InterruptsDeferred() {
    for (const int number : {SIGINT, SIGTERM, SIGHUP}) {
      before_[number] = std::signal(number, [](int) { quantize_interrupted = true; });
      if (before_[number] == SIG_IGN) static_cast<void>(std::signal(number, SIG_IGN));  // as under nohup
    }
    before_[SIGXFSZ] = std::signal(SIGXFSZ, SIG_IGN);
  }
  InterruptsDeferred(const InterruptsDeferred&) = delete;
  InterruptsDeferred& operator=(const InterruptsDeferred&) = delete;
  ~InterruptsDeferred() {
    for (const auto& [number, handler] : before_) static_cast<void>(std::signal(number, handler));
  }

 private:
  std::map<int, void (*)(int)> before_;
};

// Each token but the first, given those before it in its window. Windows overlap by one token.
std::vector<KeptToken> score_tokens(Checkpoint& checkpoint, Backend& backend, std::span<const Token> tokens) {
  const std::unique_ptr<Model> model = load_model(checkpoint, backend);
  const int window = std::min(kScoredWindowTokens, model->info().max_positions);
  Engine engine(backend, *model,
                {.context = window, .parallel = 1, .drafts = 0, .prompt_cache_gib = 0, .warm_up = false});
  ProgressBar progress("Scoring", tokens.size(), ProgressBar::Unit::kCount);
  std::vector<KeptToken> scored;
  while (scored.size() + 1 < tokens.size()) {
    const auto part = tokens.subspan(scored.size(), std::min<size_t>(window, tokens.size() - scored.size()));
    const KeptReply reply = run_alone(
        engine, {.prompt = {part.begin(), part.end()}, .top_logprobs = 1, .score_prompt = true, .draft = false});
    if (reply.outcome.finish == Finish::kError || reply.prompt.empty()) fail("cannot score: {}", reply.outcome.error);
    scored.insert(scored.end(), reply.prompt.begin(), reply.prompt.end());
    progress.show(scored.size());
  }
  return scored;
}

class QuantizeCommand : public Command {
 public:
  void declare(Options& options) override {
    options.model(model_, "A folder or a Hugging Face name, with BF16, F16 or F32 weights");
    options.required("OUT", out_, "The folder to write: a new or empty one");
    options.add({"--format", "nvfp4|mxfp8|affine4|affine8", "ModelOpt's NVFP4 or MXFP8, or MLX's affine 4 or 8 bits",
                 [this](const std::string& text) { choose_format(text); }, true});
    options.choice("--group-size", group_, {"32", "64", "128"}, "Weights that share an affine scale (default 32)");
    options.flag("--embeddings", options_.embeddings, "Quantize the embedding and lm_head too; affine always does");
    options.integer("--shard-mib", shard_mib_, "Size of a file of weights (default 4096)", 1);
    options.text("--loss-text", loss_file_, "Measure the loss on this text file (default: a built-in text)");
    options.flag("--no-loss", skips_loss_, "Do not measure the loss");
    device_.declare(options);
    options.example("lockstep quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-4bit --format affine4");
  }

  int run() override {
    if (!group_.empty() && !options_.is_affine()) fail("--group-size is only for affine4 and affine8");
    if (skips_loss_ && !loss_file_.empty()) fail("--loss-text and --no-loss cannot both be given");
    if (model_.starts_with(kSyntheticPrefix)) fail("{} is quantized already", model_);
    if (!group_.empty()) options_.affine_group = std::stoi(group_);
    options_.shard_bytes = static_cast<size_t>(shard_mib_) << 20;
    const std::string text = loss_file_.empty() ? std::string(kQuantizeSample) : read_text_file(loss_file_);

    // All that can be refused is refused before the long work.
    const std::unique_ptr<Backend> backend = open_backend(device_);
    fetch_checked(model_);
    Checkpoint original(model_);
    if (original.is_gguf()) fail("{} is in GGUF, and only safetensors are quantized", model_);
    const int vocabulary = survey_model(original, *backend).info.vocabulary;
    const std::vector<Token> tokens = skips_loss_ ? std::vector<Token>() : tokens_of(text, original, vocabulary);
    print_sizes(write());
    Checkpoint quantized(out_);
    survey_model(quantized, *backend);
    if (!skips_loss_) print_loss(original, quantized, tokens);
    return 0;
  }

 private:
  static void line(const std::string& name, const std::string& value) { fmt::print("{:<14}{}\n", name, value); }

  void choose_format(const std::string& name) {
    const std::map<std::string, QuantizedFormat> formats = {{"nvfp4", QuantizedFormat::kNvfp4},
                                                            {"mxfp8", QuantizedFormat::kMxfp8},
                                                            {"affine4", QuantizedFormat::kAffine4},
                                                            {"affine8", QuantizedFormat::kAffine8}};
    if (!formats.contains(name)) fail("--format takes nvfp4, mxfp8, affine4 or affine8, not '{}'", name);
    options_.format = formats.at(name);
  }

  [[nodiscard]] std::vector<Token> tokens_of(const std::string& text, const Checkpoint& model, int vocabulary) const {
    std::vector<Token> tokens = Tokenizer(model.tokenizer_json(), model.tokenizer_config_json()).encode(text, true);
    if (tokens.size() < 2) fail("--loss-text {}: expected at least 2 tokens, found {}", loss_file_, tokens.size());
    if (const Token last = std::ranges::max(tokens); last >= vocabulary) {
      fail("the text has the token {}, and the model's vocabulary is {}", last, vocabulary);
    }
    return tokens;
  }

  [[nodiscard]] QuantizeReport write() const {
    const std::filesystem::path source =
        std::filesystem::is_directory(model_) ? model_ : find_or_pull_model(model_).snapshot.string();
    const InterruptsDeferred deferred;
    return quantize_checkpoint(source, out_, options_, quantize_interrupted);
  }

  void print_sizes(const QuantizeReport& report) const {
    line("wrote",
         fmt::format("{}: {}, from {}", out_, format_bytes(report.written_bytes), format_bytes(report.source_bytes)));
    line("quantized", fmt::format("{} weights, at {:.2f} bits each", report.quantized_weights,
                                  8.0 * report.quantized_bytes / report.quantized_weights));
    if (!report.misfits.empty()) {
      const size_t more = report.misfits.size() - 1;
      line("unchanged", fmt::format("{}{}: the width is not a multiple of {}", report.misfits.front(),
                                    more > 0 ? fmt::format(" and {} more", more) : "", options_.group()));
    }
    if (report.dropped_vision) line("left out", "the vision tower");
  }

  // One model is in memory at a time. The original may well be too large for this machine: that is no failure.
  [[nodiscard]] std::vector<KeptToken> print_score(const std::string& name, Checkpoint& model,
                                                   std::span<const Token> tokens) const {
    const std::unique_ptr<Backend> backend = open_backend(device_);
    const size_t weight_bytes = survey_model(model, *backend).info.weight_bytes;
    if (const DeviceInfo device = backend->device.info(); weight_bytes > device.free_bytes / 10 * 9) {
      line(name, fmt::format("not scored: its weights take {}, and {} has {} free", format_bytes(weight_bytes),
                             device.name, format_bytes(device.free_bytes)));
      return {};
    }
    std::vector<KeptToken> scored = score_tokens(model, *backend, tokens);
    double mean = 0;
    for (const KeptToken& token : scored) mean += double{token.logprob} / scored.size();
    line(name, fmt::format("{:.4f} mean log-probability, perplexity {:.3f}", mean, std::exp(-mean)));
    return scored;
  }

  void print_loss(Checkpoint& original, Checkpoint& quantized, std::span<const Token> tokens) const {
    line("text", fmt::format("{}, {} tokens scored", loss_file_.empty() ? "built in" : loss_file_, tokens.size() - 1));
    const std::vector<KeptToken> before = print_score("before", original, tokens);
    const std::vector<KeptToken> after = print_score("after", quantized, tokens);
    if (before.empty() || after.empty()) return;
    const auto count = static_cast<double>(before.size());
    double loss = 0;
    double square = 0;
    double distance = 0;
    double agreement = 0;
    for (size_t i = 0; i < before.size(); ++i) {
      const double lost = double{before[i].logprob} - after[i].logprob;
      loss += lost / count;
      square += lost * lost / count;
      distance += std::abs(lost) / count;
      agreement += before[i].top.at(0).token == after[i].top.at(0).token ? 1 / count : 0;
    }
    line("loss", fmt::format("{:.4f} nats a token, standard error {:.4f}", loss,
                             std::sqrt(std::max(square - loss * loss, 0.0) / count)));
    line("difference", fmt::format("{:.4f} nats a token either way; the likeliest token is the same at {:.1f}%",
                                   distance, 100 * agreement));
  }

  std::string model_;
  std::string out_;
  QuantizeOptions options_;
  std::string group_;
  int shard_mib_ = kShardBytes >> 20;
  std::string loss_file_;
  bool skips_loss_ = false;
  BackendFlags device_;
};

const CommandEntry kQuantizeEntry("quantize", "Write a model with narrower weights, and measure what that loses",
                                  make_command<QuantizeCommand>);

}  // namespace
}  // namespace lockstep
