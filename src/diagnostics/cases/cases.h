// The list of everything that the contract runs.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "diagnostics/contract/trial.h"

namespace lockstep::contract {

struct Case {
  std::string name;  // "op/what", which a filter matches
  std::function<void(Trial&)> run;
  std::optional<Gate> planted;  // a control: it holds a fault, and must breach this gate
  bool slow = false;            // and so left out of a quick run
};

struct Cases {
  void add(std::string name, std::function<void(Trial&)> run) {
    all.push_back({std::move(name), std::move(run), {}, slow});
  }
  void add_control(std::string name, Gate gate, std::function<void(Trial&)> run) {
    all.push_back({std::move(name), std::move(run), gate, true});
  }

  bool published = false;  // whether to add the cases at published widths
  bool slow = false;       // of those that are added next
  std::vector<Case> all;
};

std::vector<Case> list_cases(bool published);

// One for each file of cases. `list_cases` calls them all.
void add_row_cases(Cases& cases);
void add_linear_cases(Cases& cases);
void add_experts_cases(Cases& cases);
void add_hc_cases(Cases& cases);
void add_ngram_cases(Cases& cases);
void add_deltanet_cases(Cases& cases);
void add_attend_cases(Cases& cases);
void add_chain_cases(Cases& cases);
void add_mtp_cases(Cases& cases);
void add_sample_cases(Cases& cases);
void add_screen_cases(Cases& cases);
void add_tower_cases(Cases& cases);
void add_adapt_cases(Cases& cases);
void add_rescore_cases(Cases& cases);
void add_limit_controls(Cases& cases);

}  // namespace lockstep::contract
