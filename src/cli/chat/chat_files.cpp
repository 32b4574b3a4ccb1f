#include "cli/chat/chat_files.h"

#include "base/error.h"
#include "checkpoint/files.h"
#include "media/base64.h"
#include "media/image_file.h"

namespace lockstep {

Json file_part(const std::string& kind, const std::string& path) {
  constexpr size_t kMostFileBytes = size_t{1} << 30;
  const Mapping file = map_file(path);
  if (file.text().size() > kMostFileBytes) fail("{} is larger than 1 GiB", path);
  try {
    if (kind == "image") measure_image(file.text());
  } catch (const Error& error) {
    fail("{}: {}", path, error.what());
  }
  const std::string key = kind + "_url";
  return Json::object(
      {{"type", key},
       {key, Json::object({{"url", "data:application/octet-stream;base64," + encode_base64(file.text())}})}});
}

}  // namespace lockstep
