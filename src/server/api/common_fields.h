// The fields that mean the same in every dialect.
#pragma once

#include <initializer_list>
#include <string_view>

#include "server/api/dialect.h"

namespace lockstep {

// Sampling, limits and extensions, over the server's defaults. Dialects name the limit and the stop strings
// differently.
Job read_job(const Call& call, const Field& max_tokens, const Field& stop);

// Refuses the first of these fields that asks for something: one that is not missing, false or empty.
void refuse_features(const Field& body, std::initializer_list<std::string_view> fields,
                     std::string_view reason = "is not served");

// Adds the model's end tokens to those that stop the reply. Call it once the job has its grammar.
void add_end_tokens(const Service& service, Job& job);

// Makes a token impossible, whatever its bias was.
void forbid_token(Request& settings, Token token);

// What the answer must look like, and the field that says so.
struct AnswerFormat {
  GrammarSpec spec;
  std::string field;
};

// `format` is the dialect's own field, such as response_format. The extensions for a regex or choices count too.
AnswerFormat read_answer_format(const Field& body, const Field& format);

// Null if the spec allows any reply. Throws an ApiError that names `field` and the keyword that cannot be enforced.
std::shared_ptr<const Grammar> compile_grammar(const Service& service, const GrammarSpec& spec,
                                               const std::string& field);

}  // namespace lockstep
