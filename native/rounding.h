// Noticing when float32 cannot hold a problem. jplg/core/rounding.py explains the tests.
#pragma once

#include "matrix.h"

namespace jplg::JPLG_BUILD {

constexpr bool kChecksRounding = sizeof(Real) == 4;

// What the arguments' own rounding may leave of something that should be zero, as a share of its terms.
struct Rounding {
  Real fresh;       // Of one sum.
  Real gathered;    // Of diffuse directions, which have been through many steps.
  Real indefinite;  // Of a covariance, once it has been factored.
};
constexpr Real kFloatEpsilon = std::numeric_limits<float>::epsilon();
constexpr Rounding kOfFloats{4 * kFloatEpsilon, 128 * kFloatEpsilon, 1e-4};
constexpr Rounding kOfReals = sizeof(Real) == 4 ? kOfFloats : Rounding{4 * kEpsilon, 8192 * kEpsilon, 1e-6};

// A reading is spoilt if the terms of its prediction, times this, exceed its deviation.
constexpr Real kSwamping = kEpsilon / static_cast<Real>(0.03);

template <class V>
JPLG_INLINE V row_variance(const Matrix<V>& root, int i) {
  V variance = 0;
  for (int j = 0; j < root.cols; ++j) variance += root(i, j) * root(i, j);
  return variance;
}

template <class V>
JPLG_INLINE Mask<V> swamps_move(const V& mean, const V& next_mean, const V& variance, const V& next_variance,
                                const V& noise, const Mask<V>& drifts) {
  const V spacing = V(kEpsilon) * abs(mean);
  const V change = noise + abs(next_variance - variance);
  const V limit = select(drifts, max(V(0.25) * change, V(1e-5) * variance), max(V(4) * change, V(1e-3) * variance));
  const Mask<V> slow = V(100) * change < variance && spacing * spacing < V(4096) * variance;
  return spacing * spacing > limit && slow && abs(next_mean - mean) < V(16) * spacing;
}

}  // namespace jplg::JPLG_BUILD
