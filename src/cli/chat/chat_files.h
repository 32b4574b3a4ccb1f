#pragma once

#include <string>

#include "server/json/json_writer.h"

namespace lockstep {

// A file as a part of a message. `kind` is "image" or "video". Throws an Error that names a file it cannot read.
Json file_part(const std::string& kind, const std::string& path);

}  // namespace lockstep
