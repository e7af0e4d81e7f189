// Readings of variables that have infinite variance in some directions. jplg/core/diffuse.py explains the method.
#pragma once

#include "system.h"

namespace jplg::JPLG_BUILD {

// A state is mean + root z + directions d, where z is standard normal and d has a flat prior.
template <class V>
struct Spread {
  Matrix<V> root;
  Matrix<V> directions;   // Null once none is left.
  Matrix<V> information;  // A lower-triangular root of what the readings say of d. Null until one is weak.
  V volume = 0;           // The logarithm of the pivots so far.

  [[nodiscard]] Mask<V> is_weak() const {
    Mask<V> weak = false;
    for (int k = 0; k < information.cols; ++k) weak = weak || information(k, k) != V(0);
    return weak;
  }

  [[nodiscard]] Spread copied(Arena& arena) const {
    return {arena.copy_of(root), arena.copy_of(directions), arena.copy_of(information), volume};
  }
};

// Makes exactly zero a sum that cancelled to within rounding of the size of its terms.
template <class P>
JPLG_INLINE P without_rounding(const P& sum, const P& terms, Real gathered) {
  return select(abs(sum) <= terms * gathered, P{}, sum);
}

template <class V>
JPLG_INLINE V logarithm(const V& x) {
  LogProduct<V> product;
  product.times(x);
  return product.value();
}

template <class V>
Matrix<V> sizes_of(const Matrix<V>& from, Arena& arena) {
  const Matrix<V> found = arena.zeros<V>(from.rows, from.cols);
  each_entry(from, [&](int i, int j) { found(i, j) = abs(from(i, j)); });
  return found;
}

// column -= factor other, for columns that begin on a pack.
template <class V>
JPLG_INLINE void subtract(const Matrix<V>& column, const V& factor, const Matrix<V>& other, Real gathered) {
  using P = Pack<V>;
  if (!any(factor != V(0))) return;
  for (int i = 0; i < column.rows; i += kPackRows<V>) {
    P& entry = as<P>(column[i]);
    const P explained = as<P>(other[i]) * factor;
    entry = without_rounding<P>(entry - explained, abs(entry) + abs(explained), gathered);
  }
}

// The diffuse directions of `matrix x`.
template <class V>
JPLG_NOINLINE void carry(const Matrix<V> out, const Operator<V>& matrix, const Matrix<V> directions, Real gathered,
                         Arena& arena) {
  const Scope scope(arena);
  Operator<V> absolute = matrix;
  if (matrix.sparse()) {
    absolute.values = sizes_of<V>({matrix.values, matrix.starts[out.rows], 1, 1, 0}, arena).data;
  } else {
    absolute.dense = sizes_of(matrix.dense, arena);
  }
  const Matrix<V> terms = arena.matrix<V>(out.rows, out.cols);
  multiply(out, matrix, directions);
  multiply(terms, absolute, sizes_of(directions, arena));
  each_entry(out, [&](int i, int j) { out(i, j) = without_rounding(out(i, j), terms(i, j), gathered); });
}

// The sizes under which the entries of the readings' directions are zero, and are weak.
template <class V>
struct Bounds {
  Matrix<V> zero, weak;
};

// The diffuse directions of the readings `H x`.
template <class V>
JPLG_NOINLINE Bounds<V> load(const Matrix<V> out, const Matrix<V> H, const Matrix<V> directions,
                             const Matrix<V> tolerances, Arena& arena) {
  const Bounds<V> bounds{arena.zeros<V>(H.rows, directions.cols), arena.zeros<V>(H.rows, directions.cols)};
  each_entry(bounds.zero, [&](int j, int k) {
    V sum = 0;
    V zero = 0;
    V weak = 0;
    for (int i = 0; i < H.cols; ++i) {
      const V term = H(j, i) * directions(i, k);
      sum += term;
      zero += abs(term) * tolerances(i, 0);
      weak += abs(term) * tolerances(i, 1);
    }
    out(j, k) = select(abs(sum) <= zero, V(0), sum);
    bounds.zero(j, k) = zero;
    bounds.weak(j, k) = weak;
  });
  return bounds;
}

// A row's pivot: its smallest whole number, or else its largest entry. The lanes may choose different columns.
template <class V>
struct Choice {
  JPLG_INLINE Choice(const Matrix<V>& matrix, int row) {
    Mask<V> has_whole = false;
    for (int k = 0; k < matrix.cols; ++k) {
      const V entry = abs(matrix(row, k));
      const V rounded = (entry + V(1 / kEpsilon)) - V(1 / kEpsilon);
      const Mask<V> whole = entry > V(0) && entry < V(1e6) && entry == rounded;
      const Mask<V> better = (has_whole && whole && entry < size) || (!has_whole && (whole || entry > size));
      has_whole = has_whole || whole;
      column = select(better, V(static_cast<Real>(k)), column);
      size = select(better, entry, size);
    }
  }

  // A row's entry in that column.
  [[nodiscard]] JPLG_INLINE V of(const Matrix<V>& matrix, int row) const {
    if constexpr (kInLanes<V>) {
      V entry = 0;
      for (int k = 0; k < matrix.cols; ++k) entry = select(column == V(static_cast<Real>(k)), matrix(row, k), entry);
      return entry;
    } else {
      return matrix(row, static_cast<int>(column));
    }
  }

  V size = 0, column = 0;
};

// Solves the reading in row `j` for one diffuse coordinate, and substitutes that in every row of `directions`.
// Returns each row's multiple of the reading.
template <class V>
JPLG_NOINLINE Matrix<V> eliminate(int j, const Choice<V>& pivot, const Mask<V> where, const Matrix<V> directions,
                                  Real gathered, Arena& arena) {
  const Matrix<V> gain = arena.zeros<V>(directions.rows, 1);
  for (int k = 0; k < directions.cols; ++k) {
    const Mask<V> chosen = where && pivot.column == V(static_cast<Real>(k));
    if (!any(chosen)) continue;
    for (int i = 0; i < gain.rows; ++i) gain[i] = select(chosen, directions(i, k), gain[i]);
  }
  const V divisor = select(where, gain[j], V(1));
  for (int k = 0; k < directions.cols; ++k)
    subtract(directions.col(k), select(where, directions(j, k) / divisor, V(0)), gain, gathered);
  for (int i = 0; i < gain.rows; ++i) gain[i] = gain[i] / divisor;
  return gain;
}

// Whether eliminating a step's readings in turn would meet a weak one. `bounds` is overwritten.
template <class V>
JPLG_NOINLINE Mask<V> any_is_weak(const Matrix<V> loadings, const Matrix<V> bounds, const Mask<V>* seen, Real gathered,
                                  Arena& arena) {
  const Scope scope(arena);
  const Matrix<V> rest = arena.copy_of(loadings);
  Mask<V> weak = false;
  for (int j = 0; j < rest.rows; ++j) {
    const Choice<V> pivot(rest, j);
    const Mask<V> spent = seen[j] && pivot.size > V(0);
    weak = weak || (spent && pivot.size < pivot.of(bounds, j));
    if (j + 1 == rest.rows || !any(spent)) continue;
    const Matrix<V> gain = eliminate(j, pivot, spent, rest, gathered, arena);
    each_entry(bounds, [&](int i, int k) { bounds(i, k) += i > j ? abs(gain[i]) * bounds(j, k) : V(0); });
  }
  return weak;
}

// Brings the directions to echelon form in the state's rows, from `first` on, and takes them out of the root `body`.
// Marks each direction's row in `pivots`, which is zero before. Returns whether that changed the root.
template <class V>
JPLG_NOINLINE bool rebase(const Matrix<V> directions, const Matrix<V> body, int first, const Mask<V> where,
                          const Matrix<V> pivots, Real gathered, V& volume) {
  const int n = pivots.rows;
  bool changed = false;
  for (int k = 0; k < directions.cols; ++k) {
    const Matrix<V> column = directions.col(k);
    const Choice<V> pivot(column.some_rows(first, n).t(), 0);
    const Mask<V> active = where && pivot.size > V(0);
    if (!any(active)) continue;
    for (int i = 0; i < n; ++i) pivots(i, k) = select(active && pivot.column == V(static_cast<Real>(i)), V(1), V(0));
    const auto in_row = [&](const Matrix<V>& matrix, int j) {
      return select(active, pivot.of(matrix.some_rows(first, n).t(), j), V(0));
    };
    const V divisor = select(active, in_row(directions, k), V(1));
    if (any(divisor != V(1))) {
      for (int i = 0; i < column.rows; ++i) column[i] = column[i] / divisor;
      volume += logarithm(abs(divisor));
    }
    for (int j = 0; j < directions.cols; ++j) {
      if (j != k) subtract(directions.col(j), in_row(directions, j), column, gathered);
    }
    for (int j = 0; j < body.cols; ++j) {
      const V factor = in_row(body, j);
      if (!any(factor != V(0))) continue;
      for (int i = 0; i < body.rows; i += kPackRows<V>) as<Pack<V>>(body(i, j)) -= as<Pack<V>>(column[i]) * factor;
      changed = true;
    }
  }
  return changed;
}

// The plane rotations that add a step's whitened readings to the information, one column for each reading.
template <class V>
struct Rotations {
  Matrix<V> cosines, sines;

  // Takes the information's sums along, and leaves in `residual` what the estimate of d does not explain.
  template <class W>
  JPLG_INLINE void turn(W* sums, W* residual) const {
    for (int j = 0; j < cosines.cols; ++j) {
      for (int k = 0; k < cosines.rows; ++k) {
        const W sum = sums[k];
        sums[k] = cosines(k, j) * sum + sines(k, j) * residual[j];
        residual[j] = cosines(k, j) * residual[j] - sines(k, j) * sum;
      }
    }
  }

  // Whether reading `j` is the first to see some direction, and so has no residual.
  [[nodiscard]] Mask<V> opens(int j) const {
    Mask<V> found = false;
    for (int k = 0; k < cosines.rows; ++k) found = found || cosines(k, j) == V(0);
    return found;
  }
};

// Adds the rows of `design`, whose rounding errors are up to `zero`, to the information; and what that does to the
// log density to `log_scale`.
template <class V>
JPLG_NOINLINE Rotations<V> inform(const Matrix<V> information, const Matrix<V> design, const Matrix<V> zero,
                                  Real gathered, V& log_scale, Arena& arena) {
  const int q = information.rows;
  const Rotations<V> found{arena.matrix<V>(q, design.rows), arena.matrix<V>(q, design.rows)};
  const Scope scope(arena);
  V* row = arena.take<V>(q);
  V* terms = arena.take<V>(q);
  V* sizes = arena.take<V>(q);  // Rotations mix the entries of a row, and so their rounding.
  LogProduct<V> widening;
  for (int j = 0; j < design.rows; ++j) {
    for (int k = 0; k < q; ++k) {
      terms[k] = abs(row[k] = design(j, k));
      sizes[k] = largest_in_row(information, k);
    }
    for (int k = 0; k < q; ++k) {
      const V pivot = information(k, k);
      const Mask<V> empty = pivot == V(0);
      const V entry = select(empty && abs(row[k]) <= max(terms[k] * V(gathered), zero(j, k)), V(0), row[k]);
      const V larger = max(pivot, abs(entry));
      const Mask<V> turns = entry != V(0);
      const V length = larger * sqrt((pivot / larger) * (pivot / larger) + (entry / larger) * (entry / larger));
      const V cosine = found.cosines(k, j) = select(turns, pivot / length, V(1));
      const V sine = found.sines(k, j) = select(turns, entry / length, V(0));
      // Integrating over a direction that is new takes the place of one reading's density.
      widening.times(select(turns, select(empty, length * V(0.3989422804014327), length / pivot), V(1)));
      information(k, k) = select(turns, length, pivot);
      for (int i = k + 1; i < q; ++i) {
        const V old = information(i, k);
        information(i, k) = cosine * old + sine * row[i];
        row[i] = cosine * row[i] - sine * old;
        terms[i] += abs(sine) * sizes[i];
      }
    }
  }
  log_scale -= widening.value();
  return found;
}

// A root of the covariance of d, with zeros for the coordinates that no reading has seen.
template <class V>
JPLG_NOINLINE Matrix<V> inverse_root(const Matrix<V> information, Arena& arena) {
  const int q = information.rows;
  auto* opened = arena.take<Mask<V>>(q);
  for (int k = 0; k < q; ++k) opened[k] = information(k, k) != V(0);
  const Matrix<V> inverse = arena.zeros<V>(q, q);
  invert_lower(inverse, information, opened);
  return arena.copy_of(inverse.t());
}

// The mean of d.
template <class C, class V>
Matrix<V> estimate(const Matrix<C> information, const Matrix<V> sums, Arena& arena) {
  const Matrix<V> found = arena.zeros<V>(sums.rows, 1);
  multiply(found, inverse_root(information, arena), sums);
  return found;
}

// The same spread with the uncertainty of d in the root, and only the unseen directions left.
template <class V>
JPLG_NOINLINE Spread<V> with_estimate(const Spread<V>& spread, Arena& arena) {
  const Matrix<V>& information = spread.information;
  const Matrix<V> root = arena.zeros<V>(spread.root.rows, spread.root.cols + information.cols);
  const Matrix<V> added = root.some_cols(spread.root.cols, information.cols);
  const Matrix<V> rest = arena.copy_of(spread.directions);
  copy(root.some_cols(0, spread.root.cols), spread.root);
  for (int k = 0; k < information.cols; ++k) {
    const Mask<V> opened = information(k, k) != V(0);
    const V size = largest_in_row(information, k);
    for (int i = 0; i < rest.rows; ++i) {
      V terms = abs(rest(i, k));
      for (int j = 0; j < k; ++j) {
        rest(i, k) -= added(i, j) * information(k, j);
        terms += abs(added(i, j)) * size;
      }
      added(i, k) = select(opened, rest(i, k) / information(k, k), V(0));
      rest(i, k) = select(opened, V(0), without_rounding(rest(i, k), terms, kOfReals.gathered));
    }
  }
  return {root, rest, {}};
}

}  // namespace jplg::JPLG_BUILD
