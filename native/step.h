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

// The matrix of a step, as it is rotated. The readings' rows come first, and the next state's begin at `top`.
template <class M>
struct Joint {
  M head;  // The readings' columns of the noise.
  M body;  // What comes of the state. There is room for m more columns.
  int top, tracked;

  [[nodiscard]] JPLG_INLINE M tracked_rows(const M& matrix) const {
    return matrix.some_rows(body.rows - tracked, tracked);
  }
};

// What diffuse directions add to a step.
template <class V>
struct DiffusePart {
  Matrix<V> directions;  // Those of each row.
  Bounds<V> bounds;
  Mask<V> weak = false;
  bool eliminated = false, rebased = false;
};

// Spends the readings that fix diffuse directions, and takes them out of `scored`.
template <class V>
JPLG_NOINLINE DiffusePart<V> fix_directions(Step<V>& step, Joint<Matrix<V>>& joint, Mask<V>* scored, Track track,
                                            bool smooths, Arena& arena, Arena& scratch) {
  const Stage<V>& stage = *step.stage;
  const Spread<V>& before = step.before;
  const int n = before.root.rows;
  const int m = stage.m;
  const int q = before.directions.cols;
  const int rows = joint.body.rows;
  const int top = joint.top;
  DiffusePart<V> part;
  const Matrix<V> directions = part.directions = arena.zeros<V>(rows, q);
  part.bounds = load(directions, stage.H, before.directions, stage.tolerances, scratch);
  Mask<V> weak = before.is_weak();
  if (!all(weak)) {
    step.turns_weak =
        !weak && any_is_weak(directions.some_rows(0, m), part.bounds.weak, scored, stage.gathered, scratch);
  }
  part.weak = weak = weak || step.turns_weak;
  carry(directions.some_rows(top, n), stage.A, before.directions, stage.gathered, scratch);
  if (joint.tracked > 0) step.directions = joint.tracked_rows(directions);
  if (track == Track::kState) copy(step.directions, before.directions);
  if (step.coordinates > 0) copy(step.directions.some_rows(0, m), directions.some_rows(0, m));
  for (int k = 0; k < q && track == Track::kCoordinates; ++k) step.directions(step.coordinates + n + k, k) = 1;
  // Substitution mixes the readings' noise into every row, so that noise joins the body.
  const Matrix<V> wide = joint.body.some_cols(0, n + m);
  copy(wide.some_cols(n, m), joint.head);
  step.mixing = (joint.tracked > 0 ? arena : scratch).template matrix<V>(rows, m);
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
  part.eliminated = any(step.spent > V(0));
  const Mask<V> idle = !weak && step.spent == V(0);
  if (stage.advances && any(idle)) step.pivots = arena.zeros<V>(n, q);
  part.rebased =
      step.pivots && rebase(directions, joint.body, top, idle, step.pivots, stage.gathered, step.after.volume);
  if (is_zero(step.pivots)) step.pivots = {};
  if (track == Track::kCoordinates && !smooths) step.fixed = arena.copy_of(joint.body.some_rows(rows - q, q).t()).t();
  if (part.eliminated) {
    joint.body = wide;
    joint.head = scratch.zeros<V>(rows, m);
  }
  if (any(weak) || !is_zero(directions.some_rows(top, n))) step.after.directions = directions.some_rows(top, n);
  return part;
}

// Turns [head, body] into [lower, 0] by plane rotations, from the body's row `first` on. Emptied columns leave it.
template <class V>
JPLG_NOINLINE void rotate_rows(const Matrix<V>& lower, const Matrix<V>& head, Matrix<V>& body, int first,
                               const Mask<V>* active, V* turns) {
  for (int j = 0; j < lower.cols; ++j) {
    const Mask<V> wanted = active == nullptr ? Mask<V>(true) : active[j];
    if (!any(wanted)) {
      clear(lower.col(j));
      continue;
    }
    const bool empty = is_zero(head.col(j).some_rows(j, lower.rows - j));
    if (rotate<V>({&lower(0, j), &head(0, j), body.some_rows(first, lower.rows), j, wanted}, empty, turns))
      body = body.some_cols(1, body.cols - 1);
  }
}

// Sets the step's log scale, its failure and its other measures, from the root of the innovation's covariance.
template <class S, class V>
JPLG_INLINE void measure(Step<V>& step, const Matrix<V> root, const Matrix<V> head, const Matrix<V> next,
                         const Mask<V>* scored, const V* scale, Arena& arena) {
  const V* noise = step.stage->noise_sizes;
  LogProduct<V> deviations;
  V diagonal = 0;
  V failure = step.stage->failure;
  V* scales = step.scale = arena.take<V>(root.cols);
  S::each(0, root.cols, [&](int j) JPLG_INLINED {
    V size = root(j, j);
    S::each(0, j, [&](int k) JPLG_INLINED { size += abs(root(j, k)); });
    scales[j] = max(scale[j], select(scored[j], size - noise[j], V(0)));
    const Mask<V> certain = head(j, j) == V(0) && root(j, j) <= V(16 * kEpsilon) * max(scales[j], size);
    fail(failure, scored[j] && certain, V(kSingular));
    deviations.times(select(scored[j], root(j, j) * V(kRootTwoPi), V(1)));
    diagonal += root(j, j);
  });
  S::each(0, next.cols, [&](int j) JPLG_INLINED { diagonal += next(j, j); });
  fail(failure, !is_finite(diagonal), V(kNotFinite));
  S::each(0, kChecksRounding ? root.cols : 0,
          [&](int j) JPLG_INLINED { fail(failure, scored[j] && V(kSwamping) * scales[j] > root(j, j), V(kRounding)); });
  step.failure = failure;
  step.log_scale = -deviations.value();
}

// With small `Sizes` a step has no diffuse directions and tracks nothing.
template <class S, class V>
JPLG_NOINLINE const Step<V>* sized_step(const Stage<V>& stage, const Spread<V>& before, const V* readings,
                                        const V* scale, Track track, bool smooths, Arena& arena, Arena& scratch) {
  using View = typename S::template View<V>;
  const Scope scope(scratch);
  if (S::kSmall) track = Track::kNothing;
  const int n = S::states(before.root.rows);
  const int m = S::channels(stage.m);
  const int q = S::kSmall ? 0 : before.directions.cols;
  const int top = padded<V>(m);
  const int repeated = track == Track::kCoordinates && smooths && stage.coupled ? top : 0;
  const int tracked = track == Track::kNothing ? 0 : track == Track::kState ? n : repeated + n + q;
  const int rows = top + (tracked > 0 ? padded<V>(n) + tracked : n);
  const View root = S::view(before.root, n, n);
  const View H = S::stored(stage.H, m, n);
  const View noise = S::view(stage.noise, rows, m + n);
  Arena& work = tracked > 0 ? arena : scratch;

  auto& step = *arena.take<Step<V>>(1);
  step.stage = &stage;
  step.before = before;
  step.spent = 0;
  step.coordinates = repeated;
  step.mixing = step.directions = step.design = step.pivots = {};
  step.after = {{}, {}, {}, before.volume};
  step.turns_weak = false;
  Local<Mask<V>, S> of_scored;
  Mask<V>* scored = of_scored.take(m, scratch);
  S::each(0, m, [&](int j) JPLG_INLINED { scored[j] = is_seen(readings[j]); });

  Local<V, S> of_body;
  Joint<View> joint{noise.some_cols(0, m), of_body.matrix(rows, n + m + (S::kSmall ? n : 0), work).some_cols(0, n), top,
                    tracked};
  View& body = joint.body;
  multiply(body.some_rows(0, m), H, root, Into::kSet, Shape::kLower);
  multiply(body.some_rows(top, n), stage.A, root, Shape::kLower);
  DiffusePart<V> diffuse;
  if constexpr (!S::kSmall) {
    const View extra = joint.tracked_rows(body);
    if (track == Track::kState) copy(extra, root);
    if (track == Track::kCoordinates) set_identity(extra.some_rows(repeated, n + q));
    if (repeated > 0) copy(extra.some_rows(0, m), body.some_rows(0, m));
    if (q > 0) diffuse = fix_directions(step, joint, scored, track, smooths, arena, scratch);
  }

  Local<V, S> of_columns;
  const View columns = of_columns.matrix(rows, m, work);
  const View next = arena.matrix<V>(track == Track::kCoordinates ? rows - top : n, n);
  clear(next);
  if constexpr (S::kSmall) {
    body.cols += noise.cols;
    copy(body.some_cols(n, noise.cols), noise);
    orthogonalize(columns, body, 0, scored);
    orthogonalize(next, body, m, nullptr);
  } else {
    // A missing reading is skipped. Its column of noise may still drive later rows, so it is kept for them.
    for (int j = 0; j < m && stage.coupled && !diffuse.eliminated; ++j) {
      if (all(scored[j])) continue;
      for (int i = 0; i < rows; ++i) body(i, body.cols) = select(scored[j], V(0), joint.head(i, j));
      ++body.cols;
    }
    V* row = scratch.take<V>(2 * body.cols);
    const auto turn = [&](const View& lower, const View& head, int first, const Mask<V>* active) {
      if (stage.banded && !diffuse.eliminated && !diffuse.rebased)
        return rotate_rows(lower, head, body, first, active, row);
      reflect_rows(lower, head, body.some_rows(first, lower.rows), active, row, scratch);
    };
    turn(columns, joint.head, 0, scored);
    if (tracked > 0) step.leftover = joint.tracked_rows(body);
    turn(next, noise.some_rows(top, next.rows).some_cols(m, n), top, nullptr);
  }
  step.after.root = next.some_rows(0, n);
  measure<S>(step, columns, joint.head, next, scored, scale, arena);

  const View whitener = step.whitener = arena.matrix<V>(m, m);
  invert_lower<S>(whitener, columns.some_rows(0, m), scored);
  V* sensitivity = step.sensitivity = kChecksRounding ? arena.take<V>(n) : nullptr;
  S::each(0, kChecksRounding ? n : 0, [&](int i) JPLG_INLINED {
    V most = 0;
    S::each(0, m, [&](int j) JPLG_INLINED { most = max(most, abs(H(j, i) * whitener(j, j))); });
    sensitivity[i] = V(kSwamping) * most;
  });
  const View gain = arena.matrix<V>(rows - top, m);
  step.gain = gain.some_rows(0, n);
  if (diffuse.eliminated) multiply(step.whitener, scratch.copy_of(step.whitener), step.mixing.some_rows(0, m));
  multiply(gain, columns.some_rows(top, gain.rows), whitener, Into::kSet,
           diffuse.eliminated ? Shape::kFull : Shape::kLower);
  if constexpr (!S::kSmall) {
    if (diffuse.eliminated) each_entry(gain, [&](int i, int j) { gain(i, j) -= step.mixing(top + i, j); });
    if (const View& all_rows = diffuse.directions; any(diffuse.weak))
      read_weakly(step, all_rows.some_rows(0, m), diffuse.bounds.zero, all_rows.some_rows(top, gain.rows), gain, arena);
    if (tracked > 0) {
      step.tracked_gain = gain.some_rows(gain.rows - tracked, tracked);
      step.by_residual = joint.tracked_rows(columns);
    }
    if (track == Track::kCoordinates) {
      step.rotation = next.some_rows(next.rows - tracked, tracked);
      step.leftover = joint.tracked_rows(body);
    }
  }
  return &step;
}

// `scale` is that of the stage's last step. The result is in `arena`.
template <class V>
JPLG_INLINE const Step<V>* take_step(const Stage<V>& stage, const Spread<V>& before, const V* readings, const V* scale,
                                     Track track, bool smooths, Arena& arena, Arena& scratch) {
  const Step<V>* step = nullptr;
  const bool plain = track == Track::kNothing && !before.directions;
  with_sizes<V>(plain ? before.root.rows : 0, stage.m, [&](auto sizes) JPLG_INLINED {
    step = sized_step<decltype(sizes)>(stage, before, readings, scale, track, smooths, arena, scratch);
  });
  return step;
}

}  // namespace jplg::JPLG_BUILD
