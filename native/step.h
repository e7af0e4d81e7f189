// The square-root Kalman step, for the covariances. They do not depend on the readings' values.
//
// One rotation of the columns gives all that is needed, where the state's covariance is root rootᵀ:
//
//     [noise, [H; A] root]  ->  [[innovation root, 0        ],
//                                [G,               next root]]
#pragma once

#include "diffuse.h"

namespace jplg::JPLG_BUILD {

// What more goes through the rotation, in rows under the next state.
enum class Track : std::uint8_t {
  kNothing,
  kState,        // The present state, which comes out filtered.
  kCoordinates,  // Its z and d, which come out in terms of the next state's. Before them, to smooth gaps
                 // whose noise is coupled, come the readings again.
};

template <class V>
struct Step {
  const Stage<V>* stage;
  Spread<V> before, after;
  // For the innovation e, with zeros in the gaps: the residual is whitener e, and the next mean moves by gain e.
  Matrix<V> whitener, gain;
  V log_scale;  // The log density of the readings at zero innovation.
  V failure;
  V spent;  // How many readings went to fix diffuse directions.
  // For each channel, the largest deviation that the state has given it, beside which one may be rounding.
  V* scale;
  // For each state, the most that rounding a unit of it does to a reading, as a share of what is tolerated.
  V* sensitivity;

  // The tracked rows move by tracked_gain e, and leave rotation z' + directions d' + leftover noise.
  Matrix<V> tracked_gain, rotation, directions, leftover;
  int coordinates;        // The first tracked row that is not a reading.
  Matrix<V> by_residual;  // Their covariance with the residual.
  Matrix<V> mixing;       // Under a diffuse start, each row's multiples of the readings after elimination.
  Matrix<V> fixed;        // What d is in terms of z, given the readings and the next d.
  Matrix<V> pivots;       // If the directions were brought to echelon form, a one in the row of each.

  // Once a reading has been weak. Given d, the residual is less by design d.
  Matrix<V> design;
  Rotations<V> rotations;
  Mask<V> turns_weak;
};

// Makes the derivatives by the next state, one to a column, equal to `along` along its diffuse directions, or else
// zero. So they are but for rounding, which would grow through a run of gaps as the directions do.
template <class C, class X>
JPLG_NOINLINE void project(const Matrix<X> by_next, const Step<C>& step, Arena& arena, const Matrix<X> along = {}) {
  const Scope scope(arena);
  const Matrix<X> excess = times(step.after.directions.t(), by_next, arena);
  each_entry(along, [&](int i, int j) { excess(i, j) -= along(i, j); });
  multiply(by_next, step.pivots, excess, Into::kSubtract);
}

// The readings tell of d without fixing it. `others` are the directions of the rows that move by `gain`.
template <class V>
JPLG_NOINLINE void read_weakly(Step<V>& step, const Matrix<V> loadings, const Matrix<V> zero, const Matrix<V> others,
                               const Matrix<V> gain, Arena& arena) {
  const int q = loadings.cols;
  const Real gathered = step.stage->gathered;
  step.design = arena.matrix<V>(loadings.rows, q);
  multiply(step.design, step.whitener, loadings);
  each_entry(loadings, [&](int j, int k) { subtract(others.col(k), loadings(j, k), gain.col(j), gathered); });
  const Matrix<V>& known = step.before.information;
  step.after.information = known ? arena.copy_of(known) : arena.zeros<V>(q, q);
  const Matrix<V> whitened = arena.matrix<V>(loadings.rows, q);
  multiply(whitened, sizes_of(step.whitener, arena), zero);
  step.rotations = inform(step.after.information, step.design, whitened, gathered, step.log_scale, arena);
  step.log_scale -= select(step.turns_weak, step.before.volume, V(0));
  for (int j = 0; j < loadings.rows; ++j) step.spent += select(step.rotations.opens(j), V(1), V(0));
}

// `scale` is that of the stage's last step. The result is in `arena`.
template <class V>
JPLG_NOINLINE const Step<V>* take_step(const Stage<V>& stage, const Spread<V>& before, const V* readings,
                                       const V* scale, Track track, bool smooths, Arena& arena, Arena& scratch) {
  const Scope scope(scratch);
  const int n = before.root.rows;
  const int m = stage.m;
  const int q = before.directions.cols;
  const int top = padded<V>(m);
  const int bottom = top + padded<V>(n);
  const int repeated = smooths && stage.coupled ? top : 0;
  const int tracked = track == Track::kNothing ? 0 : track == Track::kState ? n : repeated + n + q;
  const int rows = tracked > 0 ? bottom + tracked : top + n;
  Arena& work = tracked > 0 ? arena : scratch;

  auto& step = *arena.take<Step<V>>(1);
  step.stage = &stage;
  step.before = before;
  step.spent = 0;
  step.coordinates = repeated;
  step.mixing = step.directions = step.design = step.pivots = {};
  step.after = {{}, {}, {}, before.volume};
  step.turns_weak = false;
  auto* scored = scratch.take<Mask<V>>(m);
  bool gaps = false;
  for (int j = 0; j < m; ++j) {
    scored[j] = is_seen(readings[j]);
    gaps = gaps || !all(scored[j]);
  }

  Matrix<V> body = work.template matrix<V>(rows, n + m).some_cols(0, n);
  multiply(body.some_rows(0, m), stage.H, before.root, Into::kSet, Shape::kLower);
  multiply(body.some_rows(top, n), stage.A, before.root, Shape::kLower);
  const Matrix<V> extra = body.some_rows(bottom, tracked);
  if (track == Track::kState) copy(extra, before.root);
  if (track == Track::kCoordinates) set_identity(extra.some_rows(repeated, n + q));
  if (repeated > 0) copy(extra.some_rows(0, m), body.some_rows(0, m));

  Matrix<V> head = stage.noise.some_rows(0, rows).some_cols(0, m);
  bool eliminated = false;
  bool banded = stage.banded;
  Mask<V> weak = false;
  Bounds<V> bounds;
  const Matrix<V> directions = q > 0 ? arena.zeros<V>(rows, q) : Matrix<V>{};
  if (q > 0) {
    bounds = load(directions, stage.H, before.directions, stage.tolerances, scratch);
    weak = before.is_weak();
    if (!all(weak))
      step.turns_weak = !weak && any_is_weak(directions.some_rows(0, m), bounds.weak, scored, stage.gathered, scratch);
    weak = weak || step.turns_weak;
    carry(directions.some_rows(top, n), stage.A, before.directions, stage.gathered, scratch);
    if (tracked > 0) step.directions = directions.some_rows(bottom, tracked);
    if (track == Track::kState) copy(step.directions, before.directions);
    if (repeated > 0) copy(step.directions.some_rows(0, m), directions.some_rows(0, m));
    for (int k = 0; k < q && track == Track::kCoordinates; ++k) step.directions(repeated + n + k, k) = 1;
    // Substitution mixes the readings' noise into every row, so that noise joins the body.
    const Matrix<V> wide = body.some_cols(0, n + m);
    copy(wide.some_cols(n, m), head);
    step.mixing = work.template matrix<V>(rows, m);
    set_identity(step.mixing);
    for (int j = 0; j < m; ++j) {
      const Choice<V> pivot(directions, j);
      const Mask<V> spent = scored[j] && !weak && pivot.size > V(0);
      if (!any(spent)) continue;
      const Matrix<V> multiples = eliminate(j, pivot, spent, directions, stage.gathered, scratch);
      for (const Matrix<V>& other : {wide, step.mixing})
        multiply(other, multiples, scratch.copy_of(other.some_rows(j, 1).t()).t(), Into::kSubtract);
      step.after.volume += logarithm(select(spent, pivot.size, V(1)));
      scored[j] = scored[j] && !spent;
      step.spent += select(spent, V(1), V(0));
    }
    eliminated = any(step.spent > V(0));
    const Mask<V> idle = !weak && step.spent == V(0);
    if (stage.advances && any(idle)) step.pivots = arena.zeros<V>(n, q);
    const bool rebased =
        step.pivots && rebase(directions, body, top, idle, step.pivots, stage.gathered, step.after.volume);
    if (is_zero(step.pivots)) step.pivots = {};
    banded = banded && !eliminated && !rebased;
    if (track == Track::kCoordinates && !smooths) step.fixed = arena.copy_of(body.some_rows(rows - q, q).t()).t();
    if (eliminated) {
      body = wide;
      head = scratch.zeros<V>(rows, m);
    }
    if (any(weak) || !is_zero(directions.some_rows(top, n))) step.after.directions = directions.some_rows(top, n);
  }
  // A missing reading is skipped. Its column of noise may still drive later rows, so it is kept for them.
  for (int j = 0; j < m && gaps && stage.coupled && !eliminated; ++j) {
    if (all(scored[j])) continue;
    for (int i = 0; i < rows; ++i) body(i, body.cols) = select(scored[j], V(0), head(i, j));
    ++body.cols;
  }

  V* row = scratch.take<V>(2 * body.cols);
  const auto turn = [&](const Matrix<V>& lower, const Matrix<V>& noise, int first_row,
                        const Mask<V>* active) __attribute__((always_inline)) {
    if (!banded) return reflect_rows(lower, noise, body.some_rows(first_row, lower.rows), active, row, scratch);
    for (int j = 0; j < lower.cols; ++j) {
      const Mask<V> wanted = active == nullptr ? Mask<V>(true) : active[j];
      if (!any(wanted)) {
        clear(lower.col(j));
        continue;
      }
      const bool empty = is_zero(noise.col(j).some_rows(j, lower.rows - j));
      if (rotate<V>({&lower(0, j), &noise(0, j), body.some_rows(first_row, lower.rows), j, wanted}, empty, row))
        body = body.some_cols(1, body.cols - 1);
    }
  };
  const Matrix<V> columns = work.template matrix<V>(rows, m);
  turn(columns, head, 0, scored);
  if (tracked > 0) step.leftover = body.some_rows(bottom, tracked);
  const Matrix<V> next = arena.zeros<V>(track == Track::kCoordinates ? rows - top : n, n);
  const Matrix<V> process = stage.noise.some_rows(top, next.rows).some_cols(m, n);
  turn(next, process, top, nullptr);
  step.after.root = next.some_rows(0, n);

  constexpr Real kRootTwoPi = 2.5066282746310002;
  LogProduct<V> deviations;
  V diagonal = 0;
  step.failure = stage.failure;
  step.scale = arena.take<V>(m);
  for (int j = 0; j < m; ++j) {
    V size = 0;
    V noise = 0;
    for (int k = 0; k <= j; ++k) {
      size += abs(columns(j, k));
      noise += abs(stage.noise(j, k));
    }
    step.scale[j] = max(scale[j], select(scored[j], size - noise, V(0)));
    const Mask<V> certain = head(j, j) == V(0) && columns(j, j) <= V(16 * kEpsilon) * max(step.scale[j], size);
    fail(step.failure, scored[j] && certain, V(kSingular));
    deviations.times(select(scored[j], columns(j, j) * V(kRootTwoPi), V(1)));
    diagonal += columns(j, j);
  }
  for (int j = 0; j < n; ++j) diagonal += next(j, j);
  fail(step.failure, !is_finite(diagonal), V(kNotFinite));
  for (int j = 0; j < m && kChecksRounding; ++j)
    fail(step.failure, scored[j] && V(kSwamping) * step.scale[j] > columns(j, j), V(kRounding));
  step.log_scale = -deviations.value();

  step.whitener = arena.matrix<V>(m, m);
  invert_lower(step.whitener, columns.some_rows(0, m), scored);
  step.sensitivity = kChecksRounding ? arena.take<V>(n) : nullptr;
  for (int i = 0; i < n && kChecksRounding; ++i) {
    V most = 0;
    for (int j = 0; j < m; ++j) most = max(most, abs(stage.H(j, i) * step.whitener(j, j)));
    step.sensitivity[i] = V(kSwamping) * most;
  }
  const Matrix<V> gain = arena.matrix<V>(rows - top, m);
  if (eliminated) multiply(step.whitener, scratch.copy_of(step.whitener), step.mixing.some_rows(0, m));
  multiply(gain, columns.some_rows(top, gain.rows), step.whitener, Into::kSet,
           eliminated ? Shape::kFull : Shape::kLower);
  if (eliminated) each_entry(gain, [&](int i, int j) { gain(i, j) -= step.mixing(top + i, j); });
  step.gain = gain.some_rows(0, n);
  if (any(weak))
    read_weakly(step, directions.some_rows(0, m), bounds.zero, directions.some_rows(top, gain.rows), gain, arena);
  if (tracked > 0) {
    step.tracked_gain = gain.some_rows(bottom - top, tracked);
    step.by_residual = columns.some_rows(bottom, tracked);
  }
  if (track == Track::kCoordinates) {
    step.rotation = next.some_rows(bottom - top, tracked);
    step.leftover = body.some_rows(bottom, tracked);
  }
  return &step;
}

}  // namespace jplg::JPLG_BUILD
