// Small operations that a scan in XLA calls at each step, on arrays whose batch axis comes last. This file is
// built once for each instruction set and precision.
#include "halves.h"

namespace jplg::JPLG_BUILD {
namespace {

// To and from memory that need not be aligned.
JPLG_INLINE void load(Real& to, const Real* from) { to = *from; }
JPLG_INLINE void load(Lanes& to, const Real* from) {
  std::memcpy(&to.low, from, sizeof(Register));
  std::memcpy(&to.high, from + kRegisterWidth, sizeof(Register));
}
JPLG_INLINE void store(Real* to, Real from) { *to = from; }
JPLG_INLINE void store(Real* to, const Lanes& from) {
  std::memcpy(to, &from.low, sizeof(Register));
  std::memcpy(to + kRegisterWidth, &from.high, sizeof(Register));
}

// Reads a call's arguments and writes its results, each in their order, for one group of trajectories.
template <class V>
class Cursor {
 public:
  Cursor(const LaneCall& call, std::int64_t first, Arena& arena)
      : arena(arena),
        call_(call),
        first_(first),
        count_(static_cast<int>(std::min<std::int64_t>(kWidth<V>, call.lanes - first))) {}

  [[nodiscard]] bool has(Option option) const { return (call_.options & option) != 0; }
  [[nodiscard]] const LaneArray& peek(int ahead = 0) const { return call_.arrays[next_ + ahead]; }

  Matrix<V> read() {
    const Matrix<V> out = read_part(peek().rows, peek().cols);
    end_parts();
    return out;
  }
  void write(const Matrix<V> matrix) {
    write_part(matrix);
    end_parts();
  }
  void write(V number) { write(Matrix<V>{&number, 1, 1, 1, 0}); }

  // An array may hold several matrices, one after another. What is read may be XLA's own memory: do not change it.
  JPLG_INLINE Matrix<V> read_part(int rows, int cols) {
    const Matrix<V> found = in_place(rows, cols);
    entry_ += static_cast<std::int64_t>(rows) * cols;
    return found ? found : gathered(rows, cols);
  }

  JPLG_NOINLINE void write_part(const Matrix<V> matrix) {
    const LaneArray array = peek();
    const std::int64_t start = entry_ * array.lanes + first_;
    if (array.kind == Kind::kReal && count_ == kWidth<V>) {
      Real* data = static_cast<Real*>(array.data) + start;
      for (int i = 0; i < matrix.rows; ++i) {
        for (int j = 0; j < matrix.cols; ++j, data += array.lanes) store(data, matrix(i, j));
      }
    } else {
      each_entry(matrix, [&](int i, int j) {
        const std::int64_t at = start + (static_cast<std::int64_t>(i) * matrix.cols + j) * array.lanes;
        for (int k = 0; k < count_; ++k) set(array, at + k, lane(matrix(i, j), k));
      });
    }
    entry_ += static_cast<std::int64_t>(matrix.rows) * matrix.cols;
  }

  void end_parts() {
    ++next_;
    entry_ = 0;
  }

  Arena& arena;

 private:
  // The next entries where they lie, if they are whole and aligned lanes.
  [[nodiscard]] JPLG_INLINE Matrix<V> in_place(int rows, int cols) const {
    const LaneArray& array = peek();
    const bool aligned = array.lanes % kWidth<V> == 0 && reinterpret_cast<std::uintptr_t>(array.data) % alignof(V) == 0;
    if (!kInLanes<V> || array.kind != Kind::kReal || !aligned) return {};
    const std::int64_t across = array.lanes / kWidth<V>;
    return {static_cast<V*>(array.data) + entry_ * across + first_ / kWidth<V>, rows, cols, cols * across, across};
  }

  // A copy of the entries just passed. Spare lanes repeat the last one.
  JPLG_NOINLINE Matrix<V> gathered(int rows, int cols) {
    const LaneArray array = peek();
    const Matrix<V> out = blank<V>(rows, cols, arena);
    const auto fill = [&](auto function) {
      std::int64_t at =
          (entry_ - static_cast<std::int64_t>(rows) * cols) * array.lanes + (array.lanes > 1 ? first_ : 0);
      for (int i = 0; i < rows; ++i) {
        for (int j = 0; j < cols; ++j, at += array.lanes) function(out(i, j), at);
      }
    };
    const auto* data = static_cast<const Real*>(array.data);
    if (array.kind == Kind::kReal && array.lanes == 1) {
      fill([&](V& entry, std::int64_t at) { entry = data[at]; });
    } else if (array.kind == Kind::kReal && count_ == kWidth<V>) {
      fill([&](V& entry, std::int64_t at) { load(entry, data + at); });
    } else {
      const int last = array.lanes > 1 ? count_ - 1 : 0;
      fill([&](V& entry, std::int64_t at) {
        for (int k = 0; k < kWidth<V>; ++k) lane(entry, k) = number(array, at + std::min(k, last));
      });
    }
    return out;
  }

  static Real number(const LaneArray& array, std::int64_t at) {
    if (array.kind == Kind::kReal) return static_cast<const Real*>(array.data)[at];
    if (array.kind == Kind::kBool) return static_cast<const std::uint8_t*>(array.data)[at];
    return static_cast<Real>(static_cast<const std::int32_t*>(array.data)[at]);
  }
  static void set(const LaneArray& array, std::int64_t at, Real value) {
    if (array.kind == Kind::kReal) static_cast<Real*>(array.data)[at] = value;
    if (array.kind == Kind::kBool) static_cast<std::uint8_t*>(array.data)[at] = value != 0 ? 1 : 0;
    if (array.kind == Kind::kInteger) static_cast<std::int32_t*>(array.data)[at] = static_cast<std::int32_t>(value);
  }

  const LaneCall& call_;
  std::int64_t first_, entry_ = 0;
  int count_, next_ = 0;
};

// (cov) -> (root, valid)
template <class V>
void factor(Cursor<V>& io) {
  const Matrix<V> cov = copied(io.read(), io.arena);
  const Matrix<V> root = io.arena.template matrix<V>(cov.rows, cov.cols);
  const Mask<V> valid = semidefinite_root(root, cov, io.arena);
  io.write(root);
  io.write(select(valid, V(1), V(0)));
}

// (head, body, active) -> the fields of `Triangle` in jplg/core/triangular.py
template <class V>
void triangle(Cursor<V>& io) {
  const int rows = io.peek().rows;
  const int pivots = io.peek().cols;
  const int tracked = io.peek(5).rows;
  Arena& arena = io.arena;
  const Matrix<V> head = arena.zeros<V>(rows + tracked, pivots);
  const Matrix<V> body = blank<V>(rows + tracked, io.peek(1).cols, arena);
  place(head, 0, io.read());
  place(body, 0, io.read());
  track(body, rows);
  const Matrix<V> flags = io.read();
  Mask<V>* active = arena.take<Mask<V>>(flags.rows);
  for (int i = 0; i < flags.rows; ++i) active[i] = flags(i, 0) != V(0);
  const Matrix<V> lower = rotated(head, body, active, flags.rows, arena);
  io.write(lower.some_rows(0, rows));
  io.write(body.some_rows(pivots, rows - pivots));
  io.write(lower.some_rows(rows, tracked));
  io.write(body.some_rows(rows, tracked));
}

// Predict: (mean, root, value, image, noise, status) -> (root, status, [record])
// Update: (the same, y, scale) -> (root, status, mean, scale, log-likelihood, residual, [record])
template <class V>
void half_step(Cursor<V>& io, bool updates) {
  Arena& arena = io.arena;
  const Gaussian<V> x{io.read(), io.read()};
  const Image<V> image{io.read(), io.read(), io.has(kSlope)};
  const Matrix<V> noise = io.read();
  V status = io.read()[0];
  Rotation<V> found;
  if (updates) {
    const Matrix<V> y = io.read();
    const Matrix<V> scale = copied(io.read(), arena);
    const Matrix<V> mean = copied(x.mean, arena);
    V log_likelihood = 0;
    found = update<V>({mean, x.root}, image, noise, y, scale, io.has(kRecord), log_likelihood, status, arena);
    io.write(found.root);
    io.write(status);
    io.write(mean);
    io.write(scale);
    io.write(log_likelihood);
    io.write(found.residual);
  } else {
    found = predict(x, image, noise, io.has(kRecord), status, arena);
    io.write(found.root);
    io.write(status);
  }
  if (!io.has(kRecord)) return;
  for (const Matrix<V>& part : {x.mean, x.root, found.to_state}) io.write_part(part);
  if (!updates) return;
  for (const Matrix<V>& part : {found.root, found.to_residual, found.gain, found.whitener, found.residual})
    io.write_part(part);
}

template <class V>
void write_where(Cursor<V>& io, const Mask<V>& live, const By<V>& by) {
  for (const Matrix<V>& part : {by.mean, by.root, by.slack}) {
    const Matrix<V> kept = all(live) ? part : copied(part, io.arena);
    if (!all(live)) each_entry(kept, [&](int i, int j) { kept(i, j) = select(live, kept(i, j), V(0)); });
    io.write(kept);
  }
}

// (slope, by mean, by root, by slack, weight, live, record) -> (by x's mean, root, slack, by value, image, noise)
template <class V>
void half_step_adjoint(Cursor<V>& io, bool updates) {
  Arena& arena = io.arena;
  const Matrix<V> slope = io.read();
  const By<V> by{io.read(), io.read(), io.read()};
  const V weight = io.read()[0];
  const Mask<V> live = io.read()[0] != V(0);
  const int m = slope.rows;
  const int n = slope.cols;
  const int k = io.has(kSlope) ? n : 2 * n;
  const Gaussian<V> x{io.read_part(n, 1), io.read_part(n, n)};
  Rotation<V> found;
  found.to_state = io.read_part(k, n);
  if (updates) {
    found = {io.read_part(n, n), found.to_state,     io.read_part(k, m),
             io.read_part(n, m), io.read_part(m, m), io.read_part(m, 1)};
  }
  io.end_parts();
  Adjoint<V> out = updates ? update_adjoint(found, slope, by, weight, arena) : predict_adjoint(found, slope, by, arena);
  if (io.has(kSlope)) {
    multiply(out.x.root, slope.t(), out.image.root, Into::kAdd);
    out.image.root = times(out.image.root, x.root.t(), arena);
  }
  write_where(io, live, out.x);
  write_where(io, live, out.image);
}

// (mean, root, by root, by slack) -> (by root, by slack), which then hold for any root of the covariance
template <class V>
void cholesky_adjoint(Cursor<V>& io) {
  const Gaussian<V> x{io.read(), io.read()};
  const By<V> by{{}, io.read(), io.read()};
  const Matrix<V> by_cov = through_cholesky(x, by, io.arena);
  const Matrix<V> by_root = times(by_cov, x.root, io.arena);
  each_entry(by_root, [&](int i, int j) { by_root(i, j) += by_root(i, j); });
  io.write(by_root);
  io.write(by_cov);
}

template <class V>
void operate_on(const LaneCall& call, std::int64_t first, Arena& arena) {
  const Scope scope(arena);
  Cursor<V> io(call, first, arena);
  switch (call.operation) {
    case Operation::kFactor:
      return factor(io);
    case Operation::kTriangle:
      return triangle(io);
    case Operation::kUpdate:
      return half_step(io, true);
    case Operation::kPredict:
      return half_step(io, false);
    case Operation::kUpdateAdjoint:
      return half_step_adjoint(io, true);
    case Operation::kPredictAdjoint:
      return half_step_adjoint(io, false);
    case Operation::kCholeskyAdjoint:
      return cholesky_adjoint(io);
  }
}

}  // namespace

void operate(const LaneCall& call) {
  // Allocating would take longer than a small call does, so each thread keeps the memory of those.
  thread_local Arena kept;
  Arena own;
  const auto is_small = [](const LaneArray& array) {
    return static_cast<std::int64_t>(array.rows) * array.cols <= 256;
  };
  Arena& arena = std::all_of(call.arrays.begin(), call.arrays.end(), is_small) ? kept : own;
  // A group's matrices in lanes must stay in the cache. Larger ones are vectorised down their rows.
  const bool in_lanes = call.lanes > 1 && call.arrays[0].rows <= 48;
  for (std::int64_t first = 0; first < call.lanes; first += in_lanes ? kWidth<Lanes> : 1) {
    in_lanes ? operate_on<Lanes>(call, first, arena) : operate_on<Real>(call, first, arena);
  }
}

}  // namespace jplg::JPLG_BUILD
