#include "contract/cases.h"

namespace lockstep::contract {

std::vector<Case> list_cases(bool published) {
  Cases cases{published};
  return std::move(cases.all);
}

}  // namespace lockstep::contract
