// From derivatives by what `filter` and `forecast` report, to those by their arguments.
#pragma once

#include <utility>

#include "adjoint.h"

namespace jplg::JPLG_BUILD {

template <class C, class V>
class FilterAdjoint : Adjoint<C, V> {
  using Base = Adjoint<C, V>;
  using Base::by_mean_, Base::by_sums_, Base::by_cov_, Base::by_root_, Base::by_weak_, Base::by_volume_;
  using Base::by_model_, Base::group_, Base::job_, Base::n_, Base::with_d;
  Arena& scratch_ = Base::scratch_;

 public:
  JPLG_NOINLINE FilterAdjoint(Means<V>& means, const Group<C>& models, Arena& lasting, Arena& scratch)
      : Base(means, lasting, scratch),
        readout_(lasting.zeros<C>(job_[kReadoutMatrix].rows, n_)),
        origin_(lasting.zeros<V>(job_.diffuse, 1)) {
    models.read(readout_, kReadoutMatrix);
  }

  void forward(const Stretch<C>& /*stretch*/, Arena& /*arena*/) {}

  JPLG_NOINLINE void backward(const Stretch<C>& stretch, const Trail<V>& trail) {
    const int last = job_.stages - 1;
    for (Index t = std::min(stretch.end, group_.steps) - 1; t >= stretch.begin; --t) {
      const Scope scope(scratch_);
      const Step<C>* const* steps = stretch.at(t);
      const Spread<C>& after = steps[last]->after;
      const auto at = static_cast<int>(stretch.position(t));
      const Mask<V> live = this->is_live(*steps[last], trail.means.col(at + last + 1));
      V weight = 0;
      if (job_[by(kStepLogLikelihood)])
        weight = select(live && group_.owns(t), this->template given<V>(kStepLogLikelihood, t)[0], V(0));
      if (after.information && t + 1 == group_.steps) {
        copy(origin_, estimate(after.information, trail.sums.col(at + last + 1), scratch_));
        clear_where<V>(!all_finite(origin_), {origin_});
      }
      if (group_.ends_at(t + 1)) add_belief(t + 1, after);
      add_evidence(after, trail.sums.col(at + last + 1), weight - std::exchange(later_weight_, weight));
      if (readout_.rows > 0) add_predicted(kMean, kCov, t, *steps[last], trail, at + last + 1, after);
      for (int s = last; s >= 0; --s) step_back(*steps[s], t, trail, at + s, weight);
      add_predicted(kPredictedMean, kPredictedCov, t, *steps[0], trail, at, steps[0]->before);
      for (int s = 0; s <= last && !is_plain(*steps[0]); ++s) add_readings(*steps[s], *steps[0], t, trail, at);
      if (t > 0) {
        this->end_step(t);
        continue;
      }
      add_evidence(steps[0]->before, trail.sums.col(at), -weight);
      if (steps[0]->before.information) add_move(steps[0]->before, by_mean_, by_sums_, origin_, live);
      this->finish(steps[0]->before.root);
    }
  }

 private:
  // Whether a stage's readings are predicted from its own mean.
  [[nodiscard]] bool is_plain(const Step<C>& step) const { return job_.stages == 1 && !step.before.directions; }

  JPLG_NOINLINE void step_back(const Step<C>& step, Index t, const Trail<V>& trail, int at, const V& weight) {
    const Scope scope(scratch_);
    const Stage<C>& stage = *step.stage;
    const int m = stage.m;
    const Gains<C> gains(step, scratch_);
    const Mask<V> live = this->is_live(step, trail.means.col(at + 1));
    const Matrix<V> residual = trail.residuals.col(at).some_rows(0, m);
    const bool filtered = stage.advances && readout_.rows == 0;
    const Matrix<V> by_filtered = filtered && job_[by(kMean)] ? this->template given<V>(kMean, t) : Matrix<V>{};
    const Matrix<V> by_residual = job_[by(kResidual)] ? where_seen(kResidual, t, stage) : Matrix<V>{};
    const Matrix<V> by_sums = by_sums_.some_rows(0, gains.q);
    if (step.design) multiply(residual, step.design, origin_, Into::kSubtract);

    // The loss moves with the covariance of two errors: that of the means, as it weighs them; and the residual's.
    const Matrix<V> later = scratch_.copy_of(by_mean_);
    Errors<V> of_means{scratch_.zeros<V>(m, 1), later, {}, {}};
    Errors<V> of_residual{times(gains.W_t, residual, scratch_, gains.unless_diffuse(Shape::kLeftUpper)), {}, {}, {}};
    for (int j = 0; j < m; ++j) of_means.v[j] = V(0.5) * weight * of_residual.v[j];
    Matrix<V> rooted;
    Matrix<V> onward;
    if (by_filtered) {
      rooted = times(gains.U.t(), by_filtered, scratch_, gains.unless_diffuse(Shape::kLeftUpper));
      onward = times(gains.by_next.t(), rooted, scratch_);
      multiply(of_means.v, gains.by_innovation.t(), rooted, Into::kSubtract);
      if (step.design) add_scaled(by_sums, with_d(step.after, gains.d_rows(onward)));
    }
    gains.through_next(of_means.v, later, by_sums);

    this->begin(gains, true);
    if (by_model_) {
      of_residual.x = times(stage.H_transposed, of_residual.v, scratch_);
      of_residual.z = times(gains.by_residual, residual, scratch_);
      of_means.x = through_state(stage, of_means.v, later, scratch_);
      const Matrix<V> next_z = times(step.after.root.t(), later, scratch_, Shape::kLeftUpper);
      if (rooted) add_scaled(next_z, onward.some_rows(0, n_));
      of_means.z = times(gains.by_next, above(next_z, by_sums, scratch_), scratch_);
      for (int i = 0; i < gains.U.cols; ++i) of_means.z[i] += V(0.5) * weight * of_residual.z[i];
      if (rooted) {
        add_scaled(of_means.x, by_filtered);
        multiply(of_means.z, gains.leftover, times(gains.leftover.t(), rooted, scratch_), Into::kAdd);
      }
      for (int k = 0; k < gains.q; ++k) by_sums[k] = of_means.z[n_ + k] + V(0.5) * weight * of_residual.z[n_ + k];
      this->add_pair(of_means, of_residual, live);
      if (job_[by(kStepLogLikelihood)] || by_residual) add_whitening(gains, weight, by_residual, residual, live);
      if (filtered && (job_[by(kCov)] || (by_filtered && step.design)))
        add_filtered(gains, t, by_filtered, trail.sums.col(at + 1), live);
      if (gains.q > 0) this->add_pivots(gains);
      if (job_[by(kObservationCov)]) {
        this->add_variance({identity<C>(m, scratch_), {}, stage.H_transposed, with_z(step.before, stage.H_transposed)},
                           symmetrized(this->template given<C>(kObservationCov, t)));
      }
    }

    const Matrix<V> by_readings = of_means.v;
    for (int j = 0; j < m; ++j) by_readings[j] += V(0.5) * weight * of_residual.v[j];
    if (by_residual) multiply(by_readings, gains.W_t, by_residual, Into::kSubtract);
    if (job_[by(kInnovation)] && is_plain(step)) add_scaled(by_readings, where_seen(kInnovation, t, stage), -1);
    if (!all(live)) clear_where<V>(!live, {by_readings});
    if (job_[by(kY)]) this->add_to(kY, t, scaled(by_readings, -1, scratch_), stage.first_channel);
    if (job_[by(kObservationMean)] && is_plain(step))
      add_scaled(by_readings, this->template given<V>(kObservationMean, t));
    copy(by_mean_, through_state(stage, by_readings, later, scratch_));
    if (by_filtered) add_scaled(by_mean_, by_filtered);
    const Matrix<V> mean = gains.q > 0 ? moved_mean(gains, trail, at, weight, live) : trail.means.col(at);
    this->end(gains, t, mean, by_readings, later, live);
  }

  // The derivatives of a stage are those of one whose mean lies at the d that its readings fix, or at `origin_`.
  JPLG_NOINLINE Matrix<V> moved_mean(const Gains<C>& gains, const Trail<V>& trail, int at, const V& weight,
                                     const Mask<V>& live) {
    const Step<C>& step = gains.step;
    const Matrix<V> mean = scratch_.copy_of(trail.means.col(at));
    const Matrix<V> move = times(gains.fixes, trail.innovations.col(at), scratch_);
    for (int k = 0; k < gains.q; ++k) by_sums_[k] += weight * move[k];
    multiply(mean, step.before.directions, move, Into::kAdd);
    multiply(mean, step.before.directions, origin_, Into::kAdd);
    if (step.design && !any(step.turns_weak || step.spent > C(0))) return mean;
    const Mask<V> begins(step.turns_weak);
    for (int k = 0; k < gains.q; ++k) move[k] += select(begins, origin_[k], V(0));
    add_move(step.before, by_mean_, by_sums_, move, live);
    for (int k = 0; k < gains.q; ++k) by_sums_[k] += select(begins, weight * origin_[k], V(0));
    clear_where<V>(begins, {origin_});
    by_volume_ -= as_sum<C>(select(begins, weight, V(0)));
    return mean;
  }

  // The derivatives by the directions and the information, of a loss on the mean and the sums as they are at `d`.
  JPLG_NOINLINE void add_move(const Spread<C>& spread, const Matrix<V> by_mean, const Matrix<V> by_sums,
                              const Matrix<V> d, const Mask<V>& live) {
    if (!by_model_) return;
    const Matrix<V> z = above(times(spread.root.t(), by_mean, scratch_), by_sums, scratch_);
    this->add_pair({{}, {}, by_mean, z}, {{}, {}, {}, above(scratch_.zeros<V>(n_, 1), d, scratch_)}, live);
  }

  // That of z with these multiples of the state.
  [[nodiscard]] JPLG_NOINLINE Matrix<C> with_z(const Spread<C>& spread, const Matrix<C> weights) const {
    const Matrix<C> own = times(transposed(spread.root, scratch_), weights, scratch_, Shape::kLeftUpper);
    if (!spread.directions) return own;
    return above(own, with_d(spread, times(spread.directions.t(), weights, scratch_)), scratch_);
  }

  // The estimate of d, less `origin_`.
  [[nodiscard]] JPLG_NOINLINE Matrix<V> offset_of_d(const Spread<C>& spread, const Matrix<V> sums) const {
    const Matrix<V> d = estimate(spread.information, sums, scratch_);
    add_scaled(d, origin_, -1);
    return d;
  }

  // A step's log density has what integrating over d adds after it, less the same before it. Equal weights cancel.
  JPLG_NOINLINE void add_evidence(const Spread<C>& spread, const Matrix<V> sums, const V& weight) {
    const Mask<V> counts = weight != V(0);
    if (!spread.information || !any(counts)) return;
    const Matrix<V> d = offset_of_d(spread, sums);
    clear_where<V>(!counts, {d});
    const Matrix<V> weighted = scratch_.copy_of(d);
    for (int k = 0; k < d.rows; ++k) weighted[k] = weight * d[k];
    add_scaled(by_sums_, weighted);
    add_move(spread, scratch_.zeros<V>(n_, 1), scaled(weighted, 0.5, scratch_), d, counts);
    const Matrix<C> cov = with_d(spread, identity<C>(d.rows, scratch_));
    const C half = as_sum<C>(V(0.5) * weight);
    each_entry(cov, [&](int i, int j) { by_weak_(i, n_ + j) += select(half != C(0), half * cov(i, j), C(0)); });
  }

  // A change of the residual's covariance moves the log density's scale, and the Cholesky factor that whitens.
  JPLG_NOINLINE void add_whitening(const Gains<C>& gains, const V& weight, const Matrix<V> by_residual,
                                   const Matrix<V> residual, const Mask<V>& live) {
    const int m = residual.rows;
    const Matrix<V> own = scratch_.zeros<V>(m, m);
    for (int j = 0; j < m; ++j) {
      for (int i = j; i < m && by_residual; ++i) own(i, j) = select(live, by_residual[i] * residual[j], V(0));
      own(j, j) += weight;
    }
    const Matrix<C> weights = scratch_.zeros<C>(m, m);
    each_entry(own, [&](int i, int j) { weights(i, j) = as_sum<C>(V(-0.5) * own(i, j)); });
    const Matrix<C> whitened =
        times(gains.step.stage->H_transposed, gains.W_t, scratch_, gains.unless_diffuse(Shape::kUpper));
    this->add_variance({gains.W_t, {}, whitened, gains.by_residual}, mirrored(weights));
  }

  // The filtered covariance; and once a reading is weak, how the filtered mean moves with the estimate of d.
  JPLG_NOINLINE void add_filtered(const Gains<C>& gains, Index t, const Matrix<V> by_mean, const Matrix<V> sums,
                                  const Mask<V>& live) {
    const Scope scope(scratch_);
    const Step<C>& step = gains.step;
    const Matrix<C>& H_t = step.stage->H_transposed;
    const Shape upper = gains.unless_diffuse(Shape::kUpper);
    const Matrix<C> by_z = gains.by_next.some_cols(0, n_);
    const Matrix<C> by_d = gains.by_next.some_cols(n_, gains.q);
    const Matrix<C> spread = scratch_.zeros<C>(by_z.rows, by_z.rows);  // That of z, for a known next d.
    multiply(spread, by_z, by_z.t(), Into::kAdd, Shape::kSymmetric);
    multiply(spread, gains.leftover, gains.leftover.t(), Into::kAdd, Shape::kSymmetric);
    Errors<C> errors{scratch_.zeros<C>(H_t.cols, n_),
                     {},
                     identity<C>(n_, scratch_),
                     times(mirrored(spread), gains.U.t(), scratch_, upper)};
    multiply(errors.v, transposed(gains.by_innovation, scratch_), gains.U.t(), Into::kSubtract, upper);
    if (step.design) {
      const Matrix<C> next_d = with_d(step.after, times(gains.U, by_d, scratch_).t());
      multiply(errors.z, by_d, next_d, Into::kAdd);
      multiply(errors.v, gains.to_sums_t, next_d, Into::kSubtract);
    }
    multiply(errors.x, H_t, errors.v, Into::kAdd);
    if (job_[by(kCov)]) this->add_variance(errors, symmetrized(this->template given<C>(kCov, t)));
    if (!by_mean || !step.design) return;
    const Matrix<V> d = offset_of_d(step.after, sums);
    const Matrix<V> v = scaled(times(gains.to_sums_t, d, scratch_), -1, scratch_);
    this->add_pair(errors.weighted(by_mean, scratch_), {v, {}, times(H_t, v, scratch_), times(by_d, d, scratch_)},
                   live);
  }

  // A loss on the predicted mean, with the estimate of d in it. Returns that mean.
  JPLG_NOINLINE Matrix<V> add_mean(const Matrix<V> by_mean, const Spread<C>& spread, const Trail<V>& trail, int at,
                                   const Mask<V>& live) {
    add_scaled(by_mean_, by_mean);
    if (!spread.information) return trail.means.col(at);
    const Matrix<V> by_sums = with_d(spread, times(spread.directions.t(), by_mean, scratch_));
    if (!all(live)) clear_where<V>(!live, {by_sums});
    add_scaled(by_sums_, by_sums);
    add_move(spread, by_mean, by_sums, offset_of_d(spread, trail.sums.col(at)), live);
    const Matrix<V> mean =
        times(spread.directions, estimate(spread.information, trail.sums.col(at), scratch_), scratch_);
    add_scaled(mean, trail.means.col(at));
    return mean;
  }

  // The predicted state before a step or after it, or a PLG's readout of that.
  JPLG_NOINLINE void add_predicted(Slot mean_slot, Slot cov_slot, Index t, const Step<C>& step, const Trail<V>& trail,
                                   int at, const Spread<C>& spread) {
    const bool mapped = readout_.rows > 0;
    if (job_[by(mean_slot)]) {
      const Mask<V> live = this->is_live(step, trail.means.col(at));
      const Matrix<V> by_shown = this->template given<V>(mean_slot, t);
      const Matrix<V> mean =
          add_mean(mapped ? times(readout_.t(), by_shown, scratch_) : by_shown, spread, trail, at, live);
      this->add_to(kReadoutOffset, t, by_shown);
      if (job_[by(kReadoutMatrix)]) this->add_to(kReadoutMatrix, t, outer(by_shown, mean, live));
    }
    if (!job_[by(cov_slot)] || !by_model_) return;
    const Matrix<C>& U = spread.root;
    const Matrix<C> weights = symmetrized(this->template given<C>(cov_slot, t));
    const Mask<C> failed = has_failed(step);
    if (spread.information) {
      const Errors<C> errors{{}, {}, identity<C>(n_, scratch_), with_z(spread, identity<C>(n_, scratch_))};
      if (any(failed)) clear_where<C>(failed, {errors.z});
      this->add_variance(errors, weights);
      mirrored(by_cov_);
      return;
    }
    const Matrix<C> rooted = times(weights, mapped ? times(readout_, U, scratch_, Shape::kLower) : U, scratch_);
    if (any(failed)) clear_where<C>(failed, {rooted});
    if (!mapped) {
      add_scaled(by_cov_, weights);
      return add_scaled(by_root_, rooted);
    }
    const Matrix<C> back = transposed(readout_, scratch_);
    multiply(by_cov_, back, times(weights, readout_, scratch_), Into::kAdd);
    multiply(by_root_, back, rooted, Into::kAdd);
    const Matrix<C> by_matrix = times(scaled(rooted, 2, scratch_), U.t(), scratch_, Shape::kUpper);
    if (any(failed)) clear_where<C>(failed, {by_matrix});
    this->add_to(kReadoutMatrix, t, by_matrix);
    this->add_to(kReadoutCov, t, weights);
  }

  // A stage's readings are predicted from the state before the step's first stage.
  JPLG_NOINLINE void add_readings(const Step<C>& step, const Step<C>& earliest, Index t, const Trail<V>& trail,
                                  int at) {
    if (!job_[by(kObservationMean)] && !job_[by(kInnovation)]) return;
    const Stage<C>& stage = *step.stage;
    const Mask<V> live = this->is_live(step, trail.means.col(at));
    const int first = stage.first_channel;
    const Matrix<V> by_readings = job_[by(kObservationMean)]
                                      ? this->template given<V>(kObservationMean, t, first, stage.m)
                                      : scratch_.zeros<V>(stage.m, 1);
    if (job_[by(kInnovation)]) {
      const Matrix<V> by_innovation = where_seen(kInnovation, t, stage);
      this->add_to(kY, t, by_innovation, first);
      add_scaled(by_readings, by_innovation, -1);
    }
    const Matrix<V> mean = add_mean(times(stage.H_transposed, by_readings, scratch_), earliest.before, trail, at, live);
    this->add_shift(kObservationOffset, kD, t, by_readings, first);
    if (job_[by(kH)]) this->add_to(kH, t, outer(by_readings, mean, live), first);
  }

  // The belief of the trajectories that have this length. Where its covariance is singular, rounding decides its
  // root, so the root that was given out may not be this one.
  JPLG_NOINLINE void add_belief(Index length, const Spread<C>& spread) {
    const Matrix<C>& root = spread.root;
    const int q = spread.directions.cols;
    const Matrix<V> by_mean = scratch_.zeros<V>(n_, 1);
    const Matrix<V> by_sums = scratch_.zeros<V>(q, 1);
    const Matrix<C> by_directions = scratch_.zeros<C>(n_, q);
    for (int k = 0; k < group_.count; ++k) {
      if (group_.members[k].length != length || lane(this->status_, k) != kOk) continue;
      const auto entry = [&](Slot slot, int i, int j) {
        return job_[slot] ? group_.start(slot, k)[i * job_[slot].cols + j] : 0;
      };
      for (int i = 0; i < n_; ++i) lane(by_mean[i], k) = entry(by(kFinalMean), i, 0);
      for (int i = 0; i < q; ++i) lane(by_sums[i], k) = entry(by(kFinalSums), i, 0);
      each_entry(by_directions,
                 [&](int i, int j) { lane(by_directions(i, j), k) += entry(by(kFinalDirections), i, j) / 2; });
      each_entry(by_weak_.some_cols(n_, q), [&](int i, int j) {
        lane(by_weak_(i, n_ + j), k) -= (entry(by(kFinalInformation), i, j) + entry(by(kFinalInformation), j, i)) / 2;
      });
      lane(by_volume_, k) += entry(by(kFinalVolume), 0, 0);
      if (!job_[by(kFinalRoot)] && !job_[by(kFinalSlack)]) continue;
      each_entry(by_cov_, [&](int i, int j) {
        const Real by_slack = (entry(by(kFinalSlack), i, j) + entry(by(kFinalSlack), j, i)) / 2;
        lane(by_cov_(i, j), k) += by_slack;
        lane(by_root_(i, j), k) += entry(by(kFinalRoot), i, j) / 2;
        for (int c = 0; c <= j; ++c)
          lane(by_root_(i, c), k) += by_slack * (lane(root(j, c), k) - entry(kFinalRoot, j, c));
      });
    }
    add_scaled(by_mean_, by_mean);
    if (q == 0) return;
    add_scaled(by_sums_, by_sums);
    add_scaled(by_root_.some_cols(n_, q), by_directions);
    multiply(by_weak_.some_cols(0, n_), by_directions.t(), root, Into::kAdd);
    add_move(spread, by_mean, by_sums, scaled(origin_, -1, scratch_),
             this->healthy_ && group_.owns(length - 1) && !group_.owns(length));
  }

  JPLG_NOINLINE Matrix<V> where_seen(Slot slot, Index t, const Stage<C>& stage) const {
    const Matrix<V> found = this->template given<V>(slot, t, stage.first_channel, stage.m);
    const V* y = this->means_.readings.at(t) + stage.first_channel;
    for (int j = 0; j < stage.m; ++j) found[j] = select(is_seen(y[j]), found[j], V(0));
    return found;
  }

  JPLG_NOINLINE Matrix<C> outer(const Matrix<V> left, const Matrix<V> right, const Mask<V>& live) const {
    const Matrix<V> finite = scratch_.copy_of(right);
    clear_where<V>(!live, {finite});
    return times(as_columns<C>(left, scratch_), as_columns<C>(finite, scratch_).t(), scratch_);
  }

  const Matrix<C> readout_;
  // From the first weak step on, d is counted from its last estimate. From zero, large terms would cancel.
  const Matrix<V> origin_;
  V later_weight_ = 0;  // That of the next step's log density.
};

}  // namespace jplg::JPLG_BUILD
