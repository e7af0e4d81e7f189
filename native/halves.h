// The two halves of a step of a nonlinear filter, as jplg/core/step.py defines them, and their first derivatives.
// The manual's page on derivatives derives the adjoint, under the names used here.
#pragma once

#include "call.h"
#include "triangular.h"

namespace jplg::JPLG_BUILD {

// Some rows, as a matrix that begins on a pack.
template <class V>
JPLG_INLINE Matrix<V> rows_of(const Matrix<V> from, int first, int count, Arena& arena) {
  return kInLanes<V> ? from.some_rows(first, count) : copied(from.some_rows(first, count), arena);
}

// Rotates the columns of [head, body] until `body` is zero in the pivot rows, and gives what `head` became.
// The first `known` rows are pivots only where `active`.
template <class V>
JPLG_NOINLINE Matrix<V> rotated(const Matrix<V> head, const Matrix<V> body, const Mask<V>* active, int known,
                                Arena& arena) {
  const Matrix<V> lower = arena.zeros<V>(head.rows, head.cols);
  V* row = arena.take<V>(body.cols);
  for (int j = 0; j < head.cols; ++j)
    reflect<V>({&lower(0, j), &head(0, j), body, j, j < known ? active[j] : Mask<V>(true)}, row);
  return lower;
}

// Sets the rows from `first` on to the identity's. A rotation then leaves its record there.
template <class V>
JPLG_INLINE void track(const Matrix<V> body, int first) {
  each_entry(body.some_rows(first, body.rows - first), [&](int i, int j) { body(first + i, j) = V(i == j ? 1 : 0); });
}

// `Rotated` in jplg/core/step.py. Its rotation has the columns `to_residual` and `to_state`.
template <class V>
struct Rotated {
  Matrix<V> innovation_root, whitener, gain, root, to_residual, to_state, rotation_leftover;
};

// The root of the seen channels' noise. A missing channel's column may still drive later ones.
template <class V>
Matrix<V> seen_noise(const Matrix<V> noise, const Mask<V>* seen, Arena& arena) {
  if (std::all_of(seen, seen + noise.rows - 1, [](const Mask<V>& mask) { return all(mask); })) return noise;
  const Matrix<V> skipped = arena.zeros<V>(noise.rows, noise.cols);
  each_entry(skipped, [&](int i, int j) { skipped(i, j) = select(seen[j], V(0), noise(i, j)); });
  return rotated(copied(noise, arena), skipped, seen, noise.rows, arena);
}

// `body` holds the joint root, and under it the rows that are to record the rotation. The first m rows are read.
template <class V>
Rotated<V> rotate_step(const Matrix<V> body, int rows, const Matrix<V> noise, const Mask<V>* seen, int m,
                       bool triangular, Arena& arena) {
  const int tracked = body.rows - rows;
  const Matrix<V> head = arena.zeros<V>(body.rows, triangular ? rows : m);
  place(head, 0, m > 0 ? seen_noise(noise, seen, arena) : noise);
  track(body, rows);
  const Matrix<V> lower = rotated(head, body, seen, m, arena);
  const Matrix<V> read = lower.some_cols(0, m);
  const Matrix<V> rest = triangular ? lower.some_cols(m, rows - m) : body;
  const Matrix<V> whitener = arena.matrix<V>(m, m);
  invert_lower(whitener, lower, seen);
  each_entry(read.some_rows(0, m), [&](int i, int j) { read(i, j) = select(seen[i], read(i, j), V(0)); });
  return {read.some_rows(0, m),
          whitener,
          rows_of(read, m, rows - m, arena),
          rest.some_rows(m, rows - m),
          read.some_rows(rows, tracked),
          rest.some_rows(rows, tracked),
          body.some_rows(rows, triangular ? tracked : 0)};
}

template <class V>
V log_scale(const Matrix<V> innovation_root, const Mask<V>* seen) {
  LogProduct<V> volume;
  V zero = 0;  // NaN if a deviation is not finite, or is zero.
  for (int i = 0; i < innovation_root.rows; ++i) {
    const V deviation = select(seen[i], innovation_root(i, i) * V(kRootTwoPi), V(1));
    volume.times(deviation);
    zero += select(deviation > V(0), deviation * V(0), V(kNaN));
  }
  return zero - volume.value();
}

// The derivatives by what an update gives.
template <class V>
struct ByUpdate {
  Matrix<V> root, slack, mean, residual;
  V log_scale;
};

// As in jplg/core/noise_gradient.py.
constexpr Real kResolved = 1e-5, kUnderflow = 1e-13, kSmallestPivot = 0.03, kRounding = 4 * kEpsilon;

// For each row, the sum of its entries' sizes.
template <class V>
JPLG_INLINE Matrix<V> row_sizes(const Matrix<V> matrix, Arena& arena) {
  const Matrix<V> out = arena.zeros<V>(matrix.rows, 1);
  each_entry(matrix, [&](int i, int j) { out[i] += abs(matrix(i, j)); });
  return out;
}

// `invert_lower`, for the pivots above `least(i)`.
template <class V, class Least>
JPLG_INLINE Matrix<V> resolved_inverse(const Matrix<V> lower, Least least, Arena& arena) {
  auto* resolved = arena.take<Mask<V>>(lower.rows);
  for (int i = 0; i < lower.rows; ++i) resolved[i] = lower(i, i) > least(i);
  const Matrix<V> out = arena.matrix<V>(lower.rows, lower.rows);
  invert_lower(out, copied(lower, arena), resolved);
  return out;
}

// By the process noise's slack, with the adjoint of `of_process_noise` in jplg/core/noise_gradient.py.
template <class V>
Matrix<V> by_process_noise(const Matrix<V> noise, const Matrix<V> root, const ByUpdate<V>& by, Arena& arena) {
  const Matrix<V> sizes = row_sizes(root, arena);
  const Matrix<V> out = symmetrized(copied(by.slack, arena));
  const Matrix<V> terms = row_sizes(by.root, arena);
  const Matrix<V> apart = times(out, copied(root, arena), arena, Shape::kLower);
  each_entry(out, [&](int i, int j) {
    terms[i] += V(2) * abs(out(i, j)) * sizes[j];
    apart(i, j) = V(0.5) * by.root(i, j) - apart(i, j);
  });
  V rounding = 0;
  for (int i = 0; i < out.rows; ++i) rounding = max(rounding, V(kRounding) * terms[i] * sizes[i]);
  Mask<V> differ = false;  // If not here, they do not after the inverse either.
  each_entry(apart, [&](int i, int j) { differ = differ || abs(apart(i, j)) * sizes[i] > rounding; });
  if (!any(differ)) return out;
  const Matrix<V> inverse =
      resolved_inverse(root, [&](int i) { return V(kResolved) * sizes[i] + V(kUnderflow); }, arena);
  const Matrix<V> error = times(apart, inverse, arena, Shape::kLower);
  const Matrix<V> noises = row_sizes(noise, arena);
  const Matrix<V> columns = row_sizes(inverse.t(), arena);
  each_entry(out, [&](int i, int j) {
    const Mask<V> moves = noises[j] > V(0) && V(kSmallestPivot) * noises[j] * columns[j] < V(1);
    out(i, j) += select(moves && abs(error(i, j)) * sizes[i] > rounding * columns[j], error(i, j), V(0));
  });
  return out;
}

// The adjoint of an update, whose residual is `e`.
template <class V>
class UpdateAdjoint {
 public:
  UpdateAdjoint(const Rotated<V>& found, const Matrix<V> e, const ByUpdate<V>& by, Arena& arena)
      : found_(found), by_(by), e_(e), arena_(arena), by_stretch_(arena.zeros<V>(e.rows, e.rows)) {
    each_entry(by_stretch_, [&](int i, int j) {
      by_stretch_(i, j) = -by.residual(std::max(i, j), 0) * e(std::min(i, j), 0) - (i == j ? by.log_scale : V(0));
    });
  }

  [[nodiscard]] Matrix<V> by_innovation() const {
    const Matrix<V> by_shift = copied(by_.residual, arena_);
    multiply(by_shift, found_.gain.t(), by_.mean, Into::kAdd);
    return times(found_.whitener.t(), by_shift, arena_);
  }

  // By the joint root's rows for the readings, and for the others.
  [[nodiscard]] std::array<Matrix<V>, 2> by_root() const {
    const Matrix<V> pulled = times(found_.to_state, times(found_.root.t(), by_.mean, arena_), arena_);
    const Matrix<V> by_error = times(by_.root, found_.to_state.t(), arena_);
    multiply(by_error, by_.mean, times(found_.to_residual, e_, arena_).t(), Into::kAdd);
    const Matrix<V> by_residual = times(by_stretch_, found_.to_residual.t(), arena_);
    multiply(by_residual, e_, pulled.t(), Into::kAdd);
    multiply(by_residual, found_.gain.t(), by_error, Into::kSubtract);
    return {times(found_.whitener.t(), by_residual, arena_), by_error};
  }

  // By the covariance of a variable that moves the residual by this matrix. From its column `own` on, it also moves
  // the other variables themselves.
  [[nodiscard]] Matrix<V> by_covariance(const Matrix<V> to_residual, int own) const {
    const Matrix<V> one_side = from_error(to_residual, own, by_.slack.t());
    return with_means(to_residual, own, from_error(to_residual, own, one_side.t()));
  }

  // The same for the readings' noise, by the adjoint of `of_reading_noise` in jplg/core/noise_gradient.py.
  [[nodiscard]] Matrix<V> by_reading_noise(const Matrix<V> noise) const {
    const Matrix<V>& whitener = found_.whitener;
    const Matrix<V> inverse =
        resolved_inverse(times(whitener, noise, arena_), [](int) { return V(kResolved); }, arena_);
    const Matrix<V> overlap = times(found_.to_state.t(), found_.to_residual, arena_);
    const Matrix<V> columns = times(overlap, times(inverse.t(), inverse, arena_), arena_);
    const Matrix<V> rest = copied(found_.gain, arena_);
    multiply(rest, found_.root, columns, Into::kSubtract);
    const Matrix<V> pulled = times(found_.gain.t(), symmetrized(copied(by_.slack, arena_)), arena_);
    const Matrix<V> out = times(pulled, found_.gain, arena_);
    const Matrix<V> roots = times(times(found_.gain.t(), by_.root, arena_), columns, arena_);
    const Matrix<V> left = times(pulled, rest, arena_);
    const Matrix<V> sizes = row_sizes(by_.root, arena_);
    const Matrix<V> terms = arena_.zeros<V>(out.rows, 1);
    each_entry(found_.gain, [&](int i, int j) { terms[j] += abs(found_.gain(i, j)) * sizes[i]; });
    const Matrix<V> lengths = row_sizes(columns.t(), arena_);
    each_entry(out, [&](int i, int j) {
      const V other = V(0.5) * roots(i, j) + left(i, j);
      out(i, j) = select(abs(other - out(i, j)) > V(kRounding) * terms[i] * lengths[j], other, out(i, j));
    });
    return with_means(whitener, whitener.rows, sandwich(whitener, out, arena_));
  }

 private:
  // The map to the error is applied by its factors, as in jplg/core/step.py.
  [[nodiscard]] Matrix<V> from_error(const Matrix<V> to_residual, int own, const Matrix<V> by_error) const {
    const Matrix<V> out = arena_.zeros<V>(to_residual.cols, by_error.cols);
    if (own < out.rows) place(out, own, by_error);
    multiply(out, to_residual.t(), times(found_.gain.t(), by_error, arena_), Into::kSubtract);
    return out;
  }

  // Adds what such a covariance does through the mean, the residual and the log scale.
  [[nodiscard]] Matrix<V> with_means(const Matrix<V> to_residual, int own, const Matrix<V> out) const {
    const Matrix<V> a = times(to_residual.t(), e_, arena_);
    const Matrix<V> b = from_error(to_residual, own, by_.mean);
    const Matrix<V> stretched = sandwich(to_residual, by_stretch_, arena_);
    each_entry(out, [&](int i, int j) { out(i, j) += V(0.5) * (stretched(i, j) + a[i] * b[j] + b[i] * a[j]); });
    return out;
  }

  const Rotated<V>& found_;
  const ByUpdate<V>& by_;
  const Matrix<V> e_;
  Arena& arena_;
  const Matrix<V> by_stretch_;
};

}  // namespace jplg::JPLG_BUILD
