// The fields that mean the same in every dialect.
#pragma once

#include <initializer_list>
#include <optional>
#include <string_view>

#include "server/api/dialect.h"

namespace lockstep {

// Sampling, limits and extensions, under the names of every dialect and of other servers, over the server's defaults.
Job read_job(const Call& call, const Field& model);
inline Job read_job(const Call& call) { return read_job(call, call.body["model"]); }
// Throws an ApiError that names `field` if the model has no experts.
void ask_for_routes(const Service& service, const Field& field, Job& job);

// The one value that a request gives under any of these names, at its top or among Ollama's `options`. Two that
// disagree are refused.
Field setting_of(const Field& body, std::initializer_list<std::string_view> names);
// The most tokens that the request allows; empty if it sets no limit.
std::optional<Field> token_limit_of(const Field& body);

// Adds the model's end tokens to those that stop the reply. Call it once the job has its grammar.
void add_end_tokens(const Service& service, Job& job);

// Gives the job the spec's grammar. A value or a call that the grammar demands would not fit it if it were cut, so the
// request's stop strings and tokens then do not apply.
void set_grammar(Job& job, const GrammarSpec& spec, std::shared_ptr<const Grammar> grammar);

// Makes a token impossible, whatever its bias was.
void forbid_token(Request& settings, Token token);

// What the answer must look like, and the field that says so.
struct AnswerFormat {
  GrammarSpec spec;
  std::string field;
};

// From the field of any dialect or of other servers. Two that ask for different things are refused.
AnswerFormat read_answer_format(const Field& body);

// Null if the spec allows any reply. Throws an ApiError that names `field` and the keyword that cannot be enforced.
std::shared_ptr<const Grammar> compile_grammar(const Call& call, const GrammarSpec& spec, const std::string& field);

}  // namespace lockstep
