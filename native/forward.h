// The filter's two passes over a stretch of time: first the covariances, and then the means.
//
// Their numbers may differ in kind: trajectories that share a model and its gaps have one pass of covariances
// in `Real`, and means in `Lanes`. Throughout, C is the covariances' kind of number and V the means'.
#pragma once

#include <algorithm>
#include <array>
#include <utility>
#include <vector>

#include "blocks.h"

namespace jplg::JPLG_BUILD {

// Tells when a recursion has stopped moving. One small move does not show that, since it may converge slowly or
// drift. It must stay put for an eighth of the time that it has run; and unless it repeats itself exactly, for so
// large a share of the record that a drift within the bound could not come to anything.
template <class V>
class Settling {
 public:
  Settling() = default;
  Settling(int size, Index steps, Arena& arena)
      : earlier_(arena.zeros<V>(size, size)),
        recent_(arena.zeros<V>(size, size)),
        longer_(steps >> (sizeof(Real) == 8 ? 20 : 7)) {}

  void restart() { age_ = since_ = 0; }
  [[nodiscard]] bool settled() const {
    return since_ > 0 && age_ - since_ >= 4 + since_ / 8 + (repeats_ ? 0 : longer_);
  }

  // `rounding(i)(j)` bounds the move of an entry that counts as none.
  template <class Rounding>
  JPLG_INLINE void watch(const Matrix<V>& now, Rounding rounding, int steps = 1) {
    age_ += steps;
    Mask<V> same = true;
    for (int i = 0; i < now.rows && since_ > 0; ++i) {
      Mask<V> still = true;
      const auto bound = rounding(i);
      for (int j = 0; j <= i; ++j) {
        still = still && abs(now(i, j) - earlier_(i, j)) <= bound(j);
        same = same && now(i, j) == recent_(i, j);
      }
      if (!all(still)) since_ = 0;
    }
    repeats_ = all(same);
    if (since_ == 0 && age_ % 4 == 0) {
      copy(earlier_, now);
      since_ = age_;
    }
    // Brent's method: renewing it at each power of two finds a cycle of any length, whenever that begins.
    if (const Index wait = age_ - since_; since_ > 0 && (wait & (wait - 1)) == 0) copy(recent_, now);
  }

  // A small pivot is the deviation of a combination of the states, which a sensor may read. It must be still too.
  void watch_root(const Matrix<V>& root, int steps = 1) {
    const auto rounding = [&](int i) JPLG_INLINED {
      const V bound = V(16 * kEpsilon) * largest_in_row(root, i);
      const V own = min(bound, max(V(1e-3) * root(i, i), V(1e-3) * bound));
      return [=](int j) { return j == i ? own : bound; };
    };
    watch(root, rounding, steps);
  }

  [[nodiscard]] Settling copied(Arena& arena) const {
    Settling other = *this;
    other.earlier_ = arena.copy_of(earlier_);
    other.recent_ = arena.copy_of(recent_);
    return other;
  }

 private:
  Matrix<V> earlier_, recent_;
  Index longer_ = 0, age_ = 0, since_ = 0;
  bool repeats_ = false;
};

// The steps from `begin` to `end`, with one entry for each stage. Settled steps repeat an entry.
template <class C>
struct Stretch {
  Index begin = 0, end = 0;
  int stages = 1;
  int span = 1;  // The steps that an entry covers. Only a likelihood takes blocks of them.
  std::vector<const Step<C>*> steps;

  [[nodiscard]] JPLG_INLINE Index position(Index t, int stage = 0) const { return (t - begin) * stages + stage; }
  [[nodiscard]] JPLG_INLINE const Step<C>* const* at(Index t) const { return &steps[position(t)]; }
};

template <class C>
class Covariances {
 public:
  // All that is needed to resume.
  struct State {
    Index t;
    Spread<C> spread;
    Matrix<C> scale;
    Settling<C> settling;

    [[nodiscard]] State copied(Arena& arena) const {
      return {t, spread.copied(arena), arena.copy_of(scale), settling.copied(arena)};
    }
  };

  JPLG_NOINLINE Covariances(const Group<C>& group, const Readings<C>& readings, Arena& arena, bool shared = false)
      : job_(group.job), readings_(readings), system_(group, arena) {
    const int n = job_.n;
    root_ = arena.matrix<C>(n, n);
    directions_ = arena.zeros<C>(n, job_.diffuse);
    information_ = arena.zeros<C>(job_.diffuse, job_.diffuse);
    group.read(directions_, kDirections);
    group.read(information_, kInformation);
    const bool weak = !is_zero(information_);
    state = {0,
             {root_, weak || !is_zero(directions_) ? directions_ : Matrix<C>{}, weak ? information_ : Matrix<C>{}},
             arena.zeros<C>(job_.m, 1),
             Settling<C>(n, job_.steps, arena)};

    group.read({&state.spread.volume, 1, 1, 1, 0}, kVolume);

    if (job_.stages > 0) blocks_ = {group, *system_.at(0, arena), shared, arena};

    const Scope scope(arena);
    const Slot slot = job_[kInitialRoot] ? kInitialRoot : kInitialCov;
    const Matrix<C> given = arena.zeros<C>(n, job_[slot].cols);
    group.read(given, slot);
    if (slot == kInitialCov) {
      failure = select(semidefinite_root(root_, given, arena, job_.rounding), C(kOk), C(kInvalidModel));
    } else if (job_[kInitialScale]) {  // A belief, whose root is triangular.
      copy(root_, given);
    } else {
      lower_root(root_, given, arena);
    }
    const Stage<C>* stages = system_.at(0, arena);
    for (int k = 0; k < n; ++k) {
      C size = 0;
      for (int j = 0; j <= k; ++j) size += abs(root_(k, j));
      for (int i = 0; i < job_.m; ++i)
        state.scale[i] += abs(stages[i / job_.per_stage].H(i % job_.per_stage, k)) * size;
    }
    if (job_[kInitialScale]) {  // Its covariance may have been replaced by one that is singular.
      const Matrix<C> terms = arena.copy_of(state.scale);
      group.read(state.scale, kInitialScale);
      for (int i = 0; i < job_.m; ++i) {
        const int j = i % job_.per_stage;
        const Mask<C> noiseless = stages[i / job_.per_stage].noise(j, j) == C(0);
        state.scale[i] = max(state.scale[i], select(noiseless, terms[i], C(0)));
      }
    }
    for (int s = 0; s < job_.stages; ++s) fail(failure, true, stages[s].failure);
  }

  // Runs on to `end`, or until the steps fill `bytes` of the arena, or their span changes.
  JPLG_NOINLINE void run(Stretch<C>& stretch, Index end, std::size_t bytes, Arena& arena, Arena& scratch) {
    const int stages = stretch.stages = job_.stages;
    const Track track = tracked();
    const std::size_t limit = arena.used() + bytes;
    std::vector<const Step<C>*>& steps = stretch.steps;
    steps.clear();
    Index t = stretch.begin = state.t;
    Spread<C> spread = state.spread.copied(arena);
    const bool in_blocks = blocks_.begins(t, end, spread);
    const int span = stretch.span = in_blocks ? blocks_.span : 1;
    if (std::exchange(span_, span) != span) state.settling.restart();
    for (; t < end && (t == stretch.begin || arena.used() < limit); t += span) {
      if (blocks_.begins(t, end, spread) != in_blocks) break;
      if (t < span || !same_gaps(t, span)) state.settling.restart();
      const bool settled = state.settling.settled();
      if (settled && t > stretch.begin) {
        for (int s = 0; s < stages; ++s) steps.push_back(steps[steps.size() - stages]);
        continue;
      }
      job_.call.stop_if_interrupted();
      if (in_blocks) {
        const Step<C>* block = blocks_.take(t, spread, readings_.at(t), state.scale, arena, scratch);
        if (block == nullptr) break;
        steps.push_back(block);
        spread.root = block->after.root;
      }
      const Stage<C>* stage = system_.at(t, arena);
      for (int s = 0; s < stages && !in_blocks; ++s, ++stage) {
        C* scale = &state.scale[stage->first_channel];
        steps.push_back(take_step(*stage, spread, readings_.at(t) + stage->first_channel, scale, track,
                                  job_.tracks_readings, arena, scratch));
        spread = steps.back()->after;
        for (int j = 0; j < stage->m; ++j) scale[j] = steps.back()->scale[j];
      }
      if (!settled && !system_.varies && !spread.directions) state.settling.watch_root(spread.root, span);
    }
    state.t = stretch.end = t;
    copy(root_, spread.root);
    if (spread.directions) copy(directions_, spread.directions);
    if (spread.information) copy(information_, spread.information);
    state.spread = {root_, spread.directions ? directions_ : Matrix<C>{},
                    spread.information ? information_ : Matrix<C>{}, spread.volume};
  }

  [[nodiscard]] int longest_span() const { return blocks_.span; }

  State state;
  C failure = kOk;

 private:
  [[nodiscard]] Track tracked() const {
    if (job_.call.verb == Verb::kSmooth || job_.adjoint) return Track::kCoordinates;
    return (job_[kMean] || job_[kCov]) && !job_[kReadoutMatrix] ? Track::kState : Track::kNothing;
  }

  [[nodiscard]] JPLG_INLINE bool same_gaps(Index t, int span) const {
    const C* now = readings_.at(t);
    const C* before = readings_.at(t - span);
    Mask<C> changed = false;
    for (int j = 0; j < span * job_.m; ++j) changed = changed || is_seen(now[j]) != is_seen(before[j]);
    return !any(changed);
  }

  const Job& job_;
  const Readings<C>& readings_;
  System<C> system_;
  Blocks<C> blocks_;
  int span_ = 1;  // That of the last stretch.
  Matrix<C> root_, directions_, information_;
};

// What the pass of the means leaves, in one column for each entry of a stretch. `means` and `sums` have one more.
template <class V>
struct Trail {
  Matrix<V> means, innovations;
  Matrix<V> residuals;  // For the gradient, those at d = 0.
  Matrix<V> sums;       // The readings' side of the information about d.
  V* scores;            // For each step, its log density, or minus infinity after a failure.
};

// One stage of the means' pass. Each function returns the sum of the squared residuals.
template <class V>
struct MeanStep {
  V* x;
  const V *y, *reading_shift;
  V *state_shift, *innovation, *residual, *next;

  template <class C>
  [[nodiscard]] JPLG_INLINE V take(const Step<C>& step) const {
    const Stage<C>& stage = *step.stage;
    apply(innovation, stage.H, x);
    apply(next, stage.A, x);
    for (int j = 0; j < stage.m; ++j)
      innovation[j] = select(is_seen(y[j]), y[j] - (innovation[j] + reading_shift[j]), V(0));
    apply<Into::kSet, Shape::kLeftLower>(residual, step.whitener, innovation);
    for (int i = 0; i < stage.H.cols; i += kPackRows<V>) as<Pack<V>>(next[i]) += as<Pack<V>>(state_shift[i]);
    apply<Into::kAdd>(next, step.gain, innovation);
    V squares = 0;
    for (int j = 0; j < stage.m; ++j) squares += residual[j] * residual[j];
    return squares;
  }

  // The same for so few states that they stay in registers.
  template <int kStates, class S, class C>
  [[nodiscard]] JPLG_INLINE V take_small(const Step<C>& step) const {
    const int m = S::channels(step.stage->m);
    const Matrix<C> A = S::stored(step.stage->A.dense, kStates, kStates);
    const Matrix<C> H = S::stored(step.stage->H, m, kStates);
    const Matrix<C> gain = S::view(step.gain, kStates, m);
    const Matrix<C> whitener = S::stored(step.whitener, m, m);
    std::array<V, kStates> now;
    std::array<V, kStates> sums;
    JPLG_UNROLL for (int i = 0; i < kStates; ++i) {
      now[i] = x[i];
      sums[i] = state_shift[i];
    }
    JPLG_UNROLL for (int k = 0; k < kStates; ++k) {
      JPLG_UNROLL for (int i = 0; i < kStates; ++i) sums[i] += A(i, k) * now[k];
    }
    V squares = -Real{0};
    S::each(0, m, [&](int j) JPLG_INLINED {
      V predicted = reading_shift[j];
      JPLG_UNROLL for (int k = 0; k < kStates; ++k) predicted += H(j, k) * now[k];
      const V error = innovation[j] = select(is_seen(y[j]), y[j] - predicted, V(0));
      JPLG_UNROLL for (int i = 0; i < kStates; ++i) sums[i] += gain(i, j) * error;
      V whitened = whitener(j, j) * error;
      S::each(0, j, [&](int k) JPLG_INLINED { whitened += whitener(j, k) * innovation[k]; });
      residual[j] = whitened;
      squares += whitened * whitened;
    });
    JPLG_UNROLL for (int i = 0; i < kStates; ++i) next[i] = sums[i];
    return squares;
  }
};

template <class V>
class Means {
 public:
  struct State {
    Matrix<V> mean, sums;
    V total, rounding, status;

    [[nodiscard]] State copied(Arena& arena) const {
      return {arena.copy_of(mean), arena.copy_of(sums), total, rounding, status};
    }
  };

  template <class C>
  JPLG_NOINLINE Means(const Group<V>& group, const Readings<V>& readings, const Covariances<C>& covariances,
                      Arena& arena)
      : group(group),
        readings(readings),
        shifts(group, arena),
        state{arena.zeros<V>(group.job.n, 1), arena.zeros<V>(group.job.diffuse, 1), 0, 0, 0},
        block_shifts_(group, covariances.longest_span(), arena),
        zeros_(arena.zeros<V>(group.job.n, 1)),
        before_(arena.zeros<V>(group.job.n, 1)),
        unexplained_(arena.zeros<V>(group.job.per_stage, 1)) {
    const Job& job = group.job;
    group.read(state.mean, kInitialMean);
    group.read(state.sums, kSums);
    for (int k = 0; k < kWidth<V>; ++k) {
      lane(state.status, k) =
          static_cast<Real>(job[kInitialStatus] ? job.batch.integer(kInitialStatus, group.members[k].index) : 0);
    }
    fail(state.status, true, V(covariances.failure));
  }

  // Without `keep`, the trail has only the last step.
  template <class C>
  JPLG_NOINLINE Trail<V> run(const Stretch<C>& stretch, bool keep, Arena& arena) {
    const Job& job = group.job;
    const int n = job.n;
    const Index end = std::min(stretch.end, group.steps);
    const auto entries = static_cast<int>(keep ? stretch.position(end) : 1);
    const int m = job.per_stage * stretch.span;
    const Trail<V> trail{arena.matrix<V>(n, entries + 1), arena.matrix<V>(m, entries), arena.matrix<V>(m, entries),
                         arena.matrix<V>(job.diffuse, entries + 1), arena.take<V>(entries)};
    copy(trail.means.col(0), state.mean);
    if (job.diffuse > 0) copy(trail.sums.col(0), state.sums);
    with_sizes<V>(job.diffuse == 0 || stretch.span > 1 ? n : 0, job.m * stretch.span,
                  [&](auto sizes) JPLG_INLINED { run_steps<decltype(sizes)>(stretch, end, trail, keep); });
    return trail;
  }

  // Writes each trajectory's log-likelihood and status.
  JPLG_NOINLINE void finish() {
    const Job& job = group.job;
    const bool varies = job.any_varies(kA, kObservationOffset);
    for (int k = 0; k < group.count; ++k) {
      Real& status = lane(state.status, k);
      if (status != kOk || varies || group.members[k].length == 0) status = blame(k, status);
      job.batch.integer(kStatus, group.members[k].index) = static_cast<std::int32_t>(status);
      if (job[kLogLikelihood]) *group.start(kLogLikelihood, k) = status == kOk ? lane(state.total, k) : -kInfinity;
      if (status != kOk && !job.scores_only()) spoil(k);
    }
  }

  const Group<V>& group;
  const Readings<V>& readings;
  Shifts<V> shifts;
  State state;

 private:
  // A move that is lost stays so for many steps.
  static constexpr int kMovesChecked = 32;

  template <class S, class C>
  JPLG_NOINLINE void run_steps(const Stretch<C>& stretch, Index end, const Trail<V> trail, bool keep) {
    const int n = S::states(group.job.n);
    const int stages = S::kSmall ? 1 : stretch.stages;
    const int span = stretch.span;
    const Step<C>* const* steps = stretch.steps.data();
    const V* reading_shift = span > 1 ? block_shifts_.readings.data : shifts.readings.data;
    V* state_shift = span > 1 ? block_shifts_.state.data : shifts.state.data;
    V* x = trail.means.data;
    V* next = x + trail.means.across;
    V* innovation = trail.innovations.data;
    V* residual = trail.residuals.data;
    V total = state.total;
    V rounding = state.rounding;
    Mask<V> own = true;
    Mask<V> counts = true;  // Where the step is the trajectory's own, and none has failed.
    for (Index t = stretch.begin, change = t; t < end; t += span, steps += stages) {
      if (t >= change) {
        own = group.owns(t);
        counts = own && state.status == V(kOk);
        change = group.next_end(t);
      }
      span > 1 ? block_shifts_.move_to(t, *steps[0]->stage, shifts) : shifts.move_to(t);
      V score = -Real{0};
      C failed = kOk;
      V swamping = 0;
      S::each(0, stages, [&](int s) JPLG_INLINED {
        const Step<C>& step = *steps[s];
        const int first = S::kSmall ? 0 : step.stage->first_channel;
        V* shift = s + 1 == stages ? state_shift : zeros_.data;
        const MeanStep<V> move{x, readings.at(t) + first, reading_shift + first, shift, innovation, residual, next};
        V squares;
        const auto small = [&](auto size)
                               JPLG_INLINED { squares = move.template take_small<decltype(size)::value, S>(step); };
        if (!with_states<V, S>(n, small)) squares = move.take(step);
        if (!S::kSmall && step.design) {
          if constexpr (kChecksRounding) swamping = max(swamping, V(kSwamping) * sqrt(squares));
          squares = unexplained(step, residual);
          if (keep) copy(trail.sums.col(static_cast<int>(stretch.position(t, s)) + 1), state.sums);
        }
        score += step.log_scale - V(0.5) * squares;
        if constexpr (kChecksRounding) {
          swamping = max(swamping, swamping_of<S>(step, x));
          if (s == 0 && t % kMovesChecked == 0) copy(before_, Matrix<V>{x, n, 1, 1, 0});
        }
        failed = s == 0 ? step.failure : select(failed == C(kOk), step.failure, failed);
        std::swap(x, next);
        if (keep) {
          next = x + trail.means.across;
          innovation += trail.innovations.across;
          residual += trail.residuals.across;
        }
      });
      if (t + span > change) score = score_of_own(*steps[0], group, t, residual);
      V everything = score;
      S::each(0, n, [&](int i) JPLG_INLINED { everything += x[i]; });
      Mask<V> rounded = kChecksRounding ? swamping > V(1) : Mask<V>(false);
      if (kChecksRounding && t % kMovesChecked == 0 && !group.job[kUnchecked])
        rounded = rounded || loses_move(steps, x);
      if (any(failed != C(kOk)) || any(!is_finite(everything) || rounded)) {
        fail(state.status, own, V(failed));
        fail(state.status, own && !is_finite(everything), V(kNotFinite));
        fail(state.status, own && rounded, V(kRounding));
        counts = own && state.status == V(kOk);
      }
      if (keep) trail.scores[t - stretch.begin] = select(counts, score, select(own, V(-kInfinity), V(0)));
      // Kahan's summation: over a million steps in float32, a plain total would be thousands of nats out.
      const V term = select(counts, score, V(0)) - rounding;
      rounding = (total + term) - total - term;
      total += term;
    }
    copy(state.mean, Matrix<V>{x, n, 1, 1, 0});
    state.total = total;
    state.rounding = rounding;
  }

  // The sum of the squares of the residuals that are left when d is estimated.
  template <class C>
  JPLG_NOINLINE V unexplained(const Step<C>& step, V* residual) {
    const int m = step.stage->m;
    V* left = group.job.call.verb == Verb::kScores || group.job.adjoint ? unexplained_.data : residual;
    for (int j = 0; j < m; ++j) left[j] = residual[j];
    step.rotations.turn(state.sums.data, left);
    V squares = 0;
    for (int j = 0; j < m; ++j) squares += left[j] * left[j];
    return squares;
  }

  // Above one if the rounding of some reading's prediction swamps its deviation.
  template <class S, class C>
  [[nodiscard]] JPLG_INLINE V swamping_of(const Step<C>& step, const V* x) const {
    V sum = 0;
    S::each(0, S::states(group.job.n), [&](int i) JPLG_INLINED { sum += step.sensitivity[i] * abs(x[i]); });
    const V* sizes = &shifts.sizes[step.stage->first_channel];
    for (int j = 0; j < step.stage->m && shifts.reach_readings; ++j)
      sum = max(sum, V(kSwamping) * abs(V(step.whitener(j, j))) * sizes[j]);
    return sum;
  }

  // For the step from `before_` to `after`.
  template <class C>
  [[nodiscard]] JPLG_NOINLINE Mask<V> loses_move(const Step<C>* const* steps, const V* after) const {
    const int n = group.job.n;
    const Step<C>& last = *steps[group.job.stages - 1];
    const Stage<C>& stage = *last.stage;
    Mask<V> lost = false;
    for (int i = 0; i < n; ++i) {
      if (!any(abs(after[i] - before_[i]) < V(16 * kEpsilon) * abs(before_[i]))) continue;
      Mask<C> moved = false;
      for (int j = 0; j < n; ++j) moved = moved || stage.A.dense(i, j) != C(i == j ? 1 : 0);
      const V noise = row_variance(stage.noise, padded<C>(stage.m) + i);
      lost = lost || swamps_move<V>(before_[i], after[i], row_variance(steps[0]->before.root, i),
                                    row_variance(last.after.root, i), noise, Mask<V>(moved) || shifts.state[i] != V(0));
    }
    return lost;
  }

  // Makes a failed trajectory's estimates NaN. Covariances that the batch shares stay.
  void spoil(int k) const {
    const Job& job = group.job;
    for (const Slot slot : {kMean, kCov, kPredictedMean, kPredictedCov, kObservationMean, kObservationCov, kInnovation,
                            kResidual, kLagOneCov, kFinalMean}) {
      const Array& array = job[slot];
      if (!array || !std::equal(array.batch, array.batch + job.call.batch_rank, job[kStatus].batch)) continue;
      std::fill_n(group.start(slot, k), array.steps * array.rows * array.cols, kNaN);
    }
  }

  // A number that is not finite shows as an overflow, or not at all if it is in a step that went unused.
  [[nodiscard]] Real blame(int k, Real status) {
    const Job& job = group.job;
    const auto holds = [&](Slot slot, auto wrong) {
      const Real* first = group.input(slot, k);
      return std::any_of(first, first + job[slot].steps * job[slot].rows * job[slot].cols, wrong);
    };
    if (status != kOk && holds(kY, [](Real x) { return std::isinf(x); })) return kInvalidData;
    if (job[kInitialStatus] && job.batch.integer(kInitialStatus, group.members[k].index) != kOk) return status;
    for (const Slot slot : {kA, kH, kNoiseRoot, kInitialRoot, kInitialMean, kB, kD, kStateOffset, kObservationOffset}) {
      if (!job[slot] || (slot == kInitialRoot || slot == kInitialMean ? job[kInitialScale].given : false)) continue;
      const bool passed = k > 0 && lane(state.status, k - 1) == kOk && group.start(slot, k) == group.start(slot, k - 1);
      const bool suspect = status != kOk || (job[slot].varies() && !passed) || group.members[k].length == 0;
      if (suspect && holds(slot, [](Real x) { return !std::isfinite(x); })) return kInvalidModel;
    }
    return status;
  }

  BlockShifts<V> block_shifts_;
  const Matrix<V> zeros_, before_, unexplained_;
};

}  // namespace jplg::JPLG_BUILD
