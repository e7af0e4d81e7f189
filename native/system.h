// The model at one step, read from the caller's arrays and factored.
#pragma once

#include "batch.h"
#include "triangular.h"

namespace jplg::JPLG_BUILD {

// A square matrix, with a list of its nonzero entries if they are few.
template <class V>
struct Operator {
  Operator() = default;
  JPLG_NOINLINE Operator(const Matrix<V> matrix, Arena& arena) : dense(matrix) {
    const int n = matrix.rows;
    if (n < 8) return;
    int nonzero = 0;
    each_entry(matrix, [&](int i, int j) { nonzero += static_cast<int>(any(matrix(i, j) != V(0))); });
    if (kInLanes<V> ? 2 * nonzero > n * n : 2 * kRegisterWidth * nonzero > n * n + 16 * n) return;
    starts = arena.take<int>(n + 1);
    columns = arena.take<int>(nonzero);
    values = arena.take<V>(nonzero);
    int count = 0;
    for (int i = 0; i < n; ++i) {
      starts[i] = count;
      for (int j = 0; j < n; ++j) {
        if (!any(matrix(i, j) != V(0))) continue;
        columns[count] = j;
        values[count++] = matrix(i, j);
      }
    }
    starts[n] = count;
  }

  [[nodiscard]] bool sparse() const { return starts != nullptr; }
  [[nodiscard]] int last_column(int i) const { return starts[i] == starts[i + 1] ? -1 : columns[starts[i + 1] - 1]; }

  Matrix<V> dense;
  int* starts = nullptr;
  int* columns = nullptr;
  V* values = nullptr;
};

// out = left right. If `left` is sparse, `out` may be a transposed view, and its padding is not written.
template <class L, class V>
JPLG_NOINLINE void multiply_sparse(const Matrix<V> out, const Operator<L>& left, const Matrix<V> right, Shape shape) {
  if (shape == Shape::kLower) clear(out);
  for (int i = 0; i < out.rows; ++i) {
    const int width = shape == Shape::kLower ? left.last_column(i) + 1 : out.cols;
    const int begin = left.starts[i];
    const int end = left.starts[i + 1];
    int j = 0;
    for (; j + 4 <= width; j += 4) {
      V sums[4] = {0, 0, 0, 0};  // NOLINT(modernize-avoid-c-arrays)
      for (int k = begin; k < end; ++k) {
        JPLG_UNROLL for (int c = 0; c < 4; ++c) sums[c] += left.values[k] * right(left.columns[k], j + c);
      }
      JPLG_UNROLL for (int c = 0; c < 4; ++c) out(i, j + c) = sums[c];
    }
    for (; j < width; ++j) {
      V sum = 0;
      for (int k = begin; k < end; ++k) sum += left.values[k] * right(left.columns[k], j);
      out(i, j) = sum;
    }
  }
}

template <class L, class V>
JPLG_INLINE void multiply(const Matrix<V>& out, const Operator<L>& left, const Matrix<V>& right,
                          Shape shape = Shape::kFull) {
  if (left.sparse()) return multiply_sparse(out, left, right, shape);
  multiply(out, left.dense, right, Into::kSet, shape);
}

// Small matrices are never taken as sparse.
template <class L, class V>
JPLG_INLINE void multiply(const Small<V>& out, const Operator<L>& left, const Small<V>& right,
                          Shape shape = Shape::kFull) {
  multiply(out, Unrolled::stored(left.dense, out.rows, out.rows), right, Into::kSet, shape);
}

template <class L, class V>
JPLG_INLINE void apply(V* out, const Operator<L>& left, V* vector) {
  const int n = left.dense.rows;
  if (left.sparse()) return multiply_sparse<L, V>({out, n, 1, 1, 0}, left, {vector, n, 1, 1, 0}, Shape::kFull);
  apply(out, left.dense, vector);
}

// (some readings, next state) = [H; A] x + noise z, for a standard normal z.
template <class V>
struct Stage {
  int first_channel, m;
  Matrix<V> H, H_transposed;
  Operator<V> A, A_transposed;
  // Lower triangular. The readings' rows are padded, and more rows follow for whatever a step tracks.
  Matrix<V> noise;
  V* noise_sizes;  // For each reading, the sum of the sizes of its row.
  // Whether a reading's noise reaches any other row.
  bool coupled;
  // Whether plane rotations keep more zeros than they cost.
  bool banded;
  // Whether it is the step's last, which moves the state.
  bool advances;
  V failure;
  // For each state, the shares of its term in a reading under which a diffuse loading is zero, and is weak.
  Matrix<V> tolerances;
  const Stage* single;  // If this is a block of steps, one of them.
  Real gathered;        // What a sum of diffuse directions may keep of its terms and still be zero.

  [[nodiscard]] Matrix<V> reading_noise() const { return noise.some_rows(0, m).some_cols(0, m); }

  void add_up_noise() {
    for (int j = 0; j < m; ++j) {
      noise_sizes[j] = 0;
      for (int k = 0; k <= j; ++k) noise_sizes[j] += abs(noise(j, k));
    }
  }
};

// Reads the stages of a step. Only what varies in time is read again.
template <class V>
class System {
 public:
  System(const Group<V>& group, Arena& lasting) : group_(group), job_(group.job) {
    first_ = lasting.take<Stage<V>>(job_.stages);
    const Matrix<V> tolerances = job_.diffuse > 0 ? read_tolerances(lasting) : Matrix<V>{};
    for (int s = 0; s < job_.stages; ++s) {
      first_[s] = {};
      first_[s].tolerances = tolerances;
      first_[s].gathered = job_.rounding.gathered;
      first_[s].first_channel = s * job_.per_stage;
      first_[s].m = std::min(job_.per_stage, job_.m - s * job_.per_stage);
      read(first_[s], 0, true, lasting);
    }
  }

  [[nodiscard]] JPLG_INLINE const Stage<V>* at(Index t, Arena& arena) const {
    if (!varies || t == 0) return first_;
    auto* stages = arena.take<Stage<V>>(job_.stages);
    std::copy_n(first_, job_.stages, stages);
    for (int s = 0; s < job_.stages; ++s) read(stages[s], t, false, arena);
    return stages;
  }

 private:
  // jplg/core/diffuse.py explains them. Where A varies they are the loosest over the steps.
  JPLG_NOINLINE Matrix<V> read_tolerances(Arena& arena) const {
    const int n = job_.n;
    const Matrix<V> found = arena.zeros<V>(n, 2);
    const Scope scope(arena);
    const Matrix<V> A = arena.zeros<V>(n, n);
    for (Index t = 0; t < (job_[kDynamics].varies() ? job_.steps : 1); ++t) {
      group_.read(A, kDynamics, t);
      Mask<V> has_season = false;
      each_entry(A, [&](int i, int j) {
        const V doubled = V(2) * A(i, i) * A(i, i) - V(1);
        has_season = has_season || (A(i, i) > V(0.95) && A(i, i) < V(1) && abs(doubled - A(j, j)) < V(1e-6));
      });
      for (int i = 0; i < n; ++i) {
        const Mask<V> turns = has_season && A(i, i) != V(0) && A(i, i) < V(1);
        found(i, 0) = max(found(i, 0), select(A(i, i) == V(1), V(job_.rounding.fresh), V(job_.rounding.gathered)));
        found(i, 1) = max(found(i, 1), select(turns, V(0.9), V(1e-3)));
      }
    }
    return found;
  }

  JPLG_NOINLINE void read(Stage<V>& stage, Index t, bool everything, Arena& arena) const {
    const int n = job_.n;
    const bool advances = stage.advances = stage.first_channel + stage.m == job_.m;
    const bool backwards = job_.call.verb == Verb::kScores || job_.adjoint;
    if (everything || job_[kH].varies()) {
      stage.H = arena.zeros<V>(stage.m, n);
      group_.read(stage.H, kH, t, stage.first_channel);
      if (backwards) stage.H_transposed = arena.copy_of(stage.H.t());
    }
    if (everything || (advances && job_[kA].varies())) {
      const Matrix<V> A = arena.matrix<V>(n, n);
      set_identity(A);
      if (advances) group_.read(A, kA, t);
      stage.A = {A, arena};
      if (backwards) stage.A_transposed = {arena.copy_of(A.t()), arena};
      int wide_rows = stage.m;
      for (int i = 0; i < n && stage.A.sparse(); ++i) wide_rows += static_cast<int>(stage.A.last_column(i) > i + 1);
      stage.banded = stage.A.sparse() && 6 * wide_rows <= n;
    }
    if (everything || job_.any_varies(kQ, kNoiseRoot)) read_noise(stage, t, everything, arena);
  }

  void read_noise(Stage<V>& stage, Index t, bool everything, Arena& arena) const {
    const int n = job_.n;
    const int m = stage.m;
    const int top = padded<V>(m);
    const bool smooths = job_.tracks_readings;
    const int tracked = job_.call.verb == Verb::kLogLikelihood ? 0 : (smooths ? top : 0) + n + job_.diffuse;
    const Matrix<V> first = stage.noise;
    stage.noise = arena.zeros<V>(top + padded<V>(n) + tracked, m + n);
    stage.noise_sizes = arena.take<V>(m);
    const Matrix<V> readings = stage.noise.some_rows(0, m);
    const Matrix<V> states = stage.noise.some_rows(top, n);
    const Scope scope(arena);
    Mask<V> valid = true;
    if (job_[kNoiseRoot] || job_[kCrossCov]) {
      const Matrix<V> root = arena.matrix<V>(m + n, m + n);
      valid = read_joint_noise(root, t, arena);
      copy(readings, root.some_rows(0, m));
      each_entry(states, [&](int i, int j) { states(i, j) = root(m + i, j); });
      for (int i = m; i < top; ++i) each_entry(readings.some_rows(i, 1), [&](int, int j) { stage.noise(i, j) = 0; });
    } else {
      valid = read_sensor_root(readings.some_cols(0, m), t, stage.first_channel, arena);
      if (!everything && !job_[kQ].varies()) {
        copy(states.some_cols(m, n), first.some_rows(top, n).some_cols(m, n));
        valid = valid && stage.failure == V(kOk);
      } else if (stage.advances) {
        const Matrix<V> Q = arena.zeros<V>(n, n);
        group_.read(Q, kQ, t);
        valid = valid && semidefinite_root(states.some_cols(m, n), Q, arena, job_.rounding);
      }
    }
    stage.add_up_noise();
    stage.failure = select(valid, V(kOk), V(kInvalidModel));
    // An adjoint finds the derivative by a correlation of zero too.
    stage.coupled =
        (smooths && job_.adjoint) || ((job_[kNoiseRoot] || job_[kCrossCov]) && !is_zero(states.some_cols(0, m)));
    for (int j = 0; j + 1 < m && (job_[kR] || job_[kNoiseRoot]); ++j)
      stage.coupled = stage.coupled || !is_zero(readings.col(j).some_rows(j + 1, m - j - 1));
    if (smooths && stage.coupled) copy(stage.noise.some_rows(top + padded<V>(n), m), readings);
  }

  Mask<V> read_sensor_root(const Matrix<V>& root, Index t, int first, Arena& arena) const {
    const Matrix<V> R = arena.zeros<V>(root.rows, job_[kR] ? root.rows : 1);
    group_.read(R, job_[kR] ? kR : kRVariances, t, first, job_[kR] ? first : 0);
    if (job_[kR]) return semidefinite_root(root, R, arena, job_.rounding);
    Mask<V> valid = true;
    for (int j = 0; j < R.rows; ++j) valid = valid && V(0) <= R[j] && is_finite(R[j]);
    for (int j = 0; j < R.rows; ++j) root(j, j) = sqrt(select(valid, R[j], V(0)));
    return valid;
  }

  Mask<V> read_joint_noise(const Matrix<V>& root, Index t, Arena& arena) const {
    const int n = job_.n;
    const int m = job_.m;
    const Matrix<V> given = arena.zeros<V>(m + n, job_[kNoiseRoot] ? job_[kNoiseRoot].cols : m + n);
    if (job_[kNoiseRoot]) {
      group_.read(given, kNoiseRoot, t);
      lower_root(root, given, arena);
      return true;
    }
    group_.read(given.some_rows(0, m).some_cols(0, m), kR, t);
    group_.read({given.data, m, 1, given.across + 1, 0}, kRVariances, t);
    group_.read(given.some_rows(m, n).some_cols(0, m), kCrossCov, t);
    group_.read(given.some_rows(0, m).some_cols(m, n).t(), kCrossCov, t);
    group_.read(given.some_rows(m, n).some_cols(m, n), kQ, t);
    return semidefinite_root(root, given, arena, job_.rounding);
  }

  const Group<V>& group_;
  const Job& job_;
  Stage<V>* first_;

 public:
  const bool varies = job_.any_varies(kA, kNoiseRoot);
};

// What the inputs and offsets add to the readings and to the next state.
template <class V>
class Shifts {
 public:
  Shifts(const Group<V>& group, Arena& arena)
      : readings(arena.zeros<V>(group.job.m, 1)),
        state(arena.zeros<V>(group.job.n, 1)),
        sizes(arena.zeros<V>(group.job.m, 1)),
        u(arena.zeros<V>(group.job.inputs, 1)),
        D(arena.zeros<V>(group.job.m, group.job.inputs)),
        B(arena.zeros<V>(group.job.n, group.job.inputs)),
        reach_readings(group.job[kD] || group.job[kObservationOffset]),
        group_(group),
        reading_offset_(arena.zeros<V>(group.job.m, 1)),
        state_offset_(arena.zeros<V>(group.job.n, 1)),
        varies_(group.job.shifts_vary()) {
    read(0, true);
  }

  JPLG_INLINE void move_to(Index t) {
    if (varies_) read(t, false);
  }

  const Matrix<V> readings, state;
  const Matrix<V> sizes;  // Those of the terms of `readings`, if rounding is checked.
  const Matrix<V> u, D, B;
  const bool reach_readings;

 private:
  JPLG_NOINLINE void read(Index t, bool everything) {
    const auto refresh = [&](const Matrix<V>& out, Slot slot) {
      if (everything || group_.job[slot].varies()) group_.read(out, slot, t);
    };
    refresh(D, kD);
    refresh(B, kB);
    refresh(reading_offset_, kObservationOffset);
    refresh(state_offset_, kStateOffset);
    refresh(u, kU);
    copy(readings, reading_offset_);
    copy(state, state_offset_);
    if (group_.job[kD]) apply<Into::kAdd>(readings.data, D, u.data);
    if (group_.job[kB]) apply<Into::kAdd>(state.data, B, u.data);
    for (int j = 0; j < sizes.rows && kChecksRounding && reach_readings; ++j) {
      sizes[j] = abs(reading_offset_[j]);
      for (int k = 0; k < u.rows; ++k) sizes[j] += abs(D(j, k) * u[k]);
    }
  }

  const Group<V>& group_;
  const Matrix<V> reading_offset_, state_offset_;
  const bool varies_;
};

}  // namespace jplg::JPLG_BUILD
