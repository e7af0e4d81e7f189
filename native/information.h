// The part of the log-likelihood's gradient that does not depend on the readings' values.
//
// Going backwards, r and N are the score and the information of the later readings about the predicted state.
// With ρ and Ω the same for the vector (y[t], x[t+1]), the derivatives at a step are ρ by its mean,
// (ρρᵀ - Ω) / 2 by its covariance, and ρ x̂ᵀ - Ω [H; A] P by the matrix [H; A], where x̂ is the smoothed state
// and P = U Uᵀ the predicted covariance. This file has the terms in Ω, and scores.h those in ρ.
//
// Where a vague prior collapses, N is tiny along the directions in which P is huge, and their product is lost to
// rounding. So from there back to the start, M = N U is carried too, through the forward pass's rotations.
#pragma once

#include "cancellation.h"
#include "forward.h"

namespace jplg::JPLG_BUILD {

// Terms of the derivatives, added up over some steps. A stage's rows are its readings', padded, then the state's.
template <class V>
struct Sums {
  Sums(const Job& job, int top, Arena& arena) : stages(arena.take<Stage>(job.stages)) {
    const int rows = top + job.n;
    for (int s = 0; s < job.stages; ++s) {
      stages[s].matrix = job[by(kA)] || job[by(kH)] ? arena.zeros<V>(rows, job.n) : Matrix<V>{};
      stages[s].by_readings = arena.zeros<V>(rows, job.per_stage);
    }
    if (job[by(kQ)]) Q = arena.zeros<V>(job.n, job.n);
    if (job[by(kR)] && job.stages > 1) R = arena.zeros<V>(job.m, job.m);
  }

  struct Stage {
    Matrix<V> matrix, by_readings;
  };
  Stage* stages;
  Matrix<V> Q;
  Matrix<V> R;  // Below the diagonal, between the readings of different stages.
};

// What scores.h needs of a step at which M is carried, which is called careful, or which has diffuse directions.
template <class C>
struct Unusual {
  const Step<C>* tracked = nullptr;
  bool careful = false;
  // With Λ the map from the innovation to the diffuse coordinates that it fixes: Cov[(y, x'), y] Λᵀ, and Ω times it.
  Matrix<C> spread, informed;
  // At the first weak step: what the uncertainty of d adds to the derivative by the directions.
  Matrix<C> by_directions;
};

template <class C>
struct Informed {
  struct Interval {
    Index begin, end;
    Sums<C> sums;
  };
  std::vector<Interval> intervals;  // The latest first.
  std::vector<Unusual<C>> unusual;  // For each entry of the stretch, up to the last that is.
  Matrix<C> N;                      // At the stretch's beginning.
  Mask<C>* collapsed;               // At the start, the columns of U for which M tells N best. Null if none.
  Mask<C> imprecise;                // Whether float32 may have lost the derivatives of the steps so far.
};

template <class C>
class Information {
 public:
  using Result = Informed<C>;

  Information(const Group<C>& group, const Readings<C>& readings, Arena& arena)
      : group_(group),
        job_(group.job),
        readings_(readings),
        top_(padded<C>(job_.per_stage)),
        by_matrices_(job_[by(kA)] || job_[by(kH)]),
        needs_root_(by_matrices_ || job_[by(kInitialCov)] || job_[by(kInitialMean)]),
        N_(arena.zeros<C>(job_.n, job_.n)),
        M_(arena.zeros<C>(job_.n, job_.n)),
        d_root_(arena.zeros<C>(job_.diffuse, job_.diffuse)),
        d_scores_(arena.zeros<C>(job_.n, job_.diffuse)),
        d_coordinates_(arena.zeros<C>(job_.n, job_.diffuse)),
        d_readings_(arena.zeros<C>(job_.m, job_.diffuse)),
        settling_(job_.n, job_.steps, arena),
        cancellation_(job_, arena) {}

  JPLG_NOINLINE void run(const Stretch<C>& stretch, Result& found, Arena& arena, Arena& scratch) {
    found.intervals.clear();
    found.unusual.clear();
    // Short sums keep their digits in float32.
    const Index longest = job_.any_varies(by(kA), by(kObservationOffset)) ? 1 : 1024;
    for (Index end = stretch.end, begin = end; end > stretch.begin; end = begin) {
      begin = std::max(stretch.begin, end - longest);
      for (const Member& member : group_.members) begin = member.length < end ? std::max(begin, member.length) : begin;
      if (group_.ends_at(end)) forget(!group_.owns(end), *stretch.at(end - 1)[job_.stages - 1], scratch);
      const Sums<C> sums(job_, top_, arena);
      found.intervals.push_back({begin, end, sums});
      for (Index t = end - 1; t >= begin; --t) {
        job_.call.stop_if_interrupted();
        const Step<C>* const* steps = stretch.at(t);
        if (is_careful() || t + 1 == stretch.end || *steps != *stretch.at(t + 1)) settling_.restart();
        Real repeats = 1;
        for (; settling_.settled() && t > begin && *stretch.at(t - 1) == *steps; --t) ++repeats;
        const Scope scope(scratch);
        later_readings_ = sums.R ? scratch.zeros<C>(job_.m, job_.n) : Matrix<C>{};
        for (int s = job_.stages - 1; s >= 0; --s) {
          if (steps[s]->pivots) project_information(*steps[s], scratch);
          Unusual<C> unusual = prepare(*steps[s], t, arena, scratch);
          with_sizes<C>(cancelled_ ? 0 : job_.n, job_.m, [&](auto sizes) JPLG_INLINED {
            step_back<decltype(sizes)>(*steps[s], unusual, sums, s, repeats, scratch);
          });
          if (steps[s]->design) step_back_d(*steps[s], unusual, sums, s, t + s == 0, arena, scratch);
          if (unusual.tracked == nullptr && !unusual.by_directions) continue;
          const auto at = static_cast<std::size_t>(stretch.position(t, s));
          if (found.unusual.empty()) found.unusual.resize(at + 1);
          found.unusual[at] = unusual;
        }
        settling_.watch(
            N_, [&](int i) { return [&, i](int j) { return C(16 * kEpsilon) * sqrt(abs(N_(i, i) * N_(j, j))); }; });
      }
    }
    // These derivatives are in nats, of which the value too may lose a few hundredths at a step.
    found.imprecise = is_d_imprecise_ || cancellation_.exceeds(0.03);
    found.N = arena.copy_of(N_);
    found.collapsed = nullptr;
    if (is_careful() && stretch.begin == 0) solve_at_start(stretch.steps[0]->before.root, found, arena);
  }

 private:
  [[nodiscard]] bool is_careful() const { return cancelled_ && needs_root_; }

  // N from M = N U, along the coordinates of the prior that the readings tell much about.
  void solve_at_start(const Matrix<C>& U, Result& found, Arena& arena) const {
    const int n = job_.n;
    const Matrix<C>& N = found.N;
    found.collapsed = arena.take<Mask<C>>(n);
    for (int j = n - 1; j >= 0; --j) {
      C explained = 0;
      for (int k = j; k < n; ++k) explained += U(k, j) * M_(k, j);
      const Mask<C> collapsed = found.collapsed[j] = explained > C(0.01) && U(j, j) > C(0.001) * largest_in_row(U, j);
      for (int i = 0; i < n; ++i) {
        C rest = M_(i, j);
        for (int k = j + 1; k < n; ++k) rest -= N(i, k) * U(k, j);
        N(i, j) = select(collapsed, rest / U(j, j), N(i, j));
      }
      for (int i = 0; i < n; ++i) N(j, i) = select(collapsed, N(i, j), N(j, i));
    }
  }

  void forget(const Mask<C>& where, const Step<C>& last, Arena& scratch) {
    clear_where<C>(where, {N_, M_, d_root_, d_scores_, d_coordinates_});
    settling_.restart();
    if (!last.after.information) return;
    const Scope scope(scratch);
    const Matrix<C> root = inverse_root(last.after.information, scratch);
    each_entry(root, [&](int i, int j) { d_root_(i, j) = select(where, root(i, j), d_root_(i, j)); });
    for (int k = 0; k < root.rows; ++k) {
      const C condition = largest_in_row(root, k) * largest_in_row(last.after.information, k);
      is_d_imprecise_ = is_d_imprecise_ || (where && condition > C(100));
    }
  }

  void project_information(const Step<C>& step, Arena& scratch) const {
    project(N_, step, scratch);
    copy(N_, scratch.copy_of(N_.t()));
    project(N_, step, scratch);
    project(M_, step, scratch);
  }

  // Whether N times the step's covariance would lose more than a quarter of its digits.
  [[nodiscard]] bool cancels(const Matrix<C>& root, const Mask<C>& own) const {
    constexpr Real kLimit = sizeof(Real) == 8 ? 8192 : 54;  // The fourth root of 1 / epsilon.
    Mask<C> large = false;
    for (int i = 0; i < job_.n; ++i) {
      C variance = 0;
      for (int j = 0; j <= i; ++j) variance += root(i, j) * root(i, j);
      large = large || N_(i, i) * variance > C(kLimit);
    }
    return any(large) && any(large && own);
  }

  Unusual<C> prepare(const Step<C>& step, Index t, Arena& arena, Arena& scratch) {
    Unusual<C> unusual;
    if (!needs_root_ && !kChecksRounding) return unusual;
    if (!cancelled_ && cancels(step.before.root, true) && cancels(step.before.root, group_.owns(t))) {
      cancelled_ = true;
      if (needs_root_) multiply(M_, N_, step.after.root, Into::kSet, Shape::kLower);
    }
    unusual.careful = is_careful();
    const bool diffuse = by_matrices_ && step.before.directions && !all(step.after.is_weak());
    if (!unusual.careful && !diffuse) return unusual;
    const Stage<C>& stage = *step.stage;
    unusual.tracked = take_step(stage, step.before, readings_.at(t) + stage.first_channel, step.scale,
                                Track::kCoordinates, false, arena, scratch);
    if (diffuse) prepare_diffuse(step, unusual, arena, scratch);
    return unusual;
  }

  void prepare_diffuse(const Step<C>& step, Unusual<C>& unusual, Arena& arena, Arena& scratch) const {
    const Scope scope(scratch);
    const Stage<C>& stage = *step.stage;
    const int n = job_.n;
    const int q = job_.diffuse;
    const int m = stage.m;
    const Matrix<C> mixing = unusual.tracked->mixing;
    const Matrix<C> minus_fixes = mixing.some_rows(mixing.rows - q, q).t();
    const Matrix<C>& U = step.before.root;
    const Matrix<C> state = times(U, unusual.tracked->fixed.t(), scratch);
    const Matrix<C> noise = times(stage.reading_noise().t(), minus_fixes, scratch);
    const Matrix<C> spread = unusual.spread = arena.zeros<C>(top_ + n, q);
    const Matrix<C> of_readings = spread.some_rows(0, m);
    const Matrix<C> of_state = spread.some_rows(top_, n);
    multiply(of_readings, stage.H, state);
    multiply(of_readings, stage.reading_noise(), noise, Into::kAdd);
    multiply(of_state, stage.A, state);
    multiply(of_state, stage.noise.some_rows(padded<C>(m), n).some_cols(0, m), noise, Into::kAdd);
    each_entry(spread, [&](int i, int j) { spread(i, j) = -spread(i, j); });

    const Matrix<C> informed = unusual.informed = arena.zeros<C>(top_ + n, q);
    const Matrix<C> unexplained = scratch.copy_of(of_state);
    multiply(unexplained, step.gain, of_readings, Into::kSubtract);
    multiply(informed.some_rows(top_, n), N_, unexplained);
    multiply(informed.some_rows(0, m), step.whitener.t(), times(step.whitener, of_readings, scratch));
    multiply(informed.some_rows(0, m), step.gain.t(), informed.some_rows(top_, n), Into::kSubtract);
  }

  // out += weight from.
  static JPLG_NOINLINE void add(const Matrix<C> out, const Matrix<C> from, Real weight) {
    for (int j = 0; j < from.cols; ++j) {
      for (int i = 0; i < from.rows; i += kPackRows<C>) as<Pack<C>>(out(i, j)) += as<Pack<C>>(from(i, j)) * weight;
    }
  }
  static JPLG_INLINE void add(const Small<C> out, const Small<C> from, Real weight) {
    each_entry(from, [&](int i, int j) JPLG_INLINED { out(i, j) += from(i, j) * weight; });
  }

  // With small `Sizes` the step is not careful, and is the only stage.
  template <class S>
  JPLG_NOINLINE void step_back(const Step<C>& step, const Unusual<C>& unusual, const Sums<C>& sums, int s, Real repeats,
                               Arena& scratch) {
    using View = typename S::template View<C>;
    const Scope scope(scratch);
    const Stage<C>& stage = *step.stage;
    const int n = S::states(job_.n);
    const int m = S::channels(stage.m);
    const int top = S::kSmall ? m : top_;
    const bool careful = !S::kSmall && unusual.careful;
    const auto transposed = [&](const View& matrix)
                                JPLG_INLINED -> View { return kInLanes<C> ? matrix.t() : scratch.copy_of(matrix.t()); };
    const auto joint = [&](Local<C, S>& local, int cols) JPLG_INLINED {
      View out = local.matrix(top + n, cols, scratch);
      if (padded<C>(m) < top) clear(out);
      return out;
    };
    const View N = S::stored(N_, n, n);
    const View H = S::stored(stage.H, m, n);
    const View K = S::view(step.gain, n, m);
    const View W = S::stored(step.whitener, m, m);
    const View K_t = transposed(K);
    const View W_t = transposed(W);

    // The columns of Ω for the readings are [WᵀW + KᵀNK; -NK].
    Local<C, S> of_readings;
    const View by_readings = joint(of_readings, m);
    const View minus_NK = by_readings.some_rows(top, n);
    multiply(minus_NK, N, K, Into::kSetNegated);
    multiply(by_readings.some_rows(0, m), W_t, W);
    multiply(by_readings.some_rows(0, m), K_t, minus_NK, Into::kSubtract);
    add(S::stored(sums.stages[s].by_readings, top + n, m), by_readings, repeats);
    if (!S::kSmall && cancelled_) cancellation_.step_back(step, N_, [&](int j) { return by_readings(j, j); }, scratch);
    if (sums.Q && s + 1 == job_.stages) add(S::stored(sums.Q, n, n), N, repeats);

    // Ω [H; A] = [WᵀWH - KᵀNL; NL], where L = A - KH.
    Local<C, S> of_informed;
    Local<C, S> of_WH;
    const View informed = joint(of_informed, n);
    const View NL = informed.some_rows(top, n);
    const View WH = of_WH.matrix(m, n, scratch);
    if (!S::kSmall && stage.A_transposed.sparse()) {
      multiply_sparse(NL.t(), stage.A_transposed, N_.t(), Shape::kFull);
    } else {
      multiply(NL, N, S::stored(stage.A.dense, n, n));
    }
    multiply(NL, minus_NK, H, Into::kAdd);
    multiply(WH, W, H, Into::kSet, Shape::kLeftLower);
    multiply(informed.some_rows(0, m), W_t, WH, Into::kSet, Shape::kLeftUpper);
    multiply(informed.some_rows(0, m), K_t, NL, Into::kSubtract);
    const auto pull_back = [&](const View& out, const View& from) JPLG_INLINED {
      multiply(out, stage.A_transposed, from.some_rows(top, n));
      multiply(out, S::stored(stage.H_transposed, n, m), from.some_rows(0, m), Into::kAdd);
    };
    pull_back(N, informed);
    if (!S::kSmall && sums.R) pair_with_later_readings(step, informed.some_rows(0, m), sums.R, repeats, scratch);
    if (!by_matrices_ && !careful) return;

    Local<C, S> of_rooted;
    const View U = S::view(step.before.root, n, n);
    const View rooted = joint(of_rooted, n);
    if (!careful) multiply(rooted, informed, U, Into::kSet, Shape::kLower);
    if constexpr (!S::kSmall) {
      if (careful) {
        multiply(rooted.some_rows(top, n), M_, unusual.tracked->rotation.some_rows(0, n).t());
        multiply(rooted.some_rows(0, m), W_t, unusual.tracked->by_residual.some_rows(0, n).t());
        multiply(rooted.some_rows(0, m), K_t, rooted.some_rows(top, n), Into::kSubtract);
        pull_back(M_, rooted);
      }
    }
    if (!by_matrices_) return;
    if (repeats > 1) add(rooted, rooted, repeats - 1);
    multiply(S::stored(sums.stages[s].matrix, top + n, n), rooted, U.t(), Into::kAdd, Shape::kUpper);
  }

  // Once a reading is weak, N and Ω are those for a known d. The derivatives are averages over d, so each column
  // of a root of its covariance adds the terms in ρ of a trajectory whose only data are that column.
  JPLG_NOINLINE void step_back_d(const Step<C>& step, Unusual<C>& unusual, const Sums<C>& sums, int s, bool first,
                                 Arena& arena, Arena& scratch) {
    const Scope scope(scratch);
    const Stage<C>& stage = *step.stage;
    const int n = job_.n;
    const int m = stage.m;
    const int q = job_.diffuse;
    const Matrix<C> residuals = scratch.zeros<C>(m, q);
    const Matrix<C> rho = scratch.zeros<C>(top_ + n, q);
    const Matrix<C> of_readings = rho.some_rows(0, m);
    const Matrix<C> of_state = rho.some_rows(top_, n);
    multiply(residuals, step.design, d_root_, Into::kSubtract);
    copy(of_state, d_scores_);
    multiply(of_readings, scratch.copy_of(step.whitener.t()), residuals);
    multiply(of_readings, scratch.copy_of(step.gain.t()), of_state, Into::kSubtract);
    multiply(d_scores_, stage.A_transposed, of_state);
    multiply(d_scores_, stage.H_transposed, of_readings, Into::kAdd);

    multiply(sums.stages[s].by_readings.some_cols(0, m), rho, of_readings.t(), Into::kSubtract);
    if (sums.Q && stage.advances) multiply(sums.Q, of_state, of_state.t(), Into::kSubtract);
    if (sums.R) {
      if (stage.advances) clear(d_readings_);
      multiply(sums.R.some_cols(stage.first_channel, m), d_readings_, of_readings.t(), Into::kSubtract);
      each_entry(of_readings, [&](int j, int k) { d_readings_(stage.first_channel + j, k) = of_readings(j, k); });
    }
    const Matrix<C>& U = step.before.root;
    if (unusual.careful) {
      const Matrix<C> next = scratch.copy_of(d_coordinates_);
      multiply(d_coordinates_, unusual.tracked->by_residual.some_rows(0, n), residuals);
      multiply(d_coordinates_, unusual.tracked->rotation.some_rows(0, n), next, Into::kAdd);
    } else if (needs_root_) {
      multiply(d_coordinates_, scratch.copy_of(U.t()), d_scores_);
    }
    if (by_matrices_) {
      const Matrix<C> smoothed = scratch.matrix<C>(n, q);
      multiply(smoothed, step.before.directions, d_root_);
      multiply(smoothed, U, d_coordinates_, Into::kAdd);
      multiply(sums.stages[s].matrix, rho, smoothed.t(), Into::kSubtract);
    }

    // Before the first weak step, N is that for a flat d.
    const Mask<C> begins = step.turns_weak || Mask<C>(first);
    if (!any(begins)) return;
    const Matrix<C> scores = scratch.copy_of(d_scores_);
    clear_where<C>(!begins, {scores});
    multiply(N_, scores, d_scores_.t(), Into::kSubtract);
    multiply(M_, scores, d_coordinates_.t(), Into::kSubtract);
    unusual.by_directions = arena.matrix<C>(n, q);
    multiply(unusual.by_directions, scores, d_root_.t());
    clear_where<C>(begins, {d_root_, d_scores_, d_coordinates_});
  }

  // `later_readings_` is the block of Ω between the readings of later stages and the state.
  void pair_with_later_readings(const Step<C>& step, const Matrix<C>& own, const Matrix<C>& R, Real repeats,
                                Arena& scratch) const {
    const Stage<C>& stage = *step.stage;
    const int first = stage.first_channel / kPackRows<C> * kPackRows<C>;
    const Matrix<C> later = later_readings_.some_rows(first, job_.m - first);
    const Matrix<C> with_gain = scratch.matrix<C>(later.rows, stage.m);
    multiply(with_gain, later, step.gain);
    add(R.some_rows(first, later.rows).some_cols(stage.first_channel, stage.m), with_gain, -repeats);
    multiply(later, with_gain, stage.H, Into::kSubtract);
    each_entry(own, [&](int i, int j) { later_readings_(stage.first_channel + i, j) = own(i, j); });
  }

  const Group<C>& group_;
  const Job& job_;
  const Readings<C>& readings_;
  const int top_;
  const bool by_matrices_;
  const bool needs_root_;  // Whether any derivative has N times U in it.
  const Matrix<C> N_, M_;
  // A root of the covariance of d; and for each of its columns r, Uᵀr and the later stages' ρ.
  const Matrix<C> d_root_, d_scores_, d_coordinates_, d_readings_;
  Matrix<C> later_readings_;
  Settling<C> settling_;
  Cancellation<C> cancellation_;
  Mask<C> is_d_imprecise_ = false;
  bool cancelled_ = false;  // Whether `cancels` has held at a later step.
};

}  // namespace jplg::JPLG_BUILD
