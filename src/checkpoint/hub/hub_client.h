#pragma once

#include <functional>
#include <optional>
#include <string>

#include "base/error.h"
#include "checkpoint/gguf/catalog.h"
#include "checkpoint/hub/download.h"

namespace lockstep {

struct MissingHubFile : Error {
  using Error::Error;
};

struct HubListing {
  std::string commit;
  FileSizes weight_files;
};

// Asks the hub about one repository's files.
class HubClient {
 public:
  // Without `retries`, the first failure is final.
  HubClient(std::string repository, bool retries);

  // The commit that a branch, tag or commit stands for.
  std::string resolve(const std::string& revision);
  HubListing list(const std::string& revision);
  // Nothing if the commit has no such file.
  std::optional<RemoteFile> describe(const std::string& commit, const std::string& file);
  [[noreturn]] void refuse_missing(const std::string& file) const;

  // Calls `work` for each index under `count`, several at once, each with a connection to itself. Rethrows the failure
  // of the lowest index.
  void for_each(size_t count, const std::function<void(HubClient&, size_t)>& work);

  [[nodiscard]] HttpClient& http() { return http_; }

 private:
  [[nodiscard]] std::string url_of(const std::string& revision, const std::string& file) const;
  [[nodiscard]] bool leads_within_hub(const std::string& url, const HttpReply& reply) const;
  // Returns a success, a 404, or a redirect to where a large file is stored. `url` becomes the one that answered.
  HttpReply ask(std::string& url, bool is_first);

  std::string repository_;
  std::string endpoint_;
  bool retries_;
  HttpClient http_;
};

}  // namespace lockstep
