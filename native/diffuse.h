// Readings of variables that have infinite variance in some directions, as in jplg/core/diffuse.py.
#pragma once

#include "system.h"

namespace jplg::JPLG_BUILD {

// Makes exactly zero a sum that cancelled to within rounding of the size of its terms.
template <class P>
JPLG_INLINE P without_rounding(const P& sum, const P& terms) {
  constexpr Real kCancelled = sizeof(Real) == 8 ? 3.666852862501036e-11 : 2.4221e-05;  // epsilon^(2/3)
  return select(abs(sum) <= terms * kCancelled, P{}, sum);
}

// The diffuse directions of `matrix x`.
template <class V>
JPLG_NOINLINE void carry(const Matrix<V> out, const Operator<V>& matrix, const Matrix<V> directions, Arena& arena) {
  const Scope scope(arena);
  const auto sizes = [&](const Matrix<V>& from) {
    const Matrix<V> found = arena.zeros<V>(from.rows, from.cols);
    each_entry(from, [&](int i, int j) { found(i, j) = abs(from(i, j)); });
    return found;
  };
  Operator<V> absolute = matrix;
  if (matrix.sparse()) {
    const int count = matrix.starts[out.rows];
    absolute.values = sizes({matrix.values, count, 1, 1, 0}).data;
  } else {
    absolute.dense = sizes(matrix.dense);
  }
  const Matrix<V> terms = arena.matrix<V>(out.rows, out.cols);
  multiply(out, matrix, directions);
  multiply(terms, absolute, sizes(directions));
  each_entry(out, [&](int i, int j) { out(i, j) = without_rounding(out(i, j), terms(i, j)); });
}

// Spends the reading in row `j`, if it sees a diffuse direction, on fixing that direction. The reading is
// solved for one diffuse coordinate, which is then substituted in every row of `directions` and of `others`.
template <class V>
JPLG_NOINLINE Mask<V> eliminate(int j, const Mask<V> seen, const Matrix<V> directions,
                                std::initializer_list<Matrix<V>> others, Arena& arena) {
  using P = Pack<V>;
  V largest = 0;
  V best = -1;
  for (int k = 0; k < directions.cols; ++k) {
    best = select(abs(directions(j, k)) > largest, V(static_cast<Real>(k)), best);
    largest = max(largest, abs(directions(j, k)));
  }
  const Mask<V> spent = seen && largest > V(0);
  if (!any(spent)) return spent;
  const Scope scope(arena);
  const Matrix<V> gain = arena.zeros<V>(directions.rows, 1);
  for (int k = 0; k < directions.cols; ++k) {
    const Mask<V> chosen = spent && best == V(static_cast<Real>(k));
    if (!any(chosen)) continue;
    for (int i = 0; i < gain.rows; ++i) gain[i] = select(chosen, directions(i, k) / directions(j, k), gain[i]);
  }
  for (int k = 0; k < directions.cols; ++k) {
    const V factor = directions(j, k);
    for (int i = 0; i < gain.rows && any(factor != V(0)); i += kPackRows<V>) {
      P& entry = as<P>(directions(i, k));
      const P explained = as<P>(gain[i]) * factor;
      entry = without_rounding<P>(entry - explained, abs(entry) + abs(explained));
    }
  }
  for (const Matrix<V>& other : others) {
    multiply(other, gain, arena.copy_of(other.some_rows(j, 1).t()).t(), Into::kSubtract);
  }
  return spent;
}

}  // namespace jplg::JPLG_BUILD
