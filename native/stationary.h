// The stationary covariance X = A X Aᵀ + Q, by doubling, as in jplg/core/lyapunov.py.
//
// Squaring a matrix with clustered eigenvalues loses many digits, so the powers are held to twice the precision.
#pragma once

#include <array>
#include <cmath>
#include <vector>

#include "batch.h"
#include "triangular.h"

namespace jplg::JPLG_BUILD {

// A matrix, and what rounding took from it.
template <class V>
struct Precise {
  Matrix<V> high, low;
};

// Three terms of a matrix. In the first two, each row or column has so few digits that products are exact.
template <class V>
JPLG_NOINLINE std::array<Matrix<V>, 3> slices(const Precise<V>& matrix, bool by_rows, Arena& arena) {
  constexpr int kDigits = std::numeric_limits<Real>::digits - 1;
  const int n = matrix.high.rows;
  const int digits = (kDigits - static_cast<int>(std::ceil(std::log2(n)))) / 2;
  const Real finer = std::ldexp(Real{1}, -digits);
  const std::array<Matrix<V>, 3> found{arena.zeros<V>(n, n), arena.zeros<V>(n, n), arena.copy_of(matrix.low)};
  const auto view = [&](const Matrix<V>& whole) { return by_rows ? whole : whole.t(); };
  for (int i = 0; i < n; ++i) {
    const V size = max(largest_in_row(view(matrix.high), i), V(std::sqrt(std::numeric_limits<Real>::min())));
    V mantissa = size;
    take_exponent(mantissa);
    // Adding this and taking it away again rounds to a slice's digits.
    const V shift = size / mantissa * V(3 * finer / kEpsilon);
    for (int j = 0; j < n; ++j) {
      const V entry = view(matrix.high)(i, j);
      const V first = view(found[0])(i, j) = (entry + shift) - shift;
      const V second = view(found[1])(i, j) = ((entry - first) + shift * V(finer)) - shift * V(finer);
      view(found[2])(i, j) += (entry - first) - second;
    }
  }
  return found;
}

// Knuth's sum: high + low stays exactly as it is, and high becomes its rounded value.
template <class V>
JPLG_NOINLINE void round_sum(const Precise<V>& sum) {
  each_entry(sum.high, [&](int i, int j) {
    const V a = sum.high(i, j);
    const V b = sum.low(i, j);
    const V total = sum.high(i, j) = a + b;
    const V part = total - a;
    sum.low(i, j) = (a - (total - part)) + (b - part);
  });
}

template <class V>
JPLG_NOINLINE Precise<V> precise_product(const std::array<Matrix<V>, 3>& left, const Precise<V>& right, Arena& arena) {
  const int n = right.high.rows;
  const Precise<V> out{arena.matrix<V>(n, n), arena.matrix<V>(n, n)};
  const Scope scope(arena);
  const std::array<Matrix<V>, 3> parts = slices(right, false, arena);
  multiply(out.high, left[0], parts[0]);
  multiply(out.low, left[0], parts[1]);
  multiply(out.low, left[1], parts[0], Into::kAdd);
  round_sum(out);
  multiply(out.low, left[0], parts[2], Into::kAdd);
  each_entry(parts[2], [&](int i, int j) { parts[2](i, j) += parts[1](i, j); });
  multiply(out.low, left[1], parts[2], Into::kAdd);
  multiply(out.low, left[2], right.high, Into::kAdd);
  round_sum(out);
  return out;
}

// X += P X Pᵀ.
template <class V>
JPLG_NOINLINE void add_carried(const Matrix<V>& sum, const Matrix<V>& P, const Matrix<V>& X, Arena& arena) {
  const Scope scope(arena);
  const Matrix<V> half = arena.matrix<V>(P.rows, P.rows);
  multiply(half, P, X);
  multiply(sum, half, P.t(), Into::kAdd);
}

// Writes a root of X if Q is a covariance, or else X itself for any Q. An unstable A is taken as zero.
template <class V>
JPLG_NOINLINE void run_stationary(const Group<V>& group, Arena& arena, Arena& scratch) {
  const Scope scope(arena);
  const Job& job = group.job;
  const int n = job.n;
  const Matrix<V> Q = arena.zeros<V>(n, n);
  const Matrix<V> wide = arena.zeros<V>(n, 2 * n);
  const Matrix<V> root = arena.zeros<V>(n, n);
  const Matrix<V> zero = arena.zeros<V>(n, n);
  Precise<V> power{arena.zeros<V>(n, n), zero};
  group.read(Q, kQ);
  group.read(power.high, kA);
  const Mask<V> valid = job[kFinalRoot] ? semidefinite_root(root, arena.copy_of(Q), arena) : Mask<V>(true);
  const Matrix<V> noise = arena.copy_of(root);

  // The powers end when they underflow or overflow, which needs no tolerance.
  std::vector<Matrix<V>> powers;
  Mask<V> stable = false;
  for (int count = 0;; ++count) {
    stable = true;
    each_entry(power.high, [&](int i, int j) { stable = stable && power.high(i, j) == V(0); });
    if (count == std::numeric_limits<Real>::digits + 3 || all(stable || !all_finite(power.high))) break;
    const Scope step(scratch);
    const std::array<Matrix<V>, 3> left = slices(power, true, scratch);
    if (job[kFinalRoot]) {
      copy(wide.some_cols(0, n), root);
      copy(wide.some_cols(n, n), precise_product<V>(left, {root, zero}, scratch).high);
      triangularize(root, wide, scratch);
    }
    powers.push_back(power.high);
    power = precise_product(left, power, arena);
  }

  // The terms cancel when A is far from normal; a second pass, on the residual, wins digits back.
  const Matrix<V> X = arena.zeros<V>(n, n);
  for (int pass = 0; pass < 2 && job[kCov]; ++pass) {
    const Matrix<V> rest = arena.copy_of(Q);
    each_entry(rest, [&](int i, int j) { rest(i, j) -= X(i, j); });
    if (pass > 0 && !powers.empty()) add_carried(rest, powers[0], X, scratch);
    for (const Matrix<V>& P : powers) add_carried(rest, P, rest, scratch);
    each_entry(X, [&](int i, int j) { X(i, j) = select(stable, X(i, j) + rest(i, j), Q(i, j)); });
  }
  each_entry(root, [&](int i, int j) { root(i, j) = select(stable, root(i, j), noise(i, j)); });
  group.write(kCov, 0, X);
  group.write(kFinalRoot, 0, root);
  const V status = select(stable, select(valid, V(kOk), V(kInvalidModel)), V(kUnstable));
  for (int k = 0; k < group.count; ++k) {
    job.batch.integer(kStatus, group.members[k].index) = static_cast<std::int32_t>(lane(status, k));
  }
}

}  // namespace jplg::JPLG_BUILD
