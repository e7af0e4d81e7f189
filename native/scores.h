// Each trajectory's gradient of its log-likelihood: the terms in ρ, to which information.h adds the rest.
#pragma once

#include "information.h"

namespace jplg::JPLG_BUILD {

// One stage of the backward pass. It moves r to the stage's own state, and leaves ρ in `reading` and `later`.
template <class V>
struct ScoreStep {
  V *mean, *residual;
  V *later, *reading, *r, *z, *smoothed;

  template <class C>
  JPLG_INLINE void pull_back(const Step<C>& step) const {
    for (int i = 0; i < step.gain.rows; i += kPackRows<V>) as<Pack<V>>(later[i]) = as<Pack<V>>(r[i]);
    apply(reading, step.whitener.t(), residual);
    apply<Into::kSubtract>(reading, step.gain.t(), later);
    apply(r, step.stage->A_transposed, later);
    apply<Into::kAdd>(r, step.stage->H_transposed, reading);
  }

  // The smoothed state is mean + U z, where z = Uᵀr.
  template <class C>
  JPLG_INLINE void smooth(const Step<C>& step, bool has_z) const {
    const Matrix<C>& U = step.before.root;
    if (!has_z) apply<Into::kSet, Shape::kLeftUpper>(z, U.t(), r);
    for (int i = 0; i < U.rows; i += kPackRows<V>) as<Pack<V>>(smoothed[i]) = as<Pack<V>>(mean[i]);
    apply<Into::kAdd, Shape::kLeftLower>(smoothed, U, z);
  }

  // Both of those, for so few states that they stay in registers.
  template <int kStates, class C>
  JPLG_INLINE void take_small(const Step<C>& step) const {
    const Stage<C>& stage = *step.stage;
    std::array<V, kStates> before;
    std::array<V, kStates> sums{};
    JPLG_UNROLL for (int k = 0; k < kStates; ++k) {
      later[k] = before[k] = r[k];
      const C* column = stage.A_transposed.dense.col(k).data;
      JPLG_UNROLL for (int i = 0; i < kStates; ++i) sums[i] += column[i] * before[k];
    }
    for (int j = 0; j < stage.m; ++j) {
      V score = 0;
      for (int k = 0; k < stage.m; ++k) score += step.whitener(k, j) * residual[k];
      const C* gain = step.gain.col(j).data;
      JPLG_UNROLL for (int i = 0; i < kStates; ++i) score -= gain[i] * before[i];
      reading[j] = score;
      const C* column = stage.H_transposed.col(j).data;
      JPLG_UNROLL for (int i = 0; i < kStates; ++i) sums[i] += column[i] * score;
    }
    std::array<V, kStates> state;
    JPLG_UNROLL for (int i = 0; i < kStates; ++i) state[i] = mean[i];
    JPLG_UNROLL for (int k = 0; k < kStates; ++k) {
      const C* column = step.before.root.col(k).data;
      V coordinate = 0;
      JPLG_UNROLL for (int i = k; i < kStates; ++i) coordinate += column[i] * sums[i];
      JPLG_UNROLL for (int i = k; i < kStates; ++i) state[i] += column[i] * coordinate;
      r[k] = sums[k];
      smoothed[k] = state[k];
    }
  }
};

template <class C, class V>
class Scores {
 public:
  using Spreads = Information<C>;

  JPLG_NOINLINE Scores(Means<V>& means, Arena& arena)
      : means_(means),
        group_(means.group),
        job_(group_.job),
        n_(job_.n),
        top_(padded<C>(job_.per_stage)),
        by_matrices_(job_[by(kA)] || job_[by(kH)]),
        r_(arena.zeros<V>(n_, 1)),
        z_(arena.zeros<V>(n_, 1)),
        by_directions_(arena.zeros<V>(n_, job_.diffuse)),
        d_(arena.zeros<V>(job_.diffuse, 1)),
        next_d_(arena.zeros<V>(job_.diffuse, 1)) {
    // A failed trajectory's derivatives are NaN, so the statuses come first.
    means.finish();
    status_ = means.state.status;
    for (int slot = by(kA); slot < by(kLogLikelihood); ++slot) {
      const Array& array = job_.call.arrays[slot];
      for (int k = 0; k < group_.count && array; ++k) {
        const Real first = lane(status_, k) == kOk ? 0 : kNaN;
        std::fill_n(group_.start(static_cast<Slot>(slot), k), array.steps * array.rows * array.cols, first);
      }
    }
  }

  JPLG_NOINLINE void run(const Stretch<C>& stretch, const Informed<C>& informed, const Trail<V>& trail,
                         Arena& scratch) {
    for (const auto& interval : informed.intervals) {
      const Scope scope(scratch);
      if (group_.ends_at(interval.end)) forget(interval.end, stretch, trail, scratch);
      const Totals totals{
          {job_, top_, scratch}, scratch.zeros<V>(job_.m, job_.inputs + 1), scratch.zeros<V>(n_, job_.inputs + 1)};
      for (Index end = interval.end; end > interval.begin; end -= kChunk) {
        run_chunk(stretch, informed, trail, std::max(interval.begin, end - kChunk), end, totals, scratch);
      }
      write(interval.begin, totals, interval.sums);
    }
    if (stretch.begin > 0) return;
    ask_for_doubles(group_, Mask<V>(informed.imprecise));
    if (informed.collapsed != nullptr) solve_at_start(stretch.steps[0]->before.root, informed.collapsed);
    add_to(by(kInitialMean), 0, [&](int i, int) { return r_[i]; });
    add_to(by(kInitialCov), 0,
           [&](int i, int j) { return V(0.5) * (r_[i] * r_[j] - C(0.5) * (informed.N(i, j) + informed.N(j, i))); });
  }

  void finish() {}

 private:
  // Steps whose outer products are added up by one matrix product.
  static constexpr int kChunk = 16;

  struct Totals {
    Sums<V> sums;
    Matrix<V> readings, state;  // By the inputs' matrices, and then by the offset.
  };

  // r from z = Uᵀr.
  void solve_at_start(const Matrix<C>& U, const Mask<C>* collapsed) {
    for (int j = n_ - 1; j >= 0; --j) {
      V rest = z_[j];
      for (int k = j + 1; k < n_; ++k) rest -= V(U(k, j)) * r_[k];
      r_[j] = select(Mask<V>(collapsed[j]), rest / V(U(j, j)), r_[j]);
    }
  }

  // Begins again for the trajectories that have no step from `end` on.
  void forget(Index end, const Stretch<C>& stretch, const Trail<V>& trail, Arena& scratch) {
    const Mask<V> where = !group_.owns(end);
    const Spread<C>& last = stretch.at(end - 1)[job_.stages - 1]->after;
    clear_where<V>(where, {r_, z_, by_directions_, d_, next_d_});
    weak_ = (weak_ && !where) || (where && Mask<V>(last.is_weak()));
    if (!last.information) return;
    const Matrix<V> d = estimate(last.information, trail.sums.col(static_cast<int>(stretch.position(end))), scratch);
    for (int k = 0; k < d_.rows; ++k) d_[k] = select(where, d[k], d_[k]);
  }

  JPLG_NOINLINE void run_chunk(const Stretch<C>& stretch, const Informed<C>& informed, const Trail<V>& trail,
                               Index begin, Index end, const Totals& totals, Arena& scratch) {
    const Scope scope(scratch);
    const auto count = static_cast<int>(end - begin);
    const int stages = job_.stages;
    // One column for each step, stage after stage.
    const Matrix<V> rho = scratch.matrix<V>(top_ + n_, count * stages);
    const Matrix<V> smoothed = scratch.matrix<V>(n_, count * stages);
    const Matrix<V> of_readings = stages > 1 ? scratch.zeros<V>(job_.m, count) : rho.some_rows(0, job_.m);
    const Matrix<V> of_state = rho.some_rows(top_, n_).some_cols((stages - 1) * count, count);
    V* work = scratch.matrix<V>(n_, 1).data;
    for (int c = count - 1; c >= 0; --c) {
      for (int s = stages - 1; s >= 0; --s) {
        const auto at = static_cast<int>(stretch.position(begin + c, s));
        const Step<C>& step = *stretch.steps[at];
        const Stage<C>& stage = *step.stage;
        V* reading = &rho(0, s * count + c);
        V* later = reading + top_;
        const Unusual<C>* unusual =
            static_cast<std::size_t>(at) < informed.unusual.size() ? &informed.unusual[at] : nullptr;
        if (step.pivots) project(r_, step, scratch);
        if (step.design) {
          multiply(trail.residuals.col(at).some_rows(0, stage.m), step.design, d_, Into::kSubtract);
          if (by_matrices_) multiply(trail.means.col(at), step.before.directions, d_, Into::kAdd);
        }
        const bool careful = unusual != nullptr && unusual->careful;
        const ScoreStep<V> move{&trail.means(0, at),        &trail.residuals(0, at), later, reading, r_.data, z_.data,
                                &smoothed(0, s * count + c)};
        const auto small = [&](auto size) JPLG_INLINED { move.template take_small<decltype(size)::value>(step); };
        if (careful || !by_matrices_ || !with_small<kInLanes<V> ? 6 : 0>(n_, small)) {
          move.pull_back(step);
          if (careful) step_carefully(step, *unusual->tracked, trail.residuals.col(at), later, work);
          if (by_matrices_) move.smooth(step, careful);
        }
        for (int j = 0; j < stage.m && stages > 1; ++j) of_readings(stage.first_channel + j, c) = reading[j];
        if (unusual != nullptr && unusual->spread) {
          add_diffuse(step, *unusual, rho.col(s * count + c), trail, at, totals.sums.stages[s].matrix, scratch);
        }
        if (unusual != nullptr && unusual->by_directions) {
          const Mask<V> begins(step.turns_weak);
          each_entry(by_directions_, [&](int i, int k) {
            by_directions_(i, k) += select(begins, r_[i] * d_[k] + V(unusual->by_directions(i, k)), V(0));
          });
          for (int k = 0; k < d_.rows; ++k) next_d_[k] += select(begins, d_[k], V(0));
          clear_where<V>(begins, {d_});
        }
      }
    }
    for (int s = 0; s < stages; ++s) {
      const Matrix<V> own = rho.some_cols(s * count, count);
      const int m = std::min(job_.per_stage, job_.m - s * job_.per_stage);
      const auto& sums = totals.sums.stages[s];
      const auto add_products = [&](const Matrix<V>& sum, const Matrix<V>& right, bool with_state) {
        multiply(sum.some_rows(0, m), own.some_rows(0, m), right.t(), Into::kAdd);
        if (with_state) multiply(sum.some_rows(top_, n_), own.some_rows(top_, n_), right.t(), Into::kAdd);
      };
      if (by_matrices_) add_products(sums.matrix, smoothed.some_cols(s * count, count), true);
      add_products(sums.by_readings.some_cols(0, m), own.some_rows(0, m), job_[by(kCrossCov)].given);
    }
    if (totals.sums.Q) multiply(totals.sums.Q, of_state, of_state.t(), Into::kAdd, Shape::kSymmetric);
    if (totals.sums.R) multiply(totals.sums.R, of_readings, of_readings.t(), Into::kAdd, Shape::kSymmetric);
    add_by_shifts(begin, of_readings, of_state, totals, scratch);
  }

  // z = Uᵀr, from the next step's z.
  JPLG_NOINLINE void step_carefully(const Step<C>& step, const Step<C>& tracked, const Matrix<V>& residual, V* later,
                                    V* work) {
    const Matrix<V> next{work, n_, 1, 1, 0};
    if (careful_) {
      copy(next, z_);
    } else {
      multiply(next, step.after.root.t(), Matrix<V>{later, n_, 1, 1, 0});
    }
    careful_ = true;
    multiply(z_, tracked.by_residual.some_rows(0, n_), residual);
    multiply(z_, tracked.rotation.some_rows(0, n_), next, Into::kAdd);
  }

  // The matrices also act through the diffuse directions, which decide what the spent readings fix.
  JPLG_NOINLINE void add_diffuse(const Step<C>& step, const Unusual<C>& unusual, const Matrix<V>& rho,
                                 const Trail<V>& trail, int at, const Matrix<V>& sum, Arena& scratch) {
    const Scope scope(scratch);
    const int q = job_.diffuse;
    const int m = step.stage->m;
    const auto widened = [&](const Matrix<C>& from) {
      const Matrix<V> out = scratch.zeros<V>(from.rows, from.cols);
      each_entry(from, [&](int i, int j) { out(i, j) = from(i, j); });
      return out;
    };
    const Matrix<C> mixing = unusual.tracked->mixing;
    const Matrix<V> fixed = scratch.zeros<V>(q, 1);
    multiply(fixed, widened(mixing.some_rows(mixing.rows - q, q)), trail.innovations.col(at), Into::kSubtract);
    multiply(fixed, unusual.spread.some_rows(0, m).t(), rho, Into::kSubtract);
    multiply(fixed, unusual.spread.some_rows(top_, n_).t(), rho.some_rows(top_, n_), Into::kSubtract);

    // The derivative by [H; A] directions.
    const Matrix<V> by_carried = widened(unusual.informed);
    const Matrix<V> passed = scratch.matrix<V>(n_, q);
    multiply(by_carried, rho, fixed.t(), Into::kAdd);
    // Under a flat prior the readings that were spent count too, by the logarithm of their pivots.
    each_entry(by_carried.some_rows(0, m),
               [&](int j, int k) { by_carried(j, k) += select(weak_, V(mixing(mixing.rows - q + k, j)), V(0)); });
    if (step.pivots) {
      const Matrix<V> along = scratch.zeros<V>(q, q);
      for (int k = 0; k < q; ++k) along(k, k) = select(weak_, V(-1), V(0));
      project(by_directions_, step, scratch, along);
    }
    const Matrix<V> onward = widened(unusual.tracked->directions.some_rows(n_, q));
    multiply(passed, by_directions_, onward.t());
    multiply(by_carried.some_rows(0, m), step.gain.t(), passed, Into::kSubtract);
    // The readings that were scored do not see the directions that are left, but would under another model.
    const Matrix<V> left = times(onward, next_d_, scratch);
    multiply(by_carried.some_rows(0, m), times(step.whitener.t(), trail.residuals.col(at), scratch), left.t(),
             Into::kAdd);
    for (int k = 0; k < q; ++k) next_d_[k] = fixed[k] + left[k];
    each_entry(passed, [&](int i, int j) { by_carried(top_ + i, j) += passed(i, j); });
    multiply(sum, by_carried, widened(step.before.directions).t(), Into::kAdd);
    multiply(by_directions_, step.stage->A_transposed, by_carried.some_rows(top_, n_));
    multiply(by_directions_, step.stage->H_transposed, by_carried.some_rows(0, m), Into::kAdd);
  }

  void add_by_shifts(Index begin, const Matrix<V>& of_readings, const Matrix<V>& of_state, const Totals& totals,
                     Arena& scratch) {
    if (std::none_of(&job_[by(kB)], &job_[by(kU)] + 1, [](const Array& array) { return array.given; })) return;
    const int inputs = job_.inputs;
    const Matrix<V> drives = scratch.zeros<V>(inputs + 1, of_state.cols);
    const Matrix<V> by_u = scratch.zeros<V>(inputs, 1);
    for (int c = 0; c < of_state.cols; ++c) {
      if (inputs > 0) group_.read(drives.col(c).some_rows(0, inputs), kU, begin + c);
      drives(inputs, c) = 1;
      if (job_[by(kY)]) add_to(by(kY), begin + c, [&](int i, int) { return -of_readings(i, c); });
      if (!job_[by(kU)]) continue;
      means_.shifts.move_to(begin + c);
      multiply(by_u, means_.shifts.D.t(), of_readings.col(c));
      multiply(by_u, means_.shifts.B.t(), of_state.col(c), Into::kAdd);
      add_to(by(kU), begin + c, [&](int i, int) { return by_u[i]; });
    }
    if (job_[by(kD)] || job_[by(kObservationOffset)]) multiply(totals.readings, of_readings, drives.t(), Into::kAdd);
    if (job_[by(kB)] || job_[by(kStateOffset)]) multiply(totals.state, of_state, drives.t(), Into::kAdd);
  }

  JPLG_NOINLINE void write(Index t, const Totals& totals, const Sums<C>& less) const {
    const Sums<V>& sums = totals.sums;
    const int last = job_.stages - 1;
    const int size = job_.per_stage;
    const auto matrix = [&](int s, int i, int j) { return sums.stages[s].matrix(i, j) - less.stages[s].matrix(i, j); };
    const auto noise = [&](int s, int i, int j) {
      return sums.stages[s].by_readings(i, j) - less.stages[s].by_readings(i, j);
    };
    add_to(by(kA), t, [&](int i, int j) { return matrix(last, top_ + i, j); });
    add_to(by(kH), t, [&](int i, int j) { return matrix(i / size, i % size, j); });
    add_to(by(kQ), t, [&](int i, int j) {
      return V(0.5) * (sums.Q(std::max(i, j), std::min(i, j)) - C(0.5) * (less.Q(i, j) + less.Q(j, i)));
    });
    add_to(by(kCrossCov), t, [&](int i, int j) { return noise(last, top_ + i, j); });
    add_to(by(kRVariances), t, [&](int i, int) { return V(0.5) * noise(i / size, i % size, i % size); });
    add_to(by(kR), t, [&](int i, int j) {
      if (i < j) std::swap(i, j);
      return V(0.5) * (i / size == j / size ? noise(i / size, i % size, j % size) : sums.R(i, j) - less.R(i, j));
    });
    add_to(by(kD), t, [&](int i, int j) { return totals.readings(i, j); });
    add_to(by(kB), t, [&](int i, int j) { return totals.state(i, j); });
    add_to(by(kObservationOffset), t, [&](int i, int) { return totals.readings(i, job_.inputs); });
    add_to(by(kStateOffset), t, [&](int i, int) { return totals.state(i, job_.inputs); });
  }

  // Adds `entry(i, j)` to the result of each healthy trajectory that has not ended by step `t`.
  template <class Entry>
  JPLG_INLINE void add_to(Slot slot, Index t, Entry entry) const {
    const Array& array = job_[slot];
    if (!array) return;
    std::array<Real*, kWidth<V>> results{};
    for (int k = 0; k < group_.count; ++k) {
      if (t >= group_.members[k].length || lane(status_, k) != kOk) continue;
      results[k] = group_.start(slot, k) + (array.varies() ? t * array.rows * array.cols : 0);
    }
    for (int i = 0, at = 0; i < array.rows; ++i) {
      for (int j = 0; j < array.cols; ++j, ++at) add_lanes(results, at, entry(i, j));
    }
  }

  static JPLG_NOINLINE void add_lanes(const std::array<Real*, kWidth<V>>& results, int at, const V& value) {
    for (int k = 0; k < kWidth<V>; ++k) {
      if (results[k] != nullptr) results[k][at] += lane(value, k);
    }
  }

  Means<V>& means_;
  const Group<V>& group_;
  const Job& job_;
  const int n_, top_;
  const bool by_matrices_;
  const Matrix<V> r_, z_, by_directions_;
  const Matrix<V> d_;       // Its mean, from the first weak step on.
  const Matrix<V> next_d_;  // Before that step, the smoothed mean of the next stage's d.
  Mask<V> weak_ = false;    // Whether there is such a step.
  V status_;
  bool careful_ = false;
};

}  // namespace jplg::JPLG_BUILD
