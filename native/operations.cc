// Small operations that a scan in XLA calls at each step, on arrays whose batch axis comes last. This file is
// built once for each instruction set and precision.
#include "halves.h"
#include "interior.h"
#include "lags.h"
#include "threads.h"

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
  Matrix<V> read_copy() { return kInLanes<V> ? copied(read(), arena) : read(); }
  const Mask<V>* read_mask() {
    const Matrix<V> flags = read();
    auto* mask = arena.take<Mask<V>>(flags.rows);
    for (int i = 0; i < flags.rows; ++i) mask[i] = flags(i, 0) != V(0);
    return mask;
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
  const int known = io.peek().rows;
  const Matrix<V> lower = rotated(head, body, io.read_mask(), known, arena);
  io.write(lower.some_rows(0, rows));
  io.write(body.some_rows(pivots, rows - pivots));
  io.write(lower.some_rows(rows, tracked));
  io.write(body.some_rows(rows, tracked));
}

template <class V>
Matrix<V> residual(const Matrix<V> whitener, const Matrix<V> innovation, const Mask<V>* seen, Arena& arena) {
  const Matrix<V> read = blank<V>(innovation.rows, 1, arena);
  for (int i = 0; i < read.rows; ++i) read[i] = select(seen[i], innovation(i, 0), V(0));
  return times(whitener, read, arena);
}

// (root, or a matrix and the root that it maps; noise; [mean, innovation, seen])
//     -> (root, factors, rest, [mean, residual, log scale, innovation root])
// The record is left out if `factors` is empty. With readings, what the matrix maps follows its image.
template <class V>
void step(Cursor<V>& io) {
  Arena& arena = io.arena;
  const bool conditions = io.has(kConditions);
  const Matrix<V> image = io.read();
  const Matrix<V> source = io.has(kSlope) ? io.read() : Matrix<V>{};
  const Matrix<V> noise = io.read();
  const int m = conditions ? noise.rows : 0;
  const Matrix<V> mean = conditions ? copied(io.read(), arena) : Matrix<V>{};
  const Matrix<V> innovation = conditions ? io.read() : Matrix<V>{};
  const Mask<V>* seen = conditions ? io.read_mask() : nullptr;
  const int rows = m + io.peek().rows;
  const int width = source ? source.cols : image.cols;
  const bool records = io.peek(1).rows > 0;
  const Matrix<V> body = blank<V>(rows + (records ? width : 0), width, arena);
  source ? multiply(body.some_rows(0, image.rows), image, source) : place(body, 0, image);
  if (source && conditions) place(body, m, source);
  const Rotated<V> found = rotate_step(body, rows, noise, seen, m, io.has(kTriangular), arena);

  io.write(found.root);
  for (const Matrix<V>& part : {found.innovation_root, found.whitener, found.gain, found.root}) {
    if (records) io.write_part(part);
  }
  for (int i = 0; i < found.to_state.rows; ++i) {
    if (conditions) io.write_part(found.to_residual.some_rows(i, 1));
    io.write_part(found.to_state.some_rows(i, 1));
  }
  io.end_parts();
  io.write(found.rotation_leftover);
  if (!conditions) return;
  const Matrix<V> e = residual(found.whitener, innovation, seen, arena);
  multiply(mean, found.gain, e, Into::kAdd);
  io.write(mean);
  io.write(e);
  io.write(log_scale(found.innovation_root, seen));
  io.write(found.innovation_root);
}

// (factors, matrix, the root that it maps, by root, by slack, [by mean, by residual, by log scale, innovation, seen],
//     noise) -> by (root, or the matrix and the root that it maps; slack; the noise's slack; [innovation])
// An empty matrix stands for the identity. The noise's root is empty unless jplg/core/noise_gradient.py is to apply.
template <class V>
void step_adjoint(Cursor<V>& io) {
  Arena& arena = io.arena;
  const bool conditions = io.has(kConditions);
  const int m = conditions ? io.peek(6).rows : 0;
  const int n = io.peek(3).rows;
  const int columns = io.peek(3).cols;
  const int width = io.has(kSlope) ? io.peek(2).cols : io.peek(conditions ? 11 : 6).cols;
  Rotated<V> found{io.read_part(m, m), io.read_part(m, m), io.read_part(n, m), io.read_part(n, columns), {}, {}, {}};
  const Matrix<V> rotation = io.read_part(width, m + columns);
  found.to_residual = rotation.some_cols(0, m);
  found.to_state = rotation.some_cols(m, columns);
  io.end_parts();
  const Matrix<V> matrix = io.read();
  const Matrix<V> source = io.read();
  ByUpdate<V> by{io.read(), io.read(), {}, {}, 0};
  const auto write_image = [&](const Matrix<V> by_image, const Matrix<V> by_source) {
    if (io.has(kSlope)) {
      io.write(times(by_image, source.t(), arena));
      const Matrix<V> total = times(matrix.t(), by_image, arena);
      each_entry(by_source, [&](int i, int j) { total(i, j) += by_source(i, j); });
      return io.write(total);
    }
    io.write_part(by_image);
    io.write(by_source);
  };
  if (!conditions) {
    const Matrix<V> noise = io.read();
    write_image(times(by.root, found.to_state.t(), arena), {});
    io.write(matrix.rows > 0 ? sandwich(matrix, by.slack, arena) : by.slack);
    return io.write(noise.rows > 0 ? by_process_noise(noise, found.root, by, arena) : by.slack);
  }
  by = {by.root, by.slack, io.read(), io.read(), io.read()[0]};
  const Matrix<V> innovation = io.read();
  const UpdateAdjoint<V> adjoint(found, residual(found.whitener, innovation, io.read_mask(), arena), by, arena);
  const Matrix<V> noise = io.read();
  const auto [by_readings, by_others] = adjoint.by_root();
  write_image(by_readings, by_others);
  // Whitening the matrix first keeps the digits of nearly collinear sensors.
  const Matrix<V> whitened = matrix.rows > 0 ? times(found.whitener, matrix, arena) : arena.zeros<V>(m, m + n);
  if (matrix.rows == 0) place(whitened, 0, found.whitener);
  io.write(adjoint.by_covariance(whitened, matrix.rows > 0 ? 0 : m));
  io.write(noise.rows > 0 ? adjoint.by_reading_noise(noise) : adjoint.by_covariance(found.whitener, m));
  io.write(adjoint.by_innovation());
}

// (mean, root, resolved, sizes, by root, by slack) -> (by root, by slack), as in jplg/core/cholesky.py
template <class V>
void cholesky_adjoint(Cursor<V>& io) {
  static const Real rounding = std::pow(kEpsilon, static_cast<Real>(0.65));
  static const Real small = std::pow(kEpsilon, static_cast<Real>(0.35));
  Arena& arena = io.arena;
  const Matrix<V> mean = io.read();
  const Matrix<V> root = copied(io.read(), arena);
  const int n = root.rows;
  const Matrix<V> inverse = arena.matrix<V>(n, n);
  invert_lower(inverse, root, io.read_mask());
  const Matrix<V> sizes = io.read();
  const Matrix<V> by_root = copied(io.read(), arena);
  const Matrix<V> by_slack = symmetrized(copied(io.read(), arena));
  const Matrix<V> apart = times(by_slack, root, arena);
  const Matrix<V> terms = arena.zeros<V>(n, 1);
  for (int i = 0; i < mean.rows; ++i) {
    terms[i] = sizes(i, 0);
    for (int j = 0; j < n; ++j) terms[i] += abs(by_root(i, j)) + V(0.25) * abs(by_slack(i, j) * mean(j, 0));
  }
  auto* agrees = arena.take<Mask<V>>(n);
  for (int j = 0; j < n; ++j) {
    agrees[j] = Mask<V>(mean.rows > 0);
    for (int i = 0; i < n; ++i) {
      apart(i, j) = by_root(i, j) - V(2) * apart(i, j);
      agrees[j] = agrees[j] && abs(apart(i, j)) <= V(rounding) * terms[i];
    }
    const Mask<V> replaced = agrees[j] && V(2) * abs(by_slack(j, j)) * root(j, j) <= V(small) * terms[j];
    for (int i = 0; i < n; ++i) {
      by_root(i, j) -= select(replaced, apart(i, j), V(0));
      apart(i, j) = select(agrees[j], V(0), apart(i, j));
    }
  }
  const Matrix<V> angles = times(by_root.t(), root, arena);
  for (int j = 0; j < n; ++j) {
    for (int i = 0; i <= j; ++i) {
      angles(i, j) = select(agrees[i] && agrees[j], V(0), angles(i, j) - angles(j, i));
      angles(j, i) = V(0);
    }
  }
  multiply(by_root, inverse.t(), angles, Into::kAdd);
  io.write(by_root);
  io.write(with_by_factor(by_slack, apart, root, inverse, arena));
}

// (the joint root of a value and x, their mean) -> (slope, the error's root, whether they hold)
// They hold if each of x's columns is zero, or `resolved` as in jplg/methods/sigma.py.
template <class V>
void regression(Cursor<V>& io) {
  const Matrix<V> joint = io.read();
  const int e = io.peek(1).rows;
  const int n = joint.rows - e;
  const Matrix<V> mean = io.read().some_rows(e, n);
  const Matrix<V> lower = copied(joint.some_rows(e, n).some_cols(0, n), io.arena);
  const Matrix<V> root = copied(joint.some_rows(0, e), io.arena);
  auto* resolved = io.arena.template take<Mask<V>>(n);
  Mask<V> holds = true;
  for (int i = 0; i < n; ++i) {
    V variance = 0;
    for (int j = 0; j <= i; ++j) variance += lower(i, j) * lower(i, j);
    resolved[i] = lower(i, i) * lower(i, i) > V(kEpsilon) * variance + V(kSmallestVariance / kEpsilon) &&
                  lower(i, i) > V(64 * kEpsilon) * abs(mean(i, 0));
    Mask<V> is_zero = true;
    for (int k = i; k < n; ++k) is_zero = is_zero && lower(k, i) == V(0);
    holds = holds && (resolved[i] || is_zero);
  }
  const Matrix<V> inverse = io.arena.template matrix<V>(n, n);
  invert_lower(inverse, lower, resolved);
  io.write(times(root.some_cols(0, n), inverse, io.arena));
  clear(root.some_cols(0, n));
  io.write(root);
  io.write(select(holds, V(1), V(0)));
}

// (held, new) -> (table, elimination). The second may be empty.
template <class V>
void join(Cursor<V>& io) {
  const Matrix<V> held = io.read_copy();
  const auto [table, matrix] = joined(held, Readings<V>(io.read()), io.arena);
  io.write(table);
  io.write(matrix.some_rows(0, io.peek().rows));
}

// (start, readings, transition) -> (start, the readings emptied)
template <class V>
void replay(Cursor<V>& io) {
  const Matrix<V> start = io.read_copy();
  const Matrix<V> readings = io.read_copy();
  replay(start, Readings<V>(readings), io.read_copy(), io.arena);
  io.write(start);
  clear(readings);
  set_identity(Readings<V>(readings).R);
  io.write(readings);
}

// (`Matrices` and `Program`, with a row for each step) -> the fields of `Minimum` in jplg/control/ddp/interior.py
template <class V>
void interior_point(Cursor<V>& io) {
  const auto next = [&] {
    const Steps<V> out(io.peek().rows, io.peek().cols, io.arena);
    for (int t = 0; t < out.steps; ++t) {
      const Scope scope(io.arena);
      const Matrix<V> row = io.read_part(1, out.size);
      for (int j = 0; j < out.size; ++j) out[t][j] = row(0, j);
    }
    io.end_parts();
    return out;
  };
  const Matrices<V> matrices{next(), next(), next()};
  const Program<V> program{next(), next(), next(), next(), next(), next(), next()};
  minimise(matrices, program, io.arena, [&](const Matrix<V>& result) { io.write(result); });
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
    case Operation::kStep:
      return step(io);
    case Operation::kStepAdjoint:
      return step_adjoint(io);
    case Operation::kCholeskyAdjoint:
      return cholesky_adjoint(io);
    case Operation::kRegression:
      return regression(io);
    case Operation::kJoin:
      return join(io);
    case Operation::kReplay:
      return replay(io);
    case Operation::kInteriorPoint:
      return interior_point(io);
  }
}

// A group of quadratic programs takes long enough to be worth a thread.
template <class V>
class Programs {
 public:
  explicit Programs(const LaneCall& call) : call_(call) {}
  void run(std::int64_t group) { operate_on<V>(call_, group * kWidth<V>, arena_); }

  static void run_all(const LaneCall& call) {
    const std::int64_t groups = (call.lanes + kWidth<V> - 1) / kWidth<V>;
    run_tasks<Programs>(call, groups, call.helpers, static_cast<int>(std::min<std::int64_t>(groups - 1, 256)));
  }

 private:
  const LaneCall& call_;
  Arena arena_;
};

}  // namespace

void operate(const LaneCall& call) {
  if (call.operation == Operation::kInteriorPoint)
    return call.lanes > 1 ? Programs<Lanes>::run_all(call) : Programs<Real>::run_all(call);
  // Allocating would take longer than a small call does, so each thread keeps the memory of those.
  thread_local const auto kept = std::make_unique<Arena>();
  Arena own;
  const auto is_small = [](const LaneArray& array) {
    return static_cast<std::int64_t>(array.rows) * array.cols <= 1024;
  };
  Arena& arena = std::all_of(call.arrays.begin(), call.arrays.end(), is_small) ? *kept : own;
  // A group's matrices in lanes must stay in the cache. Larger ones are vectorised down their rows.
  const bool in_lanes = call.lanes > 1 && call.arrays[call.operation == Operation::kStepAdjoint ? 3 : 0].rows <= 48;
  for (std::int64_t first = 0; first < call.lanes; first += in_lanes ? kWidth<Lanes> : 1) {
    in_lanes ? operate_on<Lanes>(call, first, arena) : operate_on<Real>(call, first, arena);
  }
}

}  // namespace jplg::JPLG_BUILD
