// Whether the replies that an earlier run left are those that this one would give.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "server/batch/batch_input.h"
#include "server/batch/batch_output.h"
#include "server/json/json_writer.h"
#include "server/service.h"

namespace lockstep {

struct EarlierReply {
  BatchRecord* record = nullptr;
  const BatchLine* line = nullptr;  // null if the input no longer has its custom_id
  std::string difference;           // such as "--max-tokens was 8, and is now 16"; empty while none is known
};

// All that decides a reply but its request, for BatchRecord::settings.
Json batch_settings(const Service& service);

// These fill in each `difference` that they find. The first needs no model.
void compare_requests(std::vector<EarlierReply>& replies);
// Records that state no settings are judged by running a few of their lines again.
void compare_settings(std::vector<EarlierReply>& replies, const Service& service,
                      const std::function<BatchRecord(const BatchLine&)>& run_again);

// Whether it may have ended for want of room, of which there is now more.
bool lacked_context(const BatchRecord& record, const Service& service);

}  // namespace lockstep
