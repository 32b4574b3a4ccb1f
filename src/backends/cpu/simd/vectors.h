// Element-by-element steps that several ops share, written so that the compiler vectorises them.
#pragma once

#include "base/numbers.h"

namespace lockstep {

void widen(const Bf16* in, int count, float* out);
void narrow(const float* in, int count, Bf16* out);
void scale_all(float* values, int count, float factor);
void silu_all(float* values, int count);
float sigmoid(float x);

// values = values / sqrt(mean(values^2) + epsilon) * weight
void normalize(float* values, int count, const float* weight, float epsilon);

}  // namespace lockstep
