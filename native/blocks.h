// Taking several steps of a constant model as one, for a likelihood.
//
// A block of steps is itself a step of a linear model, with more channels and with correlated noise. Its state is
// made triangular once, where single steps would do that each time, and its mean is multiplied by one power of A.
#pragma once

#include "step.h"

namespace jplg::JPLG_BUILD {

// Two of these steps as one.
template <class V>
JPLG_NOINLINE Stage<V> doubled(const Stage<V>& stage, Arena& arena) {
  const int n = stage.H.cols;
  const int m = stage.m;
  const int top = padded<V>(2 * m);
  Stage<V> out = stage;
  out.m = 2 * m;
  out.coupled = true;
  out.banded = false;
  out.H = arena.zeros<V>(2 * m, n);
  out.noise = arena.zeros<V>(top + padded<V>(n), 2 * m + n);
  out.noise_sizes = arena.take<V>(2 * m);
  const Matrix<V> A = arena.zeros<V>(n, n);
  {
    const Scope scope(arena);
    const Matrix<V> states = stage.noise.some_rows(padded<V>(m), n);
    const Matrix<V> both = above(stage.H, stage.A.dense, arena);
    const Matrix<V> onward = times(both, stage.A.dense, arena);
    place(out.H, 0, stage.H);
    place(out.H, m, onward.some_rows(0, m));
    place(A, 0, onward.some_rows(m, n));

    // The second step passes on the first one's noise, and adds its own.
    const Matrix<V> passed = times(both, states, arena);
    const Matrix<V> lower = arena.zeros<V>(m + n, m + n);
    const Matrix<V> own = above(stage.noise.some_rows(0, m), states, arena);
    reflect_rows<V>(lower, own, passed.some_cols(m, n), nullptr, arena.take<V>(n), arena);
    const Matrix<V> second = beside(passed.some_cols(0, m), lower, arena);
    place(out.noise, 0, stage.reading_noise());
    place(out.noise, m, second.some_rows(0, m));
    place(out.noise, top, second.some_rows(m, n));
  }
  out.A = {A, arena};
  out.add_up_noise();
  return out;
}

// Whether squaring A could lose a digit. The diagonal of |A| |A| does not depend on the states' units.
template <class V>
bool cancels_when_squared(const Matrix<V>& A) {
  Mask<V> large = false;
  for (int i = 0; i < A.rows; ++i) {
    V terms = 0;
    for (int j = 0; j < A.cols; ++j) terms += abs(A(i, j) * A(j, i));
    large = large || terms > V(32);
  }
  return any(large);
}

template <class C>
class Blocks {
 public:
  Blocks() = default;

  // `shared` says that these covariances serve many means.
  JPLG_NOINLINE Blocks(const Group<C>& group, const Stage<C>& single, bool shared, Arena& arena) : stage_(single) {
    const int most = longest(group, single, shared);
    for (; 2 * span <= most && !cancels_when_squared(stage_.A.dense); span *= 2) stage_ = doubled(stage_, arena);
    if (span == 1) return;
    stage_.single = &single;
    zeros_ = arena.zeros<C>(stage_.m, 1);
  }

  // Whether a block is to be tried at this step.
  [[nodiscard]] bool begins(Index t, Index end, const Spread<C>& spread) const {
    return span > 1 && t >= next_try_ && t + span <= end && !spread.directions;
  }

  // Null if single steps would be more accurate, as under a vague prior, or if one of them might fail.
  JPLG_INLINE const Step<C>* take(Index t, const Spread<C>& spread, const C* readings, const Matrix<C>& scale,
                                  Arena& arena, Arena& scratch) {
    const Step<C>* step = take_step(stage_, spread, readings, zeros_.data, Track::kNothing, false, arena, scratch);
    if (!is_accurate(*step, scale)) {
      next_try_ = t + span * patience_;
      patience_ *= 2;
      return nullptr;
    }
    patience_ = 1;
    for (int first = 0; first < stage_.m; first += scale.rows) {
      for (int j = 0; j < scale.rows; ++j) scale[j] = max(scale[j], step->scale[first + j]);
    }
    return step;
  }

  int span = 1;  // The steps in a block.

 private:
  // The work is least with about as many channels as states. One trajectory also waits for each pivot in turn.
  static int longest(const Group<C>& group, const Stage<C>& single, bool shared) {
    const Job& job = group.job;
    if (!job.takes_blocks()) return 1;
    const bool alone = !kInLanes<C> && !shared;
    const int channels = std::max(job.n, alone ? 16 : 4);
    const auto most = static_cast<int>(std::min<Index>({channels / job.m, group.steps / 16, Job::kLongestBlock}));
    const bool keeps_zeros = single.A.sparse() && (!alone || 8 * most * job.m < job.n);
    return keeps_zeros || (shared && job.shifts_vary()) ? 1 : most;
  }

  // A pivot has the rounding of its whole row, and `scale` is that beside which a noiseless reading's is rounding.
  [[nodiscard]] JPLG_INLINE bool is_accurate(const Step<C>& step, const Matrix<C>& scale) const {
    C largest = 0;
    for (int first = 0; first < stage_.m; first += scale.rows) {
      for (int j = 0, i = first; j < scale.rows; ++j, ++i)
        largest = max(largest, (step.scale[i] + stage_.noise_sizes[i] + C(1e-6) * scale[j]) * step.whitener(i, i));
    }
    return all(largest < C(256) && step.failure == C(kOk));
  }

  Stage<C> stage_;
  Matrix<C> zeros_;
  Index next_try_ = 0, patience_ = 1;
};

// What the inputs and offsets add to a block's readings, and to the state after it.
template <class V>
class BlockShifts {
 public:
  BlockShifts(const Group<V>& group, int span, Arena& arena)
      : readings(arena.zeros<V>(span * group.job.m, 1)),
        state(arena.zeros<V>(group.job.n, 1)),
        group_(group),
        of_step_(arena.matrix<V>(group.job.m, 1)),
        next_(arena.matrix<V>(group.job.n, 1)),
        stale_(group.job[kStateOffset] || group.job[kObservationOffset] || group.job.inputs > 0) {}

  template <class C>
  JPLG_INLINE void move_to(Index t, const Stage<C>& block, Shifts<V>& shifts) {
    if (stale_) add_up(t, *block.single, shifts);
  }

  const Matrix<V> readings, state;

 private:
  template <class C>
  JPLG_NOINLINE void add_up(Index t, const Stage<C>& single, Shifts<V>& shifts) {
    clear(state);
    for (int first = 0; first < readings.rows; first += single.m, ++t) {
      shifts.move_to(t);
      const Mask<V> own = group_.owns(t);  // After a trajectory's end its inputs may be anything.
      multiply(of_step_, single.H, state);
      for (int j = 0; j < single.m; ++j) readings[first + j] = of_step_[j] + select(own, shifts.readings[j], V(0));
      multiply(next_, single.A, state);
      for (int i = 0; i < state.rows; ++i) state[i] = next_[i] + select(own, shifts.state[i], V(0));
    }
    stale_ = group_.job.shifts_vary();
  }

  const Group<V>& group_;
  const Matrix<V> of_step_, next_;
  bool stale_;
};

// The log density of a block's readings, without those from after a trajectory's end.
template <class C, class V>
JPLG_NOINLINE V score_of_own(const Step<C>& block, const Group<V>& group, Index t, const V* residual) {
  V score = 0;
  for (int j = 0; j < block.stage->m; ++j) {
    const V inverse = block.whitener(j, j);
    const V density = logarithm(inverse / V(kRootTwoPi)) - V(0.5) * residual[j] * residual[j];
    score += select(group.owns(t + j / group.job.m) && inverse > V(0), density, V(0));
  }
  return score;
}

}  // namespace jplg::JPLG_BUILD
