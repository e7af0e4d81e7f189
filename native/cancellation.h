// Noticing when float32 cannot hold a gradient.
//
// A backward pass carries G, the derivative by the next state's covariance. Its rounding is as large as its diagonal
// in every direction, and the earlier steps' closed loops may magnify that, as huge gains and long gaps do. So a
// vector e of random signs and of that size goes back with it. The error of G is then about epsilon times e eᵀ.
#pragma once

#include "step.h"

namespace jplg::JPLG_BUILD {

template <class C>
class Cancellation {
 public:
  Cancellation(const Job& job, Arena& arena)
      : job_(job),
        e_(arena.zeros<C>(job.n, kVectors)),
        errors_(arena.zeros<C>(job.n + job.m, 1)),
        sizes_(arena.zeros<C>(job.n + job.m, 1)) {}

  // `by_noise(j)` is the stage's derivative by the variance of its reading j.
  template <class ByNoise>
  JPLG_INLINE void step_back(const Step<C>& step, const Matrix<C>& G, ByNoise by_noise, Arena& scratch) {
    if constexpr (kChecksRounding) {
      const Stage<C>& stage = *step.stage;
      const Matrix<C> next = scratch.copy_of(e_);
      for (int i = 0; i < job_.n; ++i) {
        const C size = sqrt(abs(G(i, i)));
        for (int k = 0; k < kVectors; ++k) {
          signs_ = signs_ * 1664525U + 1013904223U;
          next(i, k) += size * C(signs_ >> 31U == 0 ? 1 : -1);
        }
      }
      if (step.pivots) project(next, step, scratch);
      const Matrix<C> readings = times(step.gain.t(), next, scratch);
      multiply(e_, stage.A_transposed, next);
      multiply(e_, stage.H_transposed, readings, Into::kSubtract);
      each_entry(next, [&](int i, int k) { note(i, next(i, k), G(i, i)); });
      each_entry(readings, [&](int j, int k) { note(job_.n + stage.first_channel + j, readings(j, k), by_noise(j)); });
    }
  }

  // Whether some step's derivative by a noise's variance may be out by more than this share of the largest.
  [[nodiscard]] Mask<C> exceeds(Real share) const {
    Mask<C> found = false;
    for (int i = 0; i < errors_.rows; ++i) found = found || C(kEpsilon) * errors_[i] > C(share) * sizes_[i];
    return found;
  }

 private:
  static constexpr int kVectors = 2;  // One alone may miss the direction that is magnified.

  JPLG_INLINE void note(int row, const C& error, const C& derivative) const {
    errors_[row] = max(errors_[row], error * error);
    sizes_[row] = max(sizes_[row], abs(derivative));
  }

  const Job& job_;
  const Matrix<C> e_;
  const Matrix<C> errors_, sizes_;  // The largest so far, for each state's noise and then for each channel's.
  std::uint32_t signs_ = 0;
};

// Has the backward pass of some of a group's trajectories repeated on doubles.
template <class V>
void ask_for_doubles(const Group<V>& group, const Mask<V>& where) {
  std::uint8_t* imprecise = group.job.call.imprecise;
  for (int k = 0; k < group.count && kChecksRounding && imprecise != nullptr; ++k)
    imprecise[group.members[k].index] = static_cast<std::uint8_t>(lane(select(where, V(1), V(0)), k));
}

}  // namespace jplg::JPLG_BUILD
