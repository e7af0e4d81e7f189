// Triangular factors: by reflections, by plane rotations, and of a covariance that may be singular.
#pragma once

#include <array>

#include "rounding.h"
#include "sizes.h"

namespace jplg::JPLG_BUILD {

// Below this variance some squares have underflowed, and a rotation would not be orthogonal.
constexpr Real kSmallestVariance = std::numeric_limits<Real>::min() / kEpsilon;

// One step of turning [head, body] into [lower, 0]: it moves row `pivot` of `body` into one column.
// Rows above the pivot are left with meaningless numbers in `body`, and with zeros in `lower`.
template <class V>
struct Pivot {
  V* lower;
  V* head;
  Matrix<V> body;
  int row;
  Mask<V> active;  // Where it is not, `body` stays as it is and `lower` is zero.
};

// The rows of a pack from the pivot on. In lanes no loop reaches a row above it.
JPLG_INLINE Lanes from_row(const Lanes& pack, int /*first*/) { return pack; }
JPLG_INLINE Register from_row(const Register& pack, int first) {
  RegisterBits index;
  JPLG_UNROLL for (int i = 0; i < kRegisterWidth; ++i) index[i] = i;
  return select(index >= first, pack, Register{});
}

// Calls `tile(packs, first_row)` on the packs below the pivot, several at a time.
template <class V, class Tile>
JPLG_INLINE void packs_below(const Pivot<V>& pivot, Tile tile) {
  constexpr int kStep = kPackRows<V>;
  const int rows = pivot.body.rows;
  int i = kInLanes<V> ? pivot.row + 1 : pivot.row / kStep * kStep;
  for (; i + 3 * kStep < rows; i += 4 * kStep) tile(Constant<4>(), i);
  if (i + 2 * kStep < rows) return tile(Constant<3>(), i);
  if (i + kStep < rows) return tile(Constant<2>(), i);
  if (i < rows) tile(Constant<1>(), i);
}

// The factors of a Householder reflection, for a row with this variance and this entry in the head.
template <class V>
struct Reflection {
  Reflection() = default;
  JPLG_INLINE Reflection(const V& variance, const V& head, const Mask<V>& active) {
    const Mask<V> live = active && !(variance < V(kSmallestVariance));
    const V deviation = sqrt(variance);
    weight = select(live, V(1) / (variance + deviation * head), V(0));
    inverse = weight * (deviation + head);
    kept = select(live, head * inverse, select(active, V(1), V(0)));
    diagonal = select(live, deviation, select(active, head, V(0)));
  }

  V weight, inverse, kept, diagonal;
};

// `reflect` for a body so narrow that its pivot row stays in registers.
template <int kCols, class V>
JPLG_INLINE void reflect_narrow(const Pivot<V>& pivot) {
  using P = Pack<V>;
  constexpr int kStep = kPackRows<V>;
  const Matrix<V> body = pivot.body;
  const int j = pivot.row;
  V* head = pivot.head;
  V* lower = pivot.lower;
  std::array<V, kCols> row;
  std::array<V, 2> squares{head[j] * head[j], V(0)};
  JPLG_UNROLL for (int k = 0; k < kCols; ++k) {
    row[k] = body.data[j + k * body.across];
    squares[(k + 1) % 2] += row[k] * row[k];
  }
  const Reflection<V> by(squares[0] + squares[1], head[j], pivot.active);
  for (int i = kInLanes<V> ? j + 1 : j / kStep * kStep; i < body.rows; i += kStep) {
    V* entry = body.data + i;
    P product = as<P>(*entry) * row[0];
    JPLG_UNROLL for (int k = 1; k < kCols; ++k) product += as<P>(entry[k * body.across]) * row[k];
    const P old = as<P>(head[i]);
    as<P>(lower[i]) = from_row(product * by.inverse + old * by.kept, j - i);
    product = product * by.weight + old * by.inverse;
    JPLG_UNROLL for (int k = 0; k < kCols; ++k) as<P>(entry[k * body.across]) -= product * row[k];
  }
  if constexpr (kInLanes<V>) lower[j] = by.diagonal;
}

// By a Householder reflection. `row` has room for a row of the body.
template <class V>
JPLG_INLINE void reflect_wide(const Pivot<V> pivot, V* __restrict row) {
  using P = Pack<V>;
  constexpr int kStep = kPackRows<V>;
  const int width = pivot.body.cols;
  const std::ptrdiff_t across = pivot.body.across;
  const V head = pivot.head[pivot.row];
  V variance = head * head;
  V other = 0;
  for (int k = 0; k < width; ++k) {
    const V entry = pivot.body.data[pivot.row + k * across];
    row[k] = entry;
    const V sum = variance + entry * entry;
    variance = other;
    other = sum;
  }
  const Reflection<V> by(variance + other, head, pivot.active);

  packs_below(pivot, [&](auto packs, int i) JPLG_INLINED {
    constexpr int kCount = decltype(packs)::value;
    P products[kCount] = {};  // NOLINT(modernize-avoid-c-arrays)
    V* entry = pivot.body.data + i;
    for (int k = 0; k < width; ++k, entry += across) {
      JPLG_UNROLL for (int r = 0; r < kCount; ++r) products[r] += as<P>(entry[r * kStep]) * row[k];
    }
    JPLG_UNROLL for (int r = 0; r < kCount; ++r) {
      const P old = as<P>(pivot.head[i + r * kStep]);
      const P moved = products[r] * by.inverse + old * by.kept;
      as<P>(pivot.lower[i + r * kStep]) = r == 0 ? from_row(moved, pivot.row - i) : moved;
      products[r] = products[r] * by.weight + old * by.inverse;
    }
    entry = pivot.body.data + i;
    for (int k = 0; k < width; ++k, entry += across) {
      const V factor = row[k];
      JPLG_UNROLL for (int r = 0; r < kCount; ++r) as<P>(entry[r * kStep]) -= products[r] * factor;
    }
  });
  if constexpr (kInLanes<V>) pivot.lower[pivot.row] = by.diagonal;
}

template <class V>
JPLG_NOINLINE void reflect(Pivot<V> pivot, V* row) {
  // The noise of later missing readings is in the last columns, and has not reached this row.
  while (kInLanes<V> && pivot.body.cols > 8 && !any(pivot.body(pivot.row, pivot.body.cols - 1) != V(0)))
    --pivot.body.cols;
  const auto narrow = [&](auto cols) JPLG_INLINED { reflect_narrow<decltype(cols)::value>(pivot); };
  if (!with_small<kInLanes<V> ? 8 : 4>(pivot.body.cols, narrow)) reflect_wide(pivot, row);
}

// The reflections whose pivots lie in the first pack of one trajectory's rows. They are found on that pack alone,
// and reach the other rows by two matrix products, which read the body once for all of them.
JPLG_NOINLINE inline void reflect_pack(const Matrix<Real> lower, const Matrix<Real> head, const Matrix<Real> body,
                                       const bool* active, Arena& scratch) {
  const int count = lower.cols;
  std::array<Reflection<Real>, kRegisterWidth> by;
  std::array<Register, kRegisterWidth> overlaps;  // Of each pivot row with the earlier ones.
  for (int j = 0; j < count; ++j) {
    std::array<Register, 4> sums{};
    Real* column = body.data;
    int k = 0;
    for (; k + 4 <= body.cols; k += 4) {
      JPLG_UNROLL for (int c = 0; c < 4; ++c, column += body.across) sums[c] += as<Register>(*column) * column[j];
    }
    for (; k < body.cols; ++k, column += body.across) sums[0] += as<Register>(*column) * column[j];
    const Register product = overlaps[j] = (sums[1] + sums[2]) + (sums[3] + sums[0]);
    const Reflection<Real> own(product[j] + head(j, j) * head(j, j), head(j, j), active == nullptr || active[j]);
    by[j] = own;
    const Register old = as<Register>(head(0, j));
    as<Register>(lower(0, j)) = from_row(product * own.inverse + old * own.kept, j);
    if (j + 1 == std::min(kRegisterWidth, body.rows)) break;
    // The pivot row is left as it is: it is the reflection's vector.
    const Register share = from_row(product * own.weight + old * own.inverse, j + 1);
    for (k = 0, column = body.data; k < body.cols; ++k, column += body.across)
      as<Register>(*column) -= share * column[j];
  }
  if (body.rows <= kRegisterWidth) return;

  const Scope scope(scratch);
  const Matrix<Real> vectors = body.some_rows(0, count);
  const Matrix<Real> rest = body.some_rows(kRegisterWidth, body.rows - kRegisterWidth);
  const Matrix<Real> shares = scratch.matrix<Real>(rest.rows, count);
  multiply(shares, rest, vectors.t());
  for (int j = 0; j < count; ++j) {
    for (int i = 0; i < rest.rows; i += kRegisterWidth) {
      Register product = as<Register>(shares(i, j));
      for (int k = 0; k < j; ++k) product -= as<Register>(shares(i, k)) * overlaps[j][k];
      const Register old = as<Register>(head(kRegisterWidth + i, j));
      as<Register>(lower(kRegisterWidth + i, j)) = product * by[j].inverse + old * by[j].kept;
      as<Register>(shares(i, j)) = product * by[j].weight + old * by[j].inverse;
    }
  }
  multiply(rest, shares, vectors, Into::kSubtract);
}

// Turns [head, body] into [lower, 0] in as many rows as `lower` has columns. With no `active`, all of them are.
template <class V>
JPLG_INLINE void reflect_rows(const Matrix<V>& lower, const Matrix<V>& head, const Matrix<V>& body,
                              const Mask<V>* active, V* row, Arena& scratch) {
  int j = 0;
  if constexpr (!kInLanes<V>) {
    for (; body.cols > 4 && j + 1 < lower.cols; j += kRegisterWidth) {
      const int count = std::min(kRegisterWidth, lower.cols - j);
      const int rows = body.rows - j;
      reflect_pack(lower.some_rows(j, rows).some_cols(j, count), head.some_rows(j, rows).some_cols(j, count),
                   body.some_rows(j, rows), active == nullptr ? nullptr : active + j, scratch);
    }
  }
  for (; j < lower.cols; ++j) {
    const Mask<V> wanted = active == nullptr ? Mask<V>(true) : active[j];
    if (any(wanted)) {
      reflect<V>({&lower(0, j), &head(0, j), body, j, wanted}, row);
    } else {
      clear(lower.col(j));
    }
  }
}

// Some columns of the triangular root of `rows`, from `first` on, by modified Gram-Schmidt. That is a reflection into
// an empty head, so the next row need not wait for a square root. The rows end in a lower triangle, which is the noise.
template <class V>
JPLG_INLINE void orthogonalize(const Small<V> lower, const Small<V> rows, int first, const Mask<V>* active) {
  Unrolled::each(0, lower.cols, [&](int column) JPLG_INLINED {
    const int j = first + column;
    const int width = rows.cols - rows.rows + j + 1;
    const auto product = [&](int i) JPLG_INLINED {
      std::array<V, 2> sums{V(-Real{0}), V(-Real{0})};
      Unrolled::each(0, width, [&](int k) JPLG_INLINED { sums[width > 4 ? k % 2 : 0] += rows(i, k) * rows(j, k); });
      return sums[0] + sums[1];
    };
    const V variance = product(j);
    const Mask<V> wanted = active == nullptr ? Mask<V>(true) : active[column];
    const Mask<V> live = wanted && !(variance < V(kSmallestVariance));
    const V weight = select(live, V(1) / variance, V(0));
    const V deviation = lower(column, column) = select(live, sqrt(variance), select(wanted, rows(j, width - 1), V(0)));
    Unrolled::each(j + 1, rows.rows, [&](int i) JPLG_INLINED {
      const V share = product(i) * weight;
      Unrolled::each(0, width, [&](int k) JPLG_INLINED { rows(i, k) -= share * rows(j, k); });
      lower(i - first, column) = share * deviation;
    });
  });
}

// By rotating neighbouring columns, from the right. That widens each later row by one entry at most, where a
// reflection would fill it. `turns` has room for two rows of the body. Returns whether the body's first
// column has been emptied, as it is when the head has nothing to put there.
template <class V>
JPLG_NOINLINE bool rotate(const Pivot<V> pivot, bool empty_head, V* __restrict turns) {
  using P = Pack<V>;
  constexpr int kStep = kPackRows<V>;
  const Matrix<V>& body = pivot.body;
  int width = body.cols;
  while (width > 0 && !any(body(pivot.row, width - 1) != V(0))) --width;
  const auto entry_at = [&](int k) { return k < 0 ? pivot.head[pivot.row] : body(pivot.row, k); };
  V length = select(pivot.active, entry_at(width - 1), V(0));
  V variance = length * length;
  for (int k = width - 1; k >= 0; --k) {
    const V entry = select(pivot.active, entry_at(k - 1), V(0));
    variance += entry * entry;
    const Mask<V> live = !(variance < V(kSmallestVariance));
    const V longer = sqrt(variance);
    const V inverse = V(1) / longer;
    turns[2 * k] = select(live, entry * inverse, V(1));
    turns[2 * k + 1] = select(live, length * inverse, V(0));
    length = select(live, longer, entry);
  }
  const V kept = select(pivot.active, V(1), V(0));

  packs_below(pivot, [&](auto packs, int i) JPLG_INLINED {
    constexpr int kCount = decltype(packs)::value;
    const auto column = [&](int k) { return k < 0 ? pivot.head + i : body.data + i + k * body.across; };
    P carried[kCount];  // NOLINT(modernize-avoid-c-arrays)
    V* right = column(width - 1);
    JPLG_UNROLL for (int r = 0; r < kCount; ++r) carried[r] = as<P>(right[r * kStep]);
    for (int k = width - 1; k >= 0; --k) {
      V* left = column(k - 1);
      const V cosine = turns[2 * k];
      const V sine = turns[2 * k + 1];
      JPLG_UNROLL for (int r = 0; r < kCount; ++r) {
        const P old = as<P>(left[r * kStep]);
        as<P>(right[r * kStep]) = carried[r] * cosine - old * sine;
        carried[r] = old * cosine + carried[r] * sine;
      }
      right = left;
    }
    JPLG_UNROLL for (int r = 0; r < kCount; ++r) {
      const P moved = carried[r] * kept;
      as<P>(pivot.lower[i + r * kStep]) = r == 0 ? from_row(moved, pivot.row - i) : moved;
    }
  });
  if constexpr (kInLanes<V>) pivot.lower[pivot.row] = length;
  return empty_head && width > 0 && all(!(variance < V(kSmallestVariance)));
}

// The lower-triangular `out` with the same out outᵀ as `root`, which is overwritten.
template <class V>
JPLG_NOINLINE void triangularize(const Matrix<V> out, const Matrix<V> root, Arena& arena) {
  const Scope scope(arena);
  const Matrix<V> zeros{arena.zeros<V>(root.rows, 1).data, root.rows, root.rows, 1, 0};
  clear(out);
  reflect_rows<V>(out, zeros, root, nullptr, arena.take<V>(root.cols), arena);
}

// The same, but a row that depends on earlier ones gets a pivot of exactly zero: that marks a noiseless sensor.
template <class V>
void lower_root(const Matrix<V> out, const Matrix<V> root, Arena& arena) {
  triangularize(out, root, arena);
  const V rounding = static_cast<Real>(4 * out.rows) * kEpsilon;
  for (int i = 0; i < out.rows; ++i)
    out(i, i) = select(out(i, i) <= rounding * largest_in_row(out, i), V(0), out(i, i));
}

// Factors `cov`, which is overwritten, and says whether it was symmetric positive semidefinite. This is
// Cholesky with pivoting on the correlation matrix, so that units do not matter.
template <class V>
JPLG_NOINLINE Mask<V> semidefinite_root(const Matrix<V> out, const Matrix<V> cov, Arena& arena,
                                        const Rounding& given = kOfReals) {
  const Scope scope(arena);
  const int size = cov.rows;
  const Matrix<V> scale = arena.zeros<V>(size, 1);
  const Matrix<V> inverse = arena.zeros<V>(size, 1);
  for (int i = 0; i < size; ++i) {
    scale[i] = sqrt(max(cov(i, i), V(0)));
    inverse[i] = select(scale[i] > V(0), V(1) / scale[i], V(0));
  }
  Mask<V> valid = true;
  Mask<V> diagonal = true;
  each_entry(cov, [&](int i, int j) {
    const Mask<V> zero = cov(i, j) == V(0);
    valid = valid && is_finite(cov(i, j)) && (zero || (scale[i] > V(0) && scale[j] > V(0)));
    diagonal = diagonal && (zero || Mask<V>(i == j));
    cov(i, j) = cov(i, j) * inverse[i] * inverse[j];
  });
  if (all(diagonal)) {
    clear(out);
    for (int i = 0; i < size; ++i) out(i, i) = select(valid, scale[i], V(0));
    return valid;
  }
  const V rounding = static_cast<Real>(size) * kEpsilon;
  const Matrix<V> columns = arena.matrix<V>(size, size);
  const Matrix<V> chosen = inverse;
  for (int j = 0; j < size; ++j) {
    V largest = rounding;
    V best = -1;
    for (int i = 0; i < size; ++i) {
      best = select(cov(i, i) > largest, V(static_cast<Real>(i)), best);
      largest = max(largest, cov(i, i));
    }
    const V factor = V(1) / sqrt(largest);
    for (int i = 0; i < size; ++i) chosen[i] = select(best == V(static_cast<Real>(i)), factor, V(0));
    const Matrix<V> column = columns.col(j);
    multiply(column, cov, chosen);
    for (int i = 0; i < size; ++i) {
      // An entry beyond its row's remaining deviation is rounding noise divided by a small pivot.
      const V bound = sqrt(max(cov(i, i), V(0)) + rounding);
      column[i] = min(max(column[i], -bound), bound);
    }
    multiply(cov, column, column.t(), Into::kSubtract);
  }
  each_entry(cov, [&](int i, int j) { valid = valid && abs(cov(i, j)) <= V(given.indefinite); });
  lower_root(out, columns, arena);
  each_entry(out, [&](int i, int j) { out(i, j) = select(valid, out(i, j) * scale[i], V(0)); });
  return valid;
}

// The inverse of the active rows and columns of a lower triangle, and zero elsewhere.
template <class S = Sizes<>, class V>
JPLG_INLINE void invert_lower(const typename S::template View<V> out, const Matrix<V> lower, const Mask<V>* active) {
  clear(out);
  S::each(0, out.rows, [&](int later) JPLG_INLINED {
    const int j = out.rows - later - 1;
    const V reciprocal = select(active[j], V(1) / lower(j, j), V(0));
    const int first = (j + 1) / kPackRows<V> * kPackRows<V>;
    if (later > 0) {
      apply(&out(first, j), out.some_rows(first, out.rows - first).some_cols(j + 1, later), &lower(j + 1, j));
      S::each(j + 1, out.rows, [&](int i) JPLG_INLINED { out(i, j) = -reciprocal * out(i, j); });
    }
    out(j, j) = reciprocal;
  });
}

// Adds to a derivative by a covariance that which comes through its Cholesky factor, and spoils `by_factor`.
template <class V>
JPLG_NOINLINE Matrix<V> with_by_factor(const Matrix<V> by_cov, const Matrix<V> by_factor, const Matrix<V> root,
                                       const Matrix<V> inverse, Arena& arena) {
  const Matrix<V> upper = times(root.t(), by_factor, arena);
  each_entry(upper, [&](int i, int j) { upper(i, j) = upper(i, j) * V(i < j ? 1 : i == j ? 0.5 : 0); });
  multiply(by_factor, inverse.t(), upper, Into::kSubtract);
  multiply(by_cov, by_factor, inverse, Into::kAdd);
  return symmetrized(by_cov);
}

// The derivative by a covariance, from that by its Cholesky factor along the columns that are `resolved`, and from
// that by its slack along the others.
template <class V>
JPLG_NOINLINE Matrix<V> by_covariance(const Matrix<V> root, const Mask<V>* resolved, const Matrix<V> by_root,
                                      const Matrix<V> by_slack, Arena& arena) {
  const int n = root.rows;
  const Matrix<V> inverse = arena.matrix<V>(n, n);
  invert_lower(inverse, copied(root, arena), resolved);
  const Matrix<V> out = arena.zeros<V>(n, n);
  if (!std::all_of(resolved, resolved + n, [](const Mask<V>& mask) { return all(mask); })) {
    const Matrix<V> rest = times(root, inverse, arena);
    each_entry(rest, [&](int i, int j) { rest(i, j) = select(resolved[i], V(0), V(i == j ? 1 : 0) - rest(i, j)); });
    copy(out, sandwich(rest, by_slack, arena));
  }
  return with_by_factor(out, copied(by_root, arena), root, inverse, arena);
}

}  // namespace jplg::JPLG_BUILD
