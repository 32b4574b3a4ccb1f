#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/source.h"
#include "ops/batch.h"
#include "ops/sampling.h"
#include "ops/tensor.h"
#include "ops/weights.h"

namespace lockstep {

struct DeviceInfo {
  std::string backend;     // "cpu" or "cuda"
  std::string name;        // for people
  std::string generation;  // what decides the bits, such as "sm_90"
  size_t total_bytes = 0;
  size_t free_bytes = 0;
  bool is_host = false;        // its memory is the host's, and untouched parts of a buffer cost nothing
  bool is_integrated = false;  // a GPU that shares one memory with the host. `free_bytes` then counts the file cache
};

// One kernel launch, or on the CPU one op.
struct LaunchTime {
  std::string op;
  std::string kernel;
  int call = 0;  // counts the op calls of the profiled work from 0
  double microseconds = 0;
};

// A coarse copy of a weight may be off by a sixteenth, or by 2^-17 of the largest of its 32 neighbours if that is more.
enum class Fidelity { kExact, kCoarse };

enum class TokenField : int32_t { kToken, kNextToken };

// A device: its memory, its one ordered queue of work, and the ops. One thread uses it at a time.
//
// Every op keeps one rule: the bits of a row's result depend on that row and its own lane's history, and on nothing
// else. Ops take as many rows as their input view has; where they also take a batch, that is its row count.
// The public ops check their arguments, once for all backends, and call the `do_` functions.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  [[nodiscard]] virtual DeviceInfo info() const = 0;

  // Contents are arbitrary. Both throw an Error when there is no room.
  virtual Buffer allocate(size_t size_bytes) = 0;
  virtual Buffer allocate_staging(size_t size_bytes) = 0;  // host memory that copies fastest

  // Copies are queued. Staging memory must be left alone until `wait`; any other source is free at once.
  virtual void upload(void* device, const void* host, size_t size_bytes) = 0;
  virtual void download(void* host, const void* device, size_t size_bytes) = 0;
  virtual void copy(void* to, const void* from, size_t size_bytes) = 0;
  virtual void wait() = 0;

  virtual MatrixPtr load(std::span<const MatrixSource> parts, MatrixLayout layout) = 0;
  virtual Buffer load(std::span<const float> values);
  // Within `loads`, `load` may return before it has read its parts, so that reading never pauses. The parts' bytes and
  // the matrices must live until this returns, and no op may use them before.
  virtual void load_together(const std::function<void()>& loads) { loads(); }
  // A hint within `loads`, before other work: these mapped bytes will be the codes of a matrix of one part. A backend
  // may start on them, in as much memory again. It does not look at them before `load`.
  virtual void read_ahead(const ByteSource& /*codes*/) {}

  // A matrix of `rows` zero rows that can take rows of `full`, which is stacked from one part.
  virtual MatrixPtr make_subset(const Matrix& full, int rows, Fidelity fidelity) = 0;
  // Queues subset[first + i] = full[rows[i]]; `rows` is in the backend's memory.
  virtual void fill_subset(Matrix& subset, const Matrix& full, int first, const int32_t* rows, int count) = 0;

  // These throw an Error for a shape that the backend cannot serve.
  [[nodiscard]] virtual LayerBytes layer_bytes(const DeltaNet& layer) const = 0;
  [[nodiscard]] virtual LayerBytes layer_bytes(const Attention& layer) const = 0;
  [[nodiscard]] virtual LayerBytes layer_bytes(const Ngram& layer) const = 0;

  // Makes room for the ops that `largest` calls, and for the same ops on fewer rows, so that no round allocates.
  // The ops are not run and their pointers are not followed. Returns the scratch bytes now held.
  virtual size_t reserve_scratch(const std::function<void()>& largest) = 0;

  // Queues `work`, which may hold ops and copies with staging memory. A backend may record it the first time it sees
  // `key`, and later replay that without calling it: equal keys promise equal calls with equal arguments.
  virtual void replay(uint64_t key, const std::function<void()>& work) = 0;
  // Records without running, so that the first `replay` is as fast as the others.
  virtual void record(uint64_t key, const std::function<void()>& work) = 0;

  // Runs `work` once as `replay` would, waits, and says where the time went.
  virtual std::vector<LaunchTime> profile(const std::function<void()>& work) = 0;
  // Every kernel that an op can launch, under the name that `profile` gives it.
  [[nodiscard]] virtual std::vector<std::string> kernel_names() const = 0;
  // Bytes a second that this device reads from its memory, measured now.
  virtual double measure_bandwidth() = 0;

  // Tells tracing tools which layer the next ops belong to. The MTP layer follows the trunk's last.
  virtual void enter_layer(int /*layer*/) {}

  // The table's row for each row's token, repeated to fill the width of `out`.
  void embed(const Matrix& table, const Batch& batch, TokenField field, RowsView out);
  // out[i] = in[rows[i * step]]. With the step, `rows` may point at a field in an array of structs.
  void gather(RowsView in, const int32_t* rows, int step, RowsView out);
  // residual = bf16(residual + pending), unless `pending` is empty; then out = norm(residual).
  void norm(const Norm& norm, RowsView residual, RowsView pending, RowsView out);
  void linear(const Matrix& matrix, RowsView in, RowsView out);
  void mlp(const Mlp& mlp, RowsView in, RowsView out);
  // Routes on the router's fp32 sums. A row adds its experts in rank order, then the shared one.
  void experts(const Experts& experts, const Batch& batch, RowsView in, RowsView out);
  // Adds what is pending to the streams.
  void hc_write(const Residuals& streams);
  // Adds what is pending, mixes the streams into `out` and, except in a final mixer, replaces the gates.
  void hc_read(const HyperConnection& connection, const Residuals& streams, RowsView out);
  // streams += ngram(streams). Nothing may be pending.
  void ngram(const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams);
  // `out` is the gated, normed heads: the input of out_proj.
  void deltanet(const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out);
  // Writes the rows' keys and values to their pages, then attends. `out` is the input of o_proj; if it is empty,
  // only the pages are written.
  void attend(const Attention& layer, const Batch& batch, RowsView projected, RowsView out);
  void sample(const Sampling& sampling, RowsView logits);
  // See chain_rule.h.
  void accept(const Batch& batch, const Drawn* drawn, const Chain& chain);
  void extend(const Drawn* drawn, const Chain& chain);

 protected:
  virtual void do_embed(const Matrix& table, const Batch& batch, TokenField field, RowsView out) = 0;
  virtual void do_gather(RowsView in, const int32_t* rows, int step, RowsView out) = 0;
  virtual void do_norm(const Norm& norm, RowsView residual, RowsView pending, RowsView out) = 0;
  virtual void do_linear(const Matrix& matrix, RowsView in, RowsView out) = 0;
  virtual void do_mlp(const Mlp& mlp, RowsView in, RowsView out) = 0;
  virtual void do_experts(const Experts& experts, const Batch& batch, RowsView in, RowsView out) = 0;
  virtual void do_hc_write(const Residuals& streams) = 0;
  virtual void do_hc_read(const HyperConnection& connection, const Residuals& streams, RowsView out) = 0;
  virtual void do_ngram(const Ngram& layer, const Batch& batch, RowsView projected, RowsView streams) = 0;
  virtual void do_deltanet(const DeltaNet& layer, const Batch& batch, RowsView projected, RowsView out) = 0;
  virtual void do_attend(const Attention& layer, const Batch& batch, RowsView projected, RowsView out) = 0;
  virtual void do_sample(const Sampling& sampling, RowsView logits) = 0;
  virtual void do_accept(const Batch& batch, const Drawn* drawn, const Chain& chain) = 0;
  virtual void do_extend(const Drawn* drawn, const Chain& chain) = 0;
};

}  // namespace lockstep
