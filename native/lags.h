// What each step costs a belief with a lag. jplg/inference/readings.py and replay.py explain the tables, and define
// the answers.
#pragma once

#include "halves.h"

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

// As `_rotation` in readings.py.
template <class V>
Matrix<V> rotation_of(const Readings<V>& all, Arena& arena) {
  const int rows = all.H.rows;
  const int n = all.H.cols;
  const Matrix<V> largest = arena.zeros<V>(n, 1);
  each_entry(all.H, [&](int i, int j) {
    largest[j] = max(largest[j], select(all.R(i, i) > V(0), abs(all.H(i, j)) / sqrt(all.R(i, i)), V(0)));
  });
  const Matrix<V> work = arena.zeros<V>(n + rows, rows);
  for (int i = 0; i < rows; ++i) {
    V share = 0;
    for (int j = 0; j < n; ++j) share = max(share, select(largest[j] > V(0), abs(all.H(i, j)) / largest[j], V(0)));
    work(n + i, i) = V(1) / select(all.R(i, i) > V(0), sqrt(all.R(i, i)), select(share > V(0), share, V(1)));
    for (int j = 0; j < n; ++j) work(j, i) = work(n + i, i) * all.H(i, j);
  }
  V* row = arena.take<V>(rows);
  for (int j = 0; j < n; ++j) {
    const V sign = select(work(j, j) < V(0), V(-1), V(1));
    for (int i = 0; i < work.rows; ++i) work(i, j) = sign * work(i, j);
    reflect<V>({&work(0, j), &work(0, j), work.some_cols(j + 1, rows - j - 1), j, true}, row);
  }
  const Matrix<V> rotation = arena.zeros<V>(rows, rows);
  each_entry(rotation, [&](int i, int j) { rotation(i, j) = work(n + j, rows - 1 - i); });
  return rotation;
}

// As `_compressed` there, into the last rows of a table of zeros.
template <class V>
void compress(const Readings<V>& out, const Readings<V>& all, const Matrix<V> rotation, Arena& arena) {
  const int n = all.H.cols;
  const int k = all.H.rows - n;
  const int first = out.H.rows - n - 1;
  auto* seen = arena.take<Mask<V>>(k);
  std::fill_n(seen, k, Mask<V>(true));
  const Matrix<V> noise = times(rotation, root_of(all.R, arena), arena);
  const Rotated<V> found = rotate_step(noise, k + n, arena.zeros<V>(k, k), seen, k, false, arena);
  const Matrix<V> y = times(rotation, all.y, arena);
  const Matrix<V> explained = times(found.gain, times(found.whitener, y.some_rows(0, k), arena), arena);
  place(out.H, first, times(copied(rotation.some_rows(k, n), arena), all.H, arena));
  for (int i = 0; i < out.H.rows; ++i) {
    out.R(i, i) = 1;
    out.seen(i, 0) = i < first ? 0 : 1;
  }
  place(out.R.some_cols(first, n), first, times(copied(found.root, arena), found.root.t(), arena));
  for (int i = 0; i <= n; ++i) out.y(first + i, 0) = i < n ? y[k + i] - explained[i] : V(1);
}

// As `joined` there. Gives the table and the rotation.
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
  const Matrix<V> rotation = rotation_of(all, arena);
  const Readings<V> compressed(arena.zeros<V>(rows, held.cols));
  compress(compressed, all, rotation, arena);
  Readings<V>(held).put(0, compressed, rows, full);
  return {held, rotation};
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
