#pragma once

#include <cstdint>
#include <span>
#include <thread>
#include <vector>

#include "base/workers.h"
#include "checkpoint/host_table.h"
#include "checkpoint/integrity/mapped_file.h"

namespace lockstep {

// Gathers rows of a HostTable, whether they are in memory or still on the disk.
//
// Page faults wait for the disk one at a time, so while rows come from there, all of a gather's are asked for before
// the first is touched. That costs system calls, so it ends once a few thousand rows in a row were in memory.
class TableReader {
 public:
  explicit TableReader(const HostTable& table);  // which is open, and outlives this

  // Starts to read as much of the table in the background as `available_bytes` of memory have room for.
  void warm(size_t available_bytes);
  // `out` gets table.width() values for each row.
  void gather(std::span<const int64_t> rows, Bf16* out);
  [[nodiscard]] bool expects_disk_reads() const;
  // Throws an Error that names a file of the table which another program has written to. Call it between a gather and
  // the use of any result that depends on it. It costs a system call for each file.
  void confirm();

 private:
  void read(std::span<const int64_t> rows, Bf16* out);

  const HostTable& table_;
  std::vector<MappedFiles::File*> files_;
  Workers workers_;
  size_t rows_since_disk_read_ = 0;
  std::jthread warmer_;
};

}  // namespace lockstep
