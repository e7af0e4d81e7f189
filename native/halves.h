// The two halves of a step of the extended and sigma-point filters, and their first derivatives.
//
// XLA evaluates the user's function, and passes its image: the value, and either the Jacobian or the root that
// the sigma points give. The manual's page on derivatives derives the adjoint, under the names used here.
#pragma once

#include "call.h"
#include "rounding.h"
#include "triangular.h"

namespace jplg::JPLG_BUILD {

// An innovation whose deviation is under this many roundings of its channel's scale counts as certain.
constexpr Real kCertain = 16 * kEpsilon;

template <class V>
JPLG_INLINE void place(const Matrix<V> out, int row, const Matrix<V> from) {
  each_entry(from, [&](int i, int j) { out(row + i, j) = from(i, j); });
}

// A matrix whose entries will all be set. Only the rows that fill its last pack are zeroed.
template <class V>
JPLG_INLINE Matrix<V> blank(int rows, int cols, Arena& arena) {
  return kInLanes<V> ? arena.matrix<V>(rows, cols) : arena.zeros<V>(rows, cols);
}

template <class V>
Matrix<V> copied(const Matrix<V> from, Arena& arena) {
  const Matrix<V> out = blank<V>(from.rows, from.cols, arena);
  place(out, 0, from);
  return out;
}

// Some rows, as a matrix that begins on a pack.
template <class V>
JPLG_INLINE Matrix<V> rows_of(const Matrix<V> from, int first, int count, Arena& arena) {
  return kInLanes<V> ? from.some_rows(first, count) : copied(from.some_rows(first, count), arena);
}

template <class V>
JPLG_INLINE Matrix<V> times(const Matrix<V> left, const Matrix<V> right, Arena& arena) {
  const Matrix<V> out = blank<V>(left.rows, right.cols, arena);
  multiply(out, left, right);
  return out;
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

template <class V>
struct Gaussian {
  Matrix<V> mean, root;
};

// A function of a Gaussian: its value, and a matrix that is its Jacobian or else the root that sigma points give.
template <class V>
struct Image {
  Matrix<V> value, matrix;
  bool is_slope;

  // Sets the first rows of `body` to the image's root, and says whether that and the value are finite.
  // A product fills whole packs, so set the rows under these afterwards.
  [[nodiscard]] JPLG_INLINE Mask<V> put_in(const Matrix<V> body, const Matrix<V> root) const {
    const Matrix<V> top = body.some_rows(0, value.rows);
    is_slope ? multiply(top, matrix, root) : place(top, 0, matrix);
    V total = 0;
    for (int i = 0; i < top.rows; ++i) {
      V variance = value(i, 0) * V(0);
      for (int j = 0; j < top.cols; ++j) variance += top(i, j) * top(i, j);
      total += variance;
    }
    return is_finite(total);
  }

  // That of entry `i` of the value, or for sigma points what stands in for it.
  [[nodiscard]] V size_of_terms(const Gaussian<V>& x, int i) const {
    V size = 0;
    for (int k = 0; k < x.mean.rows; ++k) {
      const V entry = abs(matrix(i, k));
      const Mask<V> displaced = V(10 * kEpsilon) * abs(x.mean(k, 0)) > x.root(k, k);
      size =
          is_slope ? size + entry * abs(x.mean(k, 0)) : max(size, select(displaced, entry * V(0.1 / kEpsilon), V(0)));
    }
    return size;
  }
};

// What a half step finds. `to_residual` and `to_state` record the rotation, if that was asked for.
template <class V>
struct Rotation {
  Matrix<V> root, to_state, to_residual, gain, whitener, residual;
};

// The root of the seen channels' noise. A missing channel's column may still drive later ones.
template <class V>
Matrix<V> seen_noise(const Matrix<V> noise, const Mask<V>* seen, Arena& arena) {
  if (std::all_of(seen, seen + noise.rows - 1, [](const Mask<V>& mask) { return all(mask); })) return noise;
  const Matrix<V> skipped = arena.zeros<V>(noise.rows, noise.cols);
  each_entry(skipped, [&](int i, int j) { skipped(i, j) = select(seen[j], V(0), noise(i, j)); });
  return rotated(copied(noise, arena), skipped, seen, noise.rows, arena);
}

// Conditions x on readings y of the image plus noise, and moves its mean. Only sigma points need a triangular root.
template <class V>
Rotation<V> update(const Gaussian<V>& x, const Image<V>& image, const Matrix<V> noise, const Matrix<V> y,
                   const Matrix<V> scale, bool tracks, V& log_likelihood, V& status, Arena& arena) {
  const int m = y.rows;
  const int n = x.mean.rows;
  const int k = image.matrix.cols;
  const int tracked = tracks ? k : 0;
  Mask<V>* seen = arena.take<Mask<V>>(m);
  const Matrix<V> innovation = arena.matrix<V>(m, 1);
  for (int i = 0; i < m; ++i) {
    seen[i] = is_seen(y(i, 0));
    innovation[i] = select(seen[i], y(i, 0) - image.value(i, 0), V(0));
  }
  const Matrix<V> head = arena.zeros<V>(m + n + tracked, image.is_slope ? m : m + n);
  place(head, 0, seen_noise(noise, seen, arena));
  const Matrix<V> body = blank<V>(m + n + tracked, k, arena);
  fail(status, !image.put_in(body, x.root), V(kNotFinite));
  place(body, m, x.root);
  each_entry(x.root.some_cols(0, k - n), [&](int i, int j) { body(m + i, n + j) = 0; });
  track(body, m + n);
  const Matrix<V> lower = rotated(head, body, seen, m, arena);
  const Matrix<V> rest = image.is_slope ? body : lower.some_cols(m, n);

  Rotation<V> found;
  found.root = rest.some_rows(m, n);
  found.to_state = rest.some_rows(m + n, tracked);
  found.to_residual = lower.some_rows(m + n, tracked).some_cols(0, m);
  found.gain = rows_of(lower.some_cols(0, m), m, n, arena);
  found.whitener = arena.matrix<V>(m, m);
  invert_lower(found.whitener, lower, seen);
  found.residual = times(found.whitener, innovation, arena);

  LogProduct<V> volume;
  V squares = 0;
  for (int i = 0; i < m; ++i) {
    V deviation = 0;
    V own = 0;
    for (int j = 0; j <= i; ++j) {
      deviation += abs(lower(i, j));
      own += abs(noise(i, j));
    }
    scale[i] = max(scale[i], select(seen[i], deviation - own, V(0)));
    const V size = max(scale[i], abs(image.value(i, 0)));
    fail(status, seen[i] && noise(i, i) == V(0) && lower(i, i) <= V(kCertain) * max(size, deviation), V(kSingular));
    if constexpr (kChecksRounding)
      fail(status, seen[i] && V(kSwamping) * max(size, image.size_of_terms(x, i)) > lower(i, i), V(kRounding));
    volume.times(select(seen[i], lower(i, i) * V(2.5066282746310002), V(1)));  // sqrt(2 pi)
    squares += found.residual[i] * found.residual[i];
  }
  multiply(x.mean, found.gain, found.residual, Into::kAdd);
  log_likelihood = -volume.value() - squares * V(0.5);
  fail(status, !is_finite(log_likelihood), V(kNotFinite));
  return found;
}

// The root of `image + noise`.
template <class V>
Rotation<V> predict(const Gaussian<V>& x, const Image<V>& image, const Matrix<V> noise, bool tracks, V& status,
                    Arena& arena) {
  const int n = noise.rows;
  const int tracked = tracks ? image.matrix.cols : 0;
  const Matrix<V> body = blank<V>(n + tracked, image.matrix.cols, arena);
  fail(status, !image.put_in(body, x.root), V(kNotFinite));
  track(body, n);
  const Matrix<V> head = arena.zeros<V>(n + tracked, n);
  place(head, 0, noise);
  const Matrix<V> lower = rotated<V>(head, body, nullptr, 0, arena);
  Rotation<V> found;
  found.root = lower.some_rows(0, n);
  found.to_state = lower.some_rows(n, tracked);
  for (int i = 0; i < n && kChecksRounding; ++i) {
    const V& before = x.mean(i, 0);
    const V& after = image.value(i, 0);
    if (!any(abs(after - before) < V(16 * kEpsilon) * abs(before))) continue;
    const Mask<V> lost = swamps_move(before, after, row_variance(x.root, i), row_variance(found.root, i),
                                     row_variance(noise, i), after != before);
    fail(status, lost, V(kRounding));
  }
  return found;
}

// Derivatives by a Gaussian: by its mean, by its root, and by a symmetric matrix added to its covariance.
template <class V>
struct By {
  Matrix<V> mean, root, slack;
};

// The derivatives by a half step's arguments. Those by x leave out what reaches it through the image.
template <class V>
struct Adjoint {
  By<V> x, image;
};

template <class V>
Matrix<V> sandwich(const Matrix<V> outside, const Matrix<V> middle, Arena& arena) {
  return times(outside.t(), times(middle, outside, arena), arena);
}

// `weight` is the derivative by the log-likelihood. The image's slack stands for the noise's covariance.
template <class V>
Adjoint<V> update_adjoint(const Rotation<V>& found, const Matrix<V> slope, const By<V>& by, V weight, Arena& arena) {
  const Matrix<V> e = found.residual;
  const int n = by.mean.rows;
  const Matrix<V> turned = times(found.to_residual, e, arena);
  const Matrix<V> pulled = times(found.to_state, times(found.root.t(), by.mean, arena), arena);
  const Matrix<V> by_error = times(by.root, found.to_state.t(), arena);
  multiply(by_error, by.mean, turned.t(), Into::kAdd);
  const Matrix<V> by_residual = times(found.gain.t(), by_error, arena);
  each_entry(by_residual, [&](int i, int j) {
    by_residual(i, j) =
        e(i, 0) * (weight * turned[j] + pulled[j]) - weight * found.to_residual(j, i) - by_residual(i, j);
  });
  const Matrix<V> by_shift = times(found.gain.t(), by.mean, arena);
  for (int i = 0; i < e.rows; ++i) by_shift[i] = weight * e(i, 0) - by_shift[i];

  // The derivative by the covariance of a variable that moves the residual and the error by these matrices.
  const auto by_covariance = [&](const Matrix<V> to_residual, bool is_state) {
    const Matrix<V> to_error = arena.zeros<V>(n, to_residual.cols);
    if (is_state) set_identity(to_error);
    multiply(to_error, found.gain, to_residual, Into::kSubtract);
    const Matrix<V> a = times(to_residual.t(), e, arena);
    const Matrix<V> b = times(to_error.t(), by.mean, arena);
    const Matrix<V> square = times(to_residual.t(), to_residual, arena);
    const Matrix<V> out = sandwich(to_error, by.slack, arena);
    each_entry(out, [&](int i, int j) {
      out(i, j) += V(0.5) * (weight * (a[i] * a[j] - square(i, j)) + a[i] * b[j] + b[i] * a[j]);
    });
    return out;
  };
  // Whitening the slope first keeps the digits of nearly collinear sensors.
  return {{by.mean, by_error.some_cols(0, n), by_covariance(times(found.whitener, slope, arena), true)},
          {times(found.whitener.t(), by_shift, arena), times(found.whitener.t(), by_residual, arena),
           by_covariance(found.whitener, false)}};
}

template <class V>
Adjoint<V> predict_adjoint(const Rotation<V>& found, const Matrix<V> slope, const By<V>& by, Arena& arena) {
  const int n = by.mean.rows;
  return {{arena.zeros<V>(n, 1), arena.zeros<V>(n, n), sandwich(slope, by.slack, arena)},
          {by.mean, times(by.root, found.to_state.t(), arena), by.slack}};
}

// From derivatives by the Cholesky factor, along which sigma points lie, to those by the covariance. Along a
// column that the points cannot resolve, the derivative by the slack holds.
template <class V>
Matrix<V> through_cholesky(const Gaussian<V>& x, const By<V>& by, Arena& arena) {
  const int n = x.root.rows;
  Mask<V>* resolved = arena.take<Mask<V>>(n);
  bool all_resolved = true;
  for (int i = 0; i < n; ++i) {
    V variance = 0;
    for (int j = 0; j <= i; ++j) variance += x.root(i, j) * x.root(i, j);
    const V pivot = x.root(i, i);
    resolved[i] = pivot * pivot > V(kEpsilon) * variance && pivot > V(64 * kEpsilon) * abs(x.mean(i, 0));
    all_resolved = all_resolved && all(resolved[i]);
  }
  const Matrix<V> inverse = arena.matrix<V>(n, n);
  invert_lower(inverse, copied(x.root, arena), resolved);
  const Matrix<V> upper = times(x.root.t(), by.root, arena);
  each_entry(upper, [&](int i, int j) { upper(i, j) = upper(i, j) * V(i < j ? 1 : i == j ? 0.5 : 0); });
  const Matrix<V> half = copied(by.root, arena);
  multiply(half, inverse.t(), upper, Into::kSubtract);
  const Matrix<V> lopsided = times(half, inverse, arena);
  const Matrix<V> out = arena.zeros<V>(n, n);
  if (!all_resolved) {
    const Matrix<V> rest = times(x.root, inverse, arena);
    each_entry(rest, [&](int i, int j) { rest(i, j) = select(resolved[i], V(0), V(i == j ? 1 : 0) - rest(i, j)); });
    copy(out, sandwich(rest, by.slack, arena));
  }
  each_entry(out, [&](int i, int j) { out(i, j) += V(0.5) * (lopsided(i, j) + lopsided(j, i)); });
  return out;
}

}  // namespace jplg::JPLG_BUILD
