#pragma once

#include "checkpoint/files.h"
#include "checkpoint/hub/download.h"

namespace lockstep {

// A stand-in for a safetensors or GGUF file, from a few range requests. It has the file's size and its header, and then
// zeros that take no memory. The header is not checked here.
Mapping fetch_shard_header(HttpClient& client, const RemoteFile& file);

}  // namespace lockstep
