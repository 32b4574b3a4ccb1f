// Reading a checkpoint's files. Every failure is an Error that names the file.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace lockstep {

// Bytes that stay where they are until the last owner goes.
struct Mapping {
  std::shared_ptr<std::byte> data;
  size_t size_bytes = 0;

  [[nodiscard]] std::string_view text() const { return {reinterpret_cast<const char*>(data.get()), size_bytes}; }
};

// Read-only. A Git LFS pointer is refused.
Mapping map_file(const std::filesystem::path& path);
// Writable zeros.
Mapping map_memory(size_t size_bytes);
// Copies any memory. Bytes of a mapped file are read from the file itself, which spares the page faults and leaves
// nothing resident in this process.
void copy_mapped(std::span<const std::byte> bytes, std::byte* out);

// UTF-8, less any byte-order mark; see checked_text. Nothing if there is no such file.
std::optional<std::string> read_text_if_present(const std::filesystem::path& path);
std::string read_text(const std::filesystem::path& path);

// Empty if it is not set.
std::string environment(const char* variable);
std::string_view trim_space(std::string_view text);

// Whether a path that a file or a server supplied stays inside the folder it is joined to.
bool stays_inside(std::string_view relative_path);

// Asks the kernel to forget what it has cached of a file. Pages that are mapped or not yet written stay.
void drop_from_cache(const std::filesystem::path& path);
// The same for bytes of one mapped file, which can still be read afterwards. Other memory is left alone.
void drop_mapped_from_cache(std::span<const std::byte> bytes);
// All of the mapped file that holds `at`. Empty for other memory.
std::span<const std::byte> mapped_file_around(const std::byte* at);
// Asks the kernel to start reading mapped bytes, without waiting for them.
void start_reading(std::span<const std::byte> bytes);
// Tells it not to read the neighbours of a page that is touched.
void expect_random_reads(std::span<const std::byte> bytes);

}  // namespace lockstep
