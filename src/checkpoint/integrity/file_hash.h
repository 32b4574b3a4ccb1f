// Which bytes a checkpoint's large files hold, and whether they still do.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "checkpoint/files.h"
#include "checkpoint/integrity/mapped_file.h"

namespace lockstep {

// Memory that is no file's is passed over.
std::vector<MappedFiles::File*> files_behind(std::span<const Mapping> mappings);

// A hash of every byte that the files held when they were opened, and of nothing else. A file is read once, on all
// cores, and its hash is kept beside the hub's cache until the file changes. Throws as expect_unchanged does.
std::string hash_files(std::span<MappedFiles::File* const> files);

// Throws an Error that names the file if it may have been written since it was opened: what was read from it before
// this call is then not to be used. A file that was deleted, replaced by a rename or given other rights is as it was.
void expect_unchanged(MappedFiles::File& file);

}  // namespace lockstep
