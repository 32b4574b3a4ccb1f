// From the parts of a request that hold images and videos, in any dialect's shape, to pictures.
#pragma once

#include <optional>
#include <vector>

#include "server/api/dialect.h"

namespace lockstep {

struct SightPart {
  Field part;
  Field source;  // a URL, base64 alone, or a list of frames that are either
  bool is_video = false;
};

// Nothing if the part only names what another server holds.
std::optional<SightPart> find_sight(const Field& part, bool is_video);

enum class SightUse { kCounting, kReading };

// Counted images are not decoded, and may pass the context. Throws an ApiError that names the part at fault.
std::vector<SightPtr> read_sights(const Call& call, const std::vector<SightPart>& parts, SightUse use,
                                  const std::string& field);

}  // namespace lockstep
