// The routes by which trainers steer the server, in vLLM's words and in SGLang's.
#pragma once

#include "server/api/dialect.h"

namespace lockstep {

// These change the server, and throw a 403 unless it allows that.
Json pause_server(const Call& call);
Json pause_generation(const Call& call);
Json resume_server(const Call& call);
Json abort_requests(const Call& call);
Json reset_prefix_cache(const Call& call);
Json sleep_server(const Call& call);
Json wake_server(const Call& call);
Json update_weights(const Call& call);
Json load_lora_adapter(const Call& call);
Json unload_lora_adapter(const Call& call);
// Its refusals have a shape of their own.
void update_weights_from_disk(const Call& call, Responder& responder);
[[noreturn]] Json refuse_weight_transfer(const Call& call);

Json report_pause(const Call& call);
Json report_loads(const Call& call);
Json report_server_info(const Call& call);

}  // namespace lockstep
