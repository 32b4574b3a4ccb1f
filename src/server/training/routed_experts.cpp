#include "server/training/routed_experts.h"

#include <fmt/core.h>

#include <vector>

#include "media/base64.h"

namespace lockstep {
namespace {

template <typename T>
std::string_view spelling_of(std::span<const T> values) {
  return {reinterpret_cast<const char*>(values.data()), values.size_bytes()};
}

}  // namespace

Json routes_as_npy(std::span<const uint16_t> routes, const RoutePart& part) {
  using namespace std::string_literals;
  const std::string fields = fmt::format("{{'descr': '<u2', 'fortran_order': False, 'shape': ({}, {}, {}), }}",
                                         routes.size() / part.layers / part.chosen, part.layers, part.chosen);
  // Version 1.0, and a header that ends at byte 128.
  return encode_base64(("\x93NUMPY\x01\x00\x76\x00"s + fmt::format("{:117}\n", fields)).append(spelling_of(routes)));
}

Json routes_as_int32(std::span<const uint16_t> routes) {
  return encode_base64(spelling_of<int32_t>(std::vector<int32_t>(routes.begin(), routes.end())));
}

Json routes_as_object(std::span<const uint16_t> routes, const RoutePart& part, int start) {
  const size_t values = static_cast<size_t>(part.layers) * part.chosen;
  routes = routes.subspan(std::min(start * values, routes.size()));
  return Json::object({{"data", encode_base64(spelling_of(routes))},
                       {"shape", Json::list({routes.size() / values, part.layers, part.chosen})},
                       {"start", start},
                       {"dtype", "uint16"}});
}

}  // namespace lockstep
