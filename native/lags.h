// What each step costs a belief with a lag. jplg/inference/readings.py and replay.py explain the tables, and define
// the answers.
#pragma once

#include "halves.h"
#include "rounding.h"

namespace jplg::JPLG_BUILD {

// Views of the table [H, R, y, seen].
template <class V>
struct Readings {
  explicit Readings(const Matrix<V> table)
      : H(table.some_cols(0, table.cols - table.rows - 2)),
        R(table.some_cols(H.cols, table.rows)),
        y(table.col(table.cols - 2)),
        seen(table.col(table.cols - 1)) {}

  [[nodiscard]] Mask<V> any_seen(int rows) const {
    Mask<V> found = false;
    for (int i = 0; i < rows; ++i) found = found || seen(i, 0) != V(0);
    return found;
  }

  // Copies the last rows of another into its own, from `row` on.
  void put(int row, const Readings& from, int count, const Mask<V>& where) const {
    const int skip = from.H.rows - count;
    const auto set = [&](V& entry, const V& value) { entry = select(where, value, entry); };
    for (int i = 0; i < count; ++i) {
      for (int j = 0; j < H.cols; ++j) set(H(row + i, j), from.H(skip + i, j));
      for (int j = 0; j < count; ++j) set(R(row + i, row + j), from.R(skip + i, skip + j));
      set(y(row + i, 0), from.y(skip + i, 0));
      set(seen(row + i, 0), from.seen(skip + i, 0));
    }
  }

  Matrix<V> H, R, y, seen;
};

template <class V>
Matrix<V> root_of(const Matrix<V> cov, Arena& arena) {
  const Matrix<V> root = arena.matrix<V>(cov.rows, cov.rows);
  semidefinite_root(root, copied(cov, arena), arena);
  return root;
}

// As `without_rounding` in jplg/core/diffuse.py.
template <class V>
V unless_rounding(const V& result, const V& terms) {
  return select(abs(result) <= V(kOfReals.gathered) * terms, V(0), result);
}

// Swaps the next pivot into row `place`. Each row is [H, the elimination so far, whether it is noiseless].
template <class V, class Free>
void swap_pivot(const Matrix<V> rows, int n, int place, Free is_free) {
  V largest = -1;
  V chosen = static_cast<Real>(place);
  Mask<V> found_noiseless = false;
  for (int i = 0; i < rows.rows; ++i) {
    if (!is_free(i)) continue;
    const V size = largest_in_row(rows.some_cols(0, n), i);
    const Mask<V> noiseless = rows(i, rows.cols - 1) != V(0) && size > V(0);
    const Mask<V> better = (noiseless && !found_noiseless) || (size > largest && (noiseless || !found_noiseless));
    largest = select(better, size, largest);
    chosen = select(better, V(static_cast<Real>(i)), chosen);
    found_noiseless = found_noiseless || noiseless;
  }
  for (int i = 0; i < rows.rows; ++i) {
    const Mask<V> swaps = chosen == V(static_cast<Real>(i));
    if (!any(swaps)) continue;
    for (int j = 0; j < rows.cols; ++j) {
      const V own = rows(i, j);
      rows(i, j) = select(swaps, rows(place, j), own);
      rows(place, j) = select(swaps, own, rows(place, j));
    }
  }
}

// As `_elimination` in readings.py.
template <class V>
Matrix<V> elimination(const Readings<V>& all, Arena& arena) {
  const int count = all.H.rows;
  const int n = all.H.cols;
  const Matrix<V> rows = arena.zeros<V>(count, n + count + 1);
  for (int i = 0; i < count; ++i) {
    rows(i, n + i) = V(1) / sqrt(select(all.R(i, i) > V(0), all.R(i, i), V(1)));
    rows(i, n + count) = select(all.R(i, i) > V(0), V(0), V(1));
    for (int j = 0; j < n; ++j) rows(i, j) = rows(i, n + i) * all.H(i, j);
  }
  for (int place = count - n; place < count; ++place) {
    const auto is_free = [&](int i) { return i < count - n || i >= place; };
    swap_pivot(rows, n, place, is_free);
    for (int i = 0; i < count; ++i) {
      if (i == place || !is_free(i)) continue;
      V largest = 0;
      V multiple = 0;
      for (int j = 0; j < n; ++j) {
        multiple = select(abs(rows(place, j)) > largest, rows(i, j) / rows(place, j), multiple);
        largest = max(largest, abs(rows(place, j)));
      }
      for (int j = 0; j < n + count; ++j) {
        const V part = multiple * rows(place, j);
        rows(i, j) = unless_rounding<V>(rows(i, j) - part, abs(rows(i, j)) + abs(part));
      }
    }
  }
  return copied(rows.some_cols(n, count), arena);
}

// As `_compressed` there, into the last rows of a table of zeros.
template <class V>
void compress(const Readings<V>& out, const Readings<V>& all, const Matrix<V> matrix, Arena& arena) {
  const int n = all.H.cols;
  const int k = all.H.rows - n;
  const int first = out.H.rows - n - 1;
  auto* seen = arena.take<Mask<V>>(k);
  std::fill_n(seen, k, Mask<V>(true));
  const Matrix<V> noise = times(matrix, root_of(all.R, arena), arena);
  const Rotated<V> found = rotate_step(noise, k + n, arena.zeros<V>(k, k), seen, k, false, arena);
  const Matrix<V> y = times(matrix, all.y, arena);
  const Matrix<V> explained = times(found.gain, times(found.whitener, y.some_rows(0, k), arena), arena);
  each_entry(out.H.some_rows(first, n), [&](int i, int j) {
    V sum = 0;
    V terms = 0;
    for (int r = 0; r < all.H.rows; ++r) {
      sum += matrix(k + i, r) * all.H(r, j);
      terms += abs(matrix(k + i, r) * all.H(r, j));
    }
    out.H(first + i, j) = unless_rounding(sum, terms);
  });
  for (int i = 0; i < out.H.rows; ++i) {
    out.R(i, i) = 1;
    out.seen(i, 0) = i < first ? 0 : 1;
  }
  place(out.R.some_cols(first, n), first, times(copied(found.root, arena), found.root.t(), arena));
  for (int i = 0; i <= n; ++i) out.y(first + i, 0) = i < n ? y[k + i] - explained[i] : V(1);
}

// As `joined` there. Gives the table and the elimination.
template <class V>
std::pair<Matrix<V>, Matrix<V>> joined(const Matrix<V> held, const Readings<V>& fresh, Arena& arena) {
  const int rows = held.rows;
  const int more = fresh.H.rows;
  const Readings<V> all(arena.zeros<V>(rows + more, held.cols + more));
  all.put(0, Readings<V>(held), rows, true);
  all.put(rows, fresh, more, true);
  const Mask<V> some = fresh.any_seen(more);
  const Mask<V> full = some && all.any_seen(more);
  Readings<V>(held).put(0, all, rows, some);
  if (!any(full)) return {held, arena.zeros<V>(rows + more, rows + more)};
  const Matrix<V> matrix = elimination(all, arena);
  const Readings<V> compressed(arena.zeros<V>(rows, held.cols));
  compress(compressed, all, matrix, arena);
  Readings<V>(held).put(0, compressed, rows, full);
  return {held, matrix};
}

// As `after_step` in replay.py, in place.
template <class V>
void replay(const Matrix<V> start, const Readings<V>& readings, const Matrix<V> transition, Arena& arena) {
  const int n = start.rows;
  const Matrix<V> mean = start.col(2 * n);
  Matrix<V> root = start.some_cols(0, n);
  int first = 0;
  while (first < readings.H.rows && !any(readings.seen(first, 0) != V(0))) ++first;
  if (const int m = readings.H.rows - first; m > 0) {
    auto* seen = arena.take<Mask<V>>(m);
    for (int i = 0; i < m; ++i) seen[i] = readings.seen(first + i, 0) != V(0);
    const Matrix<V> H = copied(readings.H.some_rows(first, m), arena);
    const Matrix<V> innovation = copied(readings.y.some_rows(first, m), arena);
    const Matrix<V> noise = root_of(readings.R.some_rows(first, m).some_cols(first, m), arena);
    const Matrix<V> body = arena.zeros<V>(m + n, n);
    multiply(innovation, H, mean, Into::kSubtract);
    multiply(body.some_rows(0, m), H, root);
    place(body, m, root);
    const Rotated<V> found = rotate_step(body, m + n, noise, seen, m, false, arena);
    multiply(mean, found.gain, times(found.whitener, innovation, arena), Into::kAdd);
    root = found.root;
  }
  const Matrix<V> A = transition.some_cols(0, n);
  const Matrix<V> noise = root_of(transition.some_cols(n, n), arena);
  copy(start.some_cols(0, n), rotated<V>(noise, times(A, root, arena), nullptr, 0, arena));
  for (int i = 0; i < n; ++i) mean[i] -= transition(i, 2 * n);
  multiply(transition.col(2 * n + 1), A, mean, Into::kAdd);
  copy(mean, transition.col(2 * n + 1));
}

}  // namespace jplg::JPLG_BUILD
