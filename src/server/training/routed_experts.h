// The experts that each token chose, as each trainer reads them: base64 of [every token but the last][layer][rank].
#pragma once

#include <span>
#include <string>

#include "server/json/json_writer.h"
#include "server/service.h"

namespace lockstep {

Json routes_as_npy(std::span<const uint16_t> routes, const RoutePart& part);
Json routes_as_int32(std::span<const uint16_t> routes);
// From the token at `start` on, as prime-rl's {data, shape, start, dtype}.
Json routes_as_object(std::span<const uint16_t> routes, const RoutePart& part, int start);

}  // namespace lockstep
