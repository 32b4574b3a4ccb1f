#include "text/jinja/steps.h"

#include "base/error.h"

namespace lockstep::jinja {
namespace {

struct StepCount {
  int64_t most = 0;  // 0: nothing is being rendered
  int64_t spent = 0;
};

// Values do the work, and they know nothing of the rendering that they are part of.
thread_local StepCount step_count;

}  // namespace

StepLimit::StepLimit(int64_t most_steps) { step_count = {.most = most_steps}; }
StepLimit::~StepLimit() { step_count = {}; }

void spend(size_t steps) {
  if (step_count.most == 0) return;
  step_count.spent += static_cast<int64_t>(steps);
  if (step_count.spent > step_count.most) fail("the template takes more than {} steps", step_count.most);
}

}  // namespace lockstep::jinja
