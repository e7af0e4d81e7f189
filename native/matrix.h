// Matrices of either kind of number, their memory, and their products.
//
// Loops run down the columns in packs. A pack is one entry of a matrix of `Lanes`, or a register's worth of
// neighbouring rows of a matrix of `Real`. So one loop is vectorised across trajectories, or down the rows.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "lanes.h"

namespace jplg::JPLG_BUILD {

template <class V>
using Pack = std::conditional_t<kInLanes<V>, Lanes, Register>;
template <class V>
constexpr int kPackRows = kInLanes<V> ? 1 : kRegisterWidth;

// Columns are stored in whole packs, and a block that is worked on in packs starts on one.
template <class V>
constexpr int padded(int rows) {
  return (rows + kPackRows<V> - 1) / kPackRows<V> * kPackRows<V>;
}

// The distance between stored columns. Were it a large power of two, a row would fall in one set of the cache.
template <class V>
constexpr int stride(int rows) {
  return kInLanes<V> && rows > 8 ? rows | 1 : padded<V>(rows);
}

template <class P, class V>
JPLG_INLINE P& as(V& first) {
  return reinterpret_cast<P&>(first);
}

template <int kValue>
using Constant = std::integral_constant<int, kValue>;

// Calls `function` with a small size as a constant, so that its loops unroll. Returns false if it is not small.
template <int kLargest, class Function>
JPLG_INLINE bool with_small(int size, Function function) {
  if constexpr (kLargest == 0) {
    return false;
  } else {
    if (size < kLargest) return with_small<kLargest - 1>(size, function);
    if (size == kLargest) function(Constant<kLargest>());
    return size == kLargest;
  }
}

// A view. It owns nothing.
template <class V>
struct Matrix {
  V* data = nullptr;
  int rows = 0, cols = 0;
  std::ptrdiff_t down = 1, across = 0;

  Matrix() = default;
  JPLG_INLINE Matrix(V* data, int rows, int cols, std::ptrdiff_t down, std::ptrdiff_t across)
      : data(data), rows(rows), cols(cols), down(down), across(across) {}
  // Spelt out for the reason that those of `Lanes` are.
  // NOLINTBEGIN(modernize-use-equals-default)
  JPLG_INLINE Matrix(const Matrix& other) : Matrix(other.data, other.rows, other.cols, other.down, other.across) {}
  JPLG_INLINE Matrix& operator=(const Matrix& other) {
    data = other.data;
    rows = other.rows;
    cols = other.cols;
    down = other.down;
    across = other.across;
    return *this;
  }
  // NOLINTEND(modernize-use-equals-default)

  explicit operator bool() const { return data != nullptr; }
  JPLG_INLINE V& operator()(int i, int j) const { return data[i * down + j * across]; }
  JPLG_INLINE V& operator[](int i) const { return data[i]; }
  [[nodiscard]] JPLG_INLINE Matrix t() const { return {data, cols, rows, across, down}; }
  [[nodiscard]] JPLG_INLINE Matrix some_rows(int first, int count) const {
    return {data + first * down, count, cols, down, across};
  }
  [[nodiscard]] JPLG_INLINE Matrix some_cols(int first, int count) const {
    return {data + first * across, rows, count, down, across};
  }
  [[nodiscard]] JPLG_INLINE Matrix col(int j) const { return some_cols(j, 1); }
};

// Whether each column is contiguous and starts on a pack.
template <class V>
JPLG_INLINE bool in_packs(const Matrix<V>& matrix) {
  const auto address = reinterpret_cast<std::uintptr_t>(matrix.data);
  return matrix.down == 1 && matrix.across % kPackRows<V> == 0 && address % alignof(Pack<V>) == 0;
}

template <class V, class Function>
JPLG_INLINE void each_entry(const Matrix<V>& matrix, Function function) {
  for (int j = 0; j < matrix.cols; ++j) {
    for (int i = 0; i < matrix.rows; ++i) function(i, j);
  }
}

template <class V>
JPLG_NOINLINE void clear(const Matrix<V> out) {
  for (int j = 0; j < out.cols; ++j) {
    V* column = &out(0, j);
    for (int i = 0; i < out.rows; i += kPackRows<V>) as<Pack<V>>(column[i]) = Pack<V>{};
  }
}

template <class V>
JPLG_NOINLINE void copy(const Matrix<V> out, const Matrix<V> from) {
  if (from.down != 1) return each_entry(out, [&](int i, int j) { out(i, j) = from(i, j); });
  for (int j = 0; j < out.cols; ++j) {
    V* to = &out(0, j);
    V* source = &from(0, j);
    for (int i = 0; i < out.rows; i += kPackRows<V>) as<Pack<V>>(to[i]) = as<Pack<V>>(source[i]);
  }
}

template <class V>
void clear_where(const Mask<V>& where, std::initializer_list<Matrix<V>> matrices) {
  for (const Matrix<V>& matrix : matrices)
    each_entry(matrix, [&](int i, int j) { matrix(i, j) = select(where, V(0), matrix(i, j)); });
}

template <class V>
void set_identity(const Matrix<V> out) {
  clear(out);
  for (int i = 0; i < std::min(out.rows, out.cols); ++i) out(i, i) = 1;
}

// Memory that is handed out in order and taken back all at once, so that a step allocates nothing.
class Arena {
 public:
  struct Mark {
    std::size_t block = 0, offset = 0, used = 0;
  };

  Arena() {}  // NOLINT(modernize-use-equals-default): that could zero `first_`.
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  template <class T>
  JPLG_INLINE T* take(std::size_t count) {
    const std::size_t lines = (count * sizeof(T) + sizeof(Line) - 1) / sizeof(Line);
    if (top_.offset + lines > capacity_) next_block(lines);
    Line* found = start_ + top_.offset;
    top_.offset += lines;
    top_.used += lines * sizeof(Line);
    return reinterpret_cast<T*>(found);
  }

  // The entries are not set.
  template <class V>
  JPLG_INLINE Matrix<V> matrix(int rows, int cols) {
    return {take<V>(static_cast<std::size_t>(stride<V>(rows)) * cols), rows, cols, 1, stride<V>(rows)};
  }
  template <class V>
  Matrix<V> zeros(int rows, int cols) {
    const Matrix<V> out = matrix<V>(rows, cols);
    clear(out);
    return out;
  }
  template <class V>
  Matrix<V> copy_of(const Matrix<V>& from) {
    if (!from) return from;
    const Matrix<V> out = from.down == 1 ? matrix<V>(from.rows, from.cols) : zeros<V>(from.rows, from.cols);
    copy(out, from);
    return out;
  }

  [[nodiscard]] Mark mark() const { return top_; }
  [[nodiscard]] std::size_t used() const { return top_.used; }
  void release(const Mark& mark) {
    top_ = mark;
    enter();
  }

 private:
  struct alignas(64) Line {
    std::byte bytes[64];  // NOLINT(modernize-avoid-c-arrays)
  };
  struct Block {
    std::unique_ptr<Line[]> lines;  // NOLINT(modernize-avoid-c-arrays)
    std::size_t size;
  };

  void enter() {
    start_ = top_.block == 0 ? first_.data() : blocks_[top_.block - 1].lines.get();
    capacity_ = top_.block == 0 ? first_.size() : blocks_[top_.block - 1].size;
  }

  JPLG_NOINLINE void next_block(std::size_t lines) {
    while (top_.block < blocks_.size() && blocks_[top_.block].size < lines) ++top_.block;
    if (top_.block == blocks_.size()) {
#ifdef JPLG_SANITIZE  // so that the address sanitiser sees the end of each matrix
      const std::size_t size = lines;
#else
      const std::size_t size = std::max<std::size_t>({lines, 512, top_.used / sizeof(Line) / 2});
#endif
      // NOLINTNEXTLINE(modernize-make-unique,modernize-avoid-c-arrays): that would zero the memory.
      blocks_.push_back({std::unique_ptr<Line[]>(new Line[size]), size});
    }
    ++top_.block;
    top_.offset = 0;
    enter();
  }

  // Block zero, so that an online step allocates nothing. The others are numbered from one.
#ifdef JPLG_SANITIZE
  std::array<Line, 1> first_;
#else
  std::array<Line, 256> first_;
#endif
  std::vector<Block> blocks_;
  Line* start_ = first_.data();
  std::size_t capacity_ = first_.size();
  Mark top_;
};

// Gives back, when it goes out of scope, whatever was taken from the arena in its lifetime.
class Scope {
 public:
  explicit Scope(Arena& arena) : arena_(arena), mark_(arena.mark()) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { arena_.release(mark_); }

 private:
  Arena& arena_;
  Arena::Mark mark_;
};

enum class Into : std::uint8_t { kSet, kSetNegated, kAdd, kSubtract };

// What a product can skip: the zeros of its right factor or of its left, or the result's upper triangle.
enum class Shape : std::uint8_t { kFull, kLower, kUpper, kLeftLower, kLeftUpper, kSymmetric };

// kRows packs by kCols columns of a product, summed in registers.
template <class P, int kRows, int kCols, class L, class V>
JPLG_INLINE void product_tile(const Matrix<V>& out, const Matrix<L>& left, const Matrix<V>& right, int i, int j,
                              Into into, Shape shape) {
  constexpr int kStep = sizeof(P) / sizeof(V);
  const int begin = shape == Shape::kLower ? j : shape == Shape::kLeftUpper ? i : 0;
  const int end = std::min(left.cols, shape == Shape::kUpper       ? j + kCols
                                      : shape == Shape::kLeftLower ? i + kRows * kStep
                                                                   : left.cols);
  using LeftPack = std::conditional_t<std::is_same_v<L, V>, P, L>;
  P sums[kRows][kCols] = {};  // NOLINT(modernize-avoid-c-arrays)
  const std::ptrdiff_t left_down = kStep > 1 ? kStep : left.down;
  L* a = left.data + i * left.down + begin * left.across;
  V* b = right.data + begin * right.down + j * right.across;
  for (int k = begin; k < end; ++k, a += left.across, b += right.down) {
    JPLG_UNROLL for (int c = 0; c < kCols; ++c) {
      JPLG_UNROLL for (int r = 0; r < kRows; ++r) sums[r][c] += as<LeftPack>(a[r * left_down]) * b[c * right.across];
    }
  }
  V* corner = out.data + i + j * out.across;
  const Real sign = into == Into::kSet || into == Into::kAdd ? 1 : -1;
  const auto store = [&](auto function) JPLG_INLINED {
    JPLG_UNROLL for (int c = 0; c < kCols; ++c) {
      JPLG_UNROLL for (int r = 0; r < kRows; ++r)
          function(as<P>(corner[r * kStep + c * out.across]), sums[r][c] * sign);
    }
  };
  if (into == Into::kAdd || into == Into::kSubtract)
    return store([](P& entry, const P& sum) JPLG_INLINED { entry += sum; });
  store([](P& entry, const P& sum) JPLG_INLINED { entry = sum; });
}

template <class P, int kRows, int kCols, class L, class V>
JPLG_INLINE void product_columns(const Matrix<V>& out, const Matrix<L>& left, const Matrix<V>& right, int j, Into into,
                                 Shape shape) {
  constexpr int kStep = sizeof(P) / sizeof(V);
  int i = shape == Shape::kSymmetric ? j / kStep * kStep : 0;
  for (; i + (kRows - 1) * kStep < out.rows; i += kRows * kStep) {
    product_tile<P, kRows, kCols>(out, left, right, i, j, into, shape);
  }
  if (kRows > 4 && i + 3 * kStep < out.rows) {
    product_tile<P, 4, kCols>(out, left, right, i, j, into, shape);
    i += 4 * kStep;
  }
  if (kRows > 2 && i + kStep < out.rows) {
    product_tile<P, 2, kCols>(out, left, right, i, j, into, shape);
    i += 2 * kStep;
  }
  if (i < out.rows) product_tile<P, 1, kCols>(out, left, right, i, j, into, shape);
}

template <class P, class L, class V>
JPLG_INLINE void product(const Matrix<V> out, const Matrix<L> left, const Matrix<V> right, Into into, Shape shape) {
  int j = 0;
  if constexpr (!kInLanes<V>) {
    for (; j + 4 <= out.cols; j += 4) product_columns<P, 3, 4>(out, left, right, j, into, shape);
  }
  for (; j + 2 <= out.cols; j += 2)
    product_columns < P, kInLanes<V>&& kRegisters<32 ? 2 : 4, 2>(out, left, right, j, into, shape);
  if (j < out.cols) product_columns<P, 4, 1>(out, left, right, j, into, shape);
}

// out = left right, or += or -=. A left factor of `Real` may serve a right one of `Lanes`.
template <class L, class V>
JPLG_NOINLINE void multiply(const Matrix<V>& out, const Matrix<L>& left, const Matrix<V>& right, Into into = Into::kSet,
                            Shape shape = Shape::kFull) {
  if constexpr (!kInLanes<V>) {
    if (left.down != 1) return product<Real>(out, left, right, into, shape);
  }
  product<Pack<V>>(out, left, right, into, shape);
}

// `multiply` for one column, without the cost of a call.
template <Into kInto = Into::kSet, Shape kShape = Shape::kFull, class L, class V>
JPLG_INLINE void apply(V* out, const Matrix<L> left, V* vector) {
  const Matrix<V> column{out, left.rows, 1, 1, 0};
  const Matrix<V> right{vector, left.cols, 1, 1, 0};
  if constexpr (!kInLanes<V>) {
    if (left.down != 1) return product_columns<Real, 4, 1>(column, left, right, 0, kInto, kShape);
  }
  product_columns<Pack<V>, kRegisters == 32 && !std::is_same_v<L, V> ? 8 : 4, 1>(column, left, right, 0, kInto, kShape);
}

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

// [left, right], which is `left` itself if there is no `right`.
template <class V>
JPLG_NOINLINE Matrix<V> beside(const Matrix<V> left, const Matrix<V> right, Arena& arena) {
  if (right.cols == 0) return left;
  const Matrix<V> out = arena.matrix<V>(left.rows, left.cols + right.cols);
  copy(out.some_cols(0, left.cols), left);
  copy(out.some_cols(left.cols, right.cols), right);
  return out;
}

// Likewise, one above the other.
template <class V>
JPLG_NOINLINE Matrix<V> above(const Matrix<V> top, const Matrix<V> bottom, Arena& arena) {
  if (bottom.rows == 0) return top;
  const Matrix<V> out = blank<V>(top.rows + bottom.rows, top.cols, arena);
  place(out, 0, top);
  place(out, top.rows, bottom);
  return out;
}

template <class L, class V>
JPLG_INLINE Matrix<V> times(const Matrix<L> left, const Matrix<V> right, Arena& arena, Shape shape = Shape::kFull) {
  const Matrix<V> out = arena.matrix<V>(left.rows, right.cols);
  multiply(out, left, right, Into::kSet, shape);
  return out;
}

template <class V>
Matrix<V> sandwich(const Matrix<V> outside, const Matrix<V> middle, Arena& arena) {
  return times(outside.t(), times(middle, outside, arena), arena);
}

template <class V>
JPLG_NOINLINE Matrix<V> symmetrized(const Matrix<V> matrix) {
  for (int j = 0; j < matrix.cols; ++j) {
    for (int i = 0; i < j; ++i) matrix(i, j) = matrix(j, i) = V(0.5) * (matrix(i, j) + matrix(j, i));
  }
  return matrix;
}

template <class V>
V largest_in_row(const Matrix<V>& matrix, int i) {
  V largest = 0;
  for (int j = 0; j < matrix.cols; ++j) largest = max(largest, abs(matrix(i, j)));
  return largest;
}

template <class V>
Mask<V> all_finite(const Matrix<V>& matrix) {
  V zero = 0;
  each_entry(matrix, [&](int i, int j) { zero += matrix(i, j) * V(0); });
  return zero == V(0);
}

// Whether every lane of every entry is zero.
template <class V>
bool is_zero(const Matrix<V>& matrix) {
  for (int j = 0; j < matrix.cols; ++j) {
    for (int i = 0; i < matrix.rows; ++i) {
      if (any(matrix(i, j) != V(0))) return false;
    }
  }
  return true;
}

}  // namespace jplg::JPLG_BUILD
