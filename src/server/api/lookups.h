// The routes that run no model, and so answer while the engine is busy.
#pragma once

#include "server/api/dialect.h"

namespace lockstep {

Json tokenize(const Call& call);
Json detokenize(const Call& call);
Json tokenizer_info(const Call& call);
Json count_anthropic_tokens(const Call& call);
Json count_response_tokens(const Call& call);

// A request's prompt as tokens, in vLLM's shape. Cache-aware routers ask for it to choose a replica.
Json render_chat_completion(const Call& call);
Json render_completion(const Call& call);
Json render_response(const Call& call);

Json list_models(const Call& call);
Json describe_model(const Call& call);
void report_health(const Call& call, Responder& responder);
void report_metrics(const Call& call, Responder& responder);

}  // namespace lockstep
