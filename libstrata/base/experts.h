// Constants of ROUTE and EXPERTS that every backend needs.
#pragma once

namespace strata {

// A row of EXPERTS' w3 begins with the factors of its three matrices. Biases start at kFactors.
enum { kGateFactor, kUpFactor, kDownFactor, kFactors = 4 };

constexpr int kMostGroups = 32;  // of ROUTE

constexpr float kClampedSlope = 1.702f;  // of the sigmoid in gpt-oss's SwiGLU
// In its tanh form, gelu(x) = x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x)).
constexpr float kGeluLinear = 1.5957691216f, kGeluCubic = 0.044715f * kGeluLinear;

}  // namespace strata
