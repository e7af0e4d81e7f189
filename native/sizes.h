// Compiling a step for a model's own sizes. A small model's loops are then unrolled, and its matrices stay in
// registers. Code that takes a `Sizes` is written once, for such sizes and for those that are read at run time.
#pragma once

#include <array>

#include "matrix.h"

namespace jplg::JPLG_BUILD {

// A view whose sizes and strides are constants where it is used.
template <class V>
struct Small : Matrix<V> {
  Small() = default;
  JPLG_INLINE Small(const Matrix<V>& matrix) : Matrix<V>(matrix) {}  // NOLINT(google-explicit-constructor)
  [[nodiscard]] JPLG_INLINE Small t() const { return Matrix<V>::t(); }
  [[nodiscard]] JPLG_INLINE Small some_rows(int first, int count) const { return Matrix<V>::some_rows(first, count); }
  [[nodiscard]] JPLG_INLINE Small some_cols(int first, int count) const { return Matrix<V>::some_cols(first, count); }
  [[nodiscard]] JPLG_INLINE Small col(int j) const { return some_cols(j, 1); }
};

// The numbers of states and of channels, or zeros if they are not constants.
template <int kN = 0, int kM = 0>
struct Sizes {
  static constexpr int kStates = kN, kChannels = kM;
  static constexpr bool kSmall = kStates > 0;
  static constexpr int kEntries = (kStates + kChannels) * (2 * kStates + kChannels);
  template <class V>
  using View = std::conditional_t<kSmall, Small<V>, Matrix<V>>;

  static JPLG_INLINE int states(int n) { return kSmall ? kStates : n; }
  static JPLG_INLINE int channels(int m) { return kSmall ? kChannels : m; }

  // A matrix that is stored by columns, and has this shape.
  template <class V>
  static JPLG_INLINE View<V> view(const Matrix<V>& matrix, int rows, int cols) {
    return Matrix<V>{matrix.data, rows, cols, 1, matrix.across};
  }

  // The same, for one that is no part of a taller matrix.
  template <class V>
  static JPLG_INLINE View<V> stored(const Matrix<V>& matrix, int rows, int cols) {
    return Matrix<V>{matrix.data, rows, cols, 1, stride<V>(rows)};
  }

  // A loop, which is unrolled if its bounds are constants.
  template <class Function>
  static JPLG_INLINE void each(int begin, int end, Function function) {
    if constexpr (kSmall) {
      JPLG_UNROLL for (int i = begin; i < end; ++i) function(i);
    } else {
      for (int i = begin; i < end; ++i) function(i);
    }
  }
};

// For loops over small views, which need no sizes of their own.
using Unrolled = Sizes<1, 1>;

// Each size takes seconds to compile. Four channels are those of a block of steps.
constexpr bool is_small(int n, int m) { return m == 4 ? n <= 4 : n + m <= 6 && m <= n + 1; }

// Calls `function` with the model's `Sizes`.
template <class V, class Function>
JPLG_INLINE void with_sizes(int n, int m, Function function) {
  bool found = false;
  with_small<kInLanes<V> && kHasSizes ? 5 : 0>(n, [&](auto states) JPLG_INLINED {
    constexpr int kStates = decltype(states)::value;
    with_small<4>(m, [&](auto channels) JPLG_INLINED {
      constexpr int kChannels = decltype(channels)::value;
      found = is_small(kStates, kChannels);
      if constexpr (is_small(kStates, kChannels)) function(Sizes<kStates, kChannels>());
    });
  });
  if (!found) function(Sizes<>());
}

// Calls `function` with the number of states as a constant, if a vector of them fits in the registers.
template <class V, class S, class Function>
JPLG_INLINE bool with_states(int n, Function function) {
  if constexpr (S::kSmall) function(Constant<S::kStates>());
  constexpr int kMost = kInLanes<V> && !S::kSmall ? 6 : 0;
  return S::kSmall || with_small<kMost>(n, function);
}

// Memory for a matrix that only one function needs. For a small one it is a local variable.
template <class V, class S>
class Local {
 public:
  JPLG_INLINE typename S::template View<V> matrix(int rows, int cols, Arena& arena) {
    return S::kSmall ? Matrix<V>{entries_.data(), rows, cols, 1, rows} : arena.matrix<V>(rows, cols);
  }
  JPLG_INLINE V* take(int count, Arena& arena) { return S::kSmall ? entries_.data() : arena.take<V>(count); }

 private:
  std::array<V, S::kEntries> entries_;
};

template <class V, class Function>
JPLG_INLINE void each_entry(const Small<V>& matrix, Function function) {
  JPLG_UNROLL for (int j = 0; j < matrix.cols; ++j) {
    JPLG_UNROLL for (int i = 0; i < matrix.rows; ++i) function(i, j);
  }
}

template <class V>
JPLG_INLINE void clear(const Small<V> out) {
  each_entry(out, [&](int i, int j) JPLG_INLINED { out(i, j) = 0; });
}

template <class V>
JPLG_INLINE void copy(const Small<V> out, const Small<V> from) {
  each_entry(out, [&](int i, int j) JPLG_INLINED { out(i, j) = from(i, j); });
}

template <class L, class V>
JPLG_INLINE void multiply(const Small<V> out, const Small<L> left, const Small<V> right, Into into = Into::kSet,
                          Shape shape = Shape::kFull) {
  each_entry(out, [&](int i, int j) JPLG_INLINED {
    if (shape == Shape::kSymmetric && i < j) return;
    const int begin = shape == Shape::kLower ? j : shape == Shape::kLeftUpper ? i : 0;
    const int end = shape == Shape::kUpper ? j + 1 : shape == Shape::kLeftLower ? i + 1 : left.cols;
    // To add minus zero takes no instruction.
    V sum = into == Into::kAdd || into == Into::kSubtract ? out(i, j) : V(-Real{0});
    JPLG_UNROLL for (int k = begin; k < end; ++k) {
      sum = into == Into::kSet || into == Into::kAdd ? sum + left(i, k) * right(k, j) : sum - left(i, k) * right(k, j);
    }
    out(i, j) = sum;
  });
}

template <Into kInto = Into::kSet, Shape kShape = Shape::kFull, class L, class V>
JPLG_INLINE void apply(V* out, const Small<L> left, V* vector) {
  multiply(Small<V>({out, left.rows, 1, 1, 0}), left, Small<V>({vector, left.cols, 1, 1, 0}), kInto, kShape);
}

}  // namespace jplg::JPLG_BUILD
