#include "diagnostics/cases/cases.h"

namespace lockstep::contract {

std::vector<Case> list_cases(bool published) {
  Cases cases{published};
  add_row_cases(cases);
  add_linear_cases(cases);
  add_experts_cases(cases);
  add_hc_cases(cases);
  add_ngram_cases(cases);
  add_deltanet_cases(cases);
  add_attend_cases(cases);
  add_chain_cases(cases);
  add_tower_cases(cases);
  add_adapt_cases(cases);
  add_rescore_cases(cases);
  add_limit_controls(cases);
  add_sample_cases(cases);
  add_screen_cases(cases);
  add_mtp_cases(cases);
  return std::move(cases.all);
}

}  // namespace lockstep::contract
