// From derivatives by what `smooth` reports, to those by its arguments.
//
// A step's noises reach the estimates of later states through the predicted state's error, as in the filter. They
// reach those of earlier states through the smoothed z. So a forward pass first gathers the derivatives by the
// earlier estimates, as derivatives by the mean and the covariance of each z.
#pragma once

#include <map>

#include "adjoint.h"

namespace jplg::JPLG_BUILD {

template <class C, class V>
class SmootherAdjoint : Adjoint<C, V> {
  using Base = Adjoint<C, V>;
  using Base::by_mean_, Base::by_model_, Base::group_, Base::job_, Base::lasting_, Base::n_;
  Arena& scratch_ = Base::scratch_;

 public:
  JPLG_NOINLINE SmootherAdjoint(Means<V>& means, const Group<C>& /*models*/, Arena& lasting, Arena& scratch)
      : Base(means, lasting, scratch),
        by_covs_(by_model_ && (job_[by(kCov)] || job_[by(kLagOneCov)] || job_[by(kObservationCov)])),
        z_(lasting.zeros<V>(n_ + job_.diffuse, 1)),
        score_(lasting.zeros<V>(n_, 1)),
        with_loss_(lasting.zeros<V>(z_.rows, 1)),
        z_cov_(lasting.zeros<C>(z_.rows, z_.rows)),
        informed_(lasting.zeros<C>(n_, z_.rows)) {
    checkpoints_[0] = {lasting.zeros<V>(z_.rows, 1), lasting.zeros<C>(z_.rows, z_.rows)};
  }

  JPLG_NOINLINE void forward(const Stretch<C>& stretch, Arena& arena) {
    ByCoordinates now = checkpoints_.at(stretch.begin);
    earlier_.clear();
    for (Index t = stretch.begin; t < stretch.end; ++t) {
      for (int s = 0; s < job_.stages; ++s) now = gather(*stretch.at(t)[s], t, now, arena);
    }
    checkpoints_[stretch.end] = {lasting_.copy_of(now.mean), lasting_.copy_of(now.cov)};
  }

  JPLG_NOINLINE void backward(const Stretch<C>& stretch, const Trail<V>& trail) {
    for (Index t = stretch.end - 1; t >= stretch.begin; --t) {
      for (int s = job_.stages - 1; s >= 0; --s)
        step_back(*stretch.at(t)[s], t, trail, static_cast<int>(stretch.position(t, s)));
      if (t == 0) return this->finish(stretch.steps[0]->before.root);
      this->end_step(t);
    }
  }

 private:
  struct ByCoordinates {
    Matrix<V> mean;
    Matrix<C> cov;
  };

  // What the forward pass leaves of a stage.
  struct Earlier {
    Matrix<V> by_state, by_missing;  // The derivatives by the smoothed means of the state and of the readings.
    Matrix<V> own, next;             // All so far, by the stage's z and by the next.
    Matrix<C> by_state_cov, own_cov;
  };

  JPLG_NOINLINE ByCoordinates gather(const Step<C>& step, Index t, const ByCoordinates& before, Arena& arena) {
    const Scope scope(scratch_);
    const Stage<C>& stage = *step.stage;
    const auto [U, onward, by_next] = Coordinates<C>(step, scratch_);
    const int size = U.cols;
    const bool first = stage.first_channel == 0;
    Earlier& found = earlier_.emplace_back();
    found.own = arena.copy_of(before.mean.some_rows(0, size));
    if (first && job_[by(kMean)]) {
      found.by_state = arena.copy_of(this->template given<V>(kMean, t));
      multiply(found.own, U.t(), found.by_state, Into::kAdd, size > n_ ? Shape::kFull : Shape::kLeftUpper);
    }
    found.next = times(by_next.t(), found.own, arena);
    if (job_[by(kObservationMean)]) {
      found.by_missing = arena.copy_of(this->template given<V>(kObservationMean, t, stage.first_channel, stage.m));
      const V* y = this->means_.readings.at(t) + stage.first_channel;
      for (int j = 0; j < stage.m; ++j) found.by_missing[j] = select(is_seen(y[j]), V(0), found.by_missing[j]);
      multiply(found.next, onward.some_rows(0, stage.m).t(), found.by_missing, Into::kAdd);
    }
    if (!by_covs_) return {found.next, {}};

    const Matrix<C> next = arena.zeros<C>(size, size);
    const auto add = [&](const Matrix<C>& out, const Matrix<C>& left, const Matrix<C>& weights,
                         const Matrix<C>& right) {
      multiply(out, times(transposed(left, scratch_), weights, scratch_), right, Into::kAdd, Shape::kSymmetric);
    };
    found.own_cov = arena.copy_of(before.cov.some_rows(0, size).some_cols(0, size));
    if (first && job_[by(kCov)]) {
      found.by_state_cov = arena.copy_of(symmetrized(this->template given<C>(kCov, t)));
      add(found.own_cov, U, found.by_state_cov, U);
    }
    add(next, by_next, mirrored(found.own_cov), by_next);
    if (stage.advances && job_[by(kLagOneCov)]) {
      const Matrix<C> weights = scaled(this->template given<C>(kLagOneCov, t), 0.5, scratch_);
      const Matrix<C> state = times(U, by_next, scratch_, size > n_ ? Shape::kFull : Shape::kLeftLower);
      const Matrix<C> next_U = next_root(step);
      add(next, next_U, weights, state);
      add(next, state, weights.t(), next_U);
    }
    if (job_[by(kObservationCov)]) {
      const Matrix<C> readings = onward.some_rows(0, stage.m);
      add(next, readings, by_missing_cov(step, t), readings);
    }
    return {found.next, mirrored(next)};
  }

  // The next state by its z, which has as many rows as this stage's.
  [[nodiscard]] Matrix<C> next_root(const Step<C>& step) const {
    const Spread<C>& after = step.after;
    return beside(after.root, after.directions ? after.directions : scratch_.zeros<C>(n_, step.before.directions.cols),
                  scratch_);
  }

  // Sets what is known of the next z where no later stage counts: it is standard normal, and d is as estimated.
  JPLG_NOINLINE void begin_anew(const Gains<C>& gains, const Earlier& earlier, const Matrix<V> sums) {
    const Spread<C>& after = gains.step.after;
    const int q = gains.q;
    const Matrix<C> cov = this->with_d(after, identity<C>(q, scratch_));
    const Matrix<V> d = after.information ? estimate(after.information, sums, scratch_) : scratch_.zeros<V>(q, 1);
    const Matrix<V> with_d = this->with_d(after, gains.d_rows(earlier.next));
    for (int i = 0; i < n_; ++i) {
      with_loss_[i] = select(followed_, with_loss_[i], earlier.next[i]);
      z_cov_(i, i) = select(ended_, C(1), z_cov_(i, i));
    }
    for (int k = 0; k < q; ++k) {
      with_loss_[n_ + k] = select(followed_, with_loss_[n_ + k], with_d[k]);
      z_[n_ + k] = select(followed_, z_[n_ + k], d[k]);
    }
    each_entry(cov, [&](int i, int j) { z_cov_(n_ + i, n_ + j) = select(ended_, cov(i, j), z_cov_(n_ + i, n_ + j)); });
  }

  // Moving the next state along its directions moves only the estimate of their coordinates.
  JPLG_NOINLINE void project_later(const Gains<C>& gains, const Earlier& earlier) {
    project(by_mean_, gains.step, scratch_, scaled(copied(gains.d_rows(earlier.next), scratch_), -1, scratch_));
    project(score_, gains.step, scratch_);
    project(informed_, gains.step, scratch_, gains.d_rows(identity<C>(z_.rows, scratch_)));
  }

  JPLG_NOINLINE void step_back(const Step<C>& step, Index t, const Trail<V>& trail, int at) {
    const Scope scope(scratch_);
    const Stage<C>& stage = *step.stage;
    const int m = stage.m;
    const Gains<C> gains(step, scratch_);
    const int size = gains.U.cols;
    const Earlier& earlier = earlier_[at];
    const Mask<V> live = this->is_live(step, trail.means.col(at + 1));
    const Matrix<V> residual = trail.residuals.col(at).some_rows(0, m);
    if (size > n_ && !step.after.directions) {  // The later stages have no d, and leave padding in its rows.
      clear_where<V>(true, {gains.d_rows(z_), gains.d_rows(with_loss_)});
      clear_where<C>(true, {gains.d_rows(z_cov_)});
    }
    if (!all(followed_) || any(ended_)) begin_anew(gains, earlier, trail.sums.col(at + 1));
    if (step.pivots) project_later(gains, earlier);

    // The loss moves with the covariance of two errors: that of the means, as it weighs them; and the score's.
    const Matrix<V> by_readings = scratch_.zeros<V>(m, 1);
    const Matrix<V> left = times(gains.leftover.t(), earlier.own, scratch_);
    multiply(by_readings, gains.by_innovation.t(), earlier.own, Into::kSubtract);
    if (earlier.by_missing) {
      multiply(by_readings, step.tracked_gain.some_rows(0, m).t(), earlier.by_missing, Into::kSubtract);
      multiply(left, step.leftover.some_rows(0, m).t(), earlier.by_missing, Into::kAdd);
    }
    const Matrix<V> later = scratch_.copy_of(by_mean_);
    gains.through_next(by_readings, later, gains.d_rows(with_loss_));
    if (!all(live)) clear_where<V>(!live, {by_readings});
    if (job_[by(kY)]) this->add_to(kY, t, scaled(by_readings, -1, scratch_), stage.first_channel);
    if (earlier.by_missing) {
      const Matrix<V> by_seen = this->template given<V>(kObservationMean, t, stage.first_channel, m);
      add_scaled(by_seen, earlier.by_missing, -1);
      this->add_to(kY, t, by_seen, stage.first_channel);
      add_scaled(by_readings, earlier.by_missing);
    }
    copy(by_mean_, through_state(stage, by_readings, later, scratch_));
    if (earlier.by_state) add_scaled(by_mean_, earlier.by_state);

    this->begin(gains, by_covs_);
    if (by_model_) {
      const Matrix<V> with_loss = with_loss_.some_rows(0, size);
      const Matrix<V> z = z_.some_rows(0, size);
      const Matrix<V> by_v = times(gains.W_t, residual, scratch_);
      const Errors<V> of_means{by_readings, later, {}, times(gains.by_next, with_loss, scratch_)};
      gains.through_next(by_v, score_, gains.d_rows(z));
      const Errors<V> of_score{by_v, score_, {}, times(gains.by_next, z, scratch_)};
      multiply(of_means.z, gains.leftover, left, Into::kAdd);
      multiply(of_score.z, gains.by_innovation, trail.innovations.col(at), Into::kAdd);
      this->add_pair(of_means, of_score, live);
      copy(with_loss, of_means.z);
      copy(z, of_score.z);
      copy(score_, through_state(stage, of_score.v, of_score.w, scratch_));
      if (!all(live)) clear_where<V>(!live, {z_, score_});
      if (t == 0 && stage.first_channel == 0) {
        this->add_pair({{}, {}, by_mean_, with_loss}, {{}, {}, score_, z}, live);
        place(this->by_sums_, 0, gains.d_rows(with_loss));
      }
    }
    followed_ = live;
    ended_ = has_failed(step);
    if (by_covs_) add_covariances(gains, earlier, t);
    this->end(gains, t, trail.means.col(at), by_readings, later, live);
  }

  JPLG_NOINLINE void add_covariances(const Gains<C>& gains, const Earlier& earlier, Index t) {
    const Scope scope(scratch_);
    const Step<C>& step = gains.step;
    const Stage<C>& stage = *step.stage;
    const int m = stage.m;
    const int size = gains.U.cols;
    const Shape upper = gains.unless_diffuse(Shape::kUpper);
    const Matrix<C> next_cov = z_cov_.some_rows(0, size).some_cols(0, size);
    const Matrix<C> with_next = times(gains.by_next, next_cov, scratch_);  // Cov[z, next z]
    const Matrix<C> z_cov = scratch_.zeros<C>(size, size);
    multiply(z_cov, with_next, gains.by_next.t(), Into::kAdd, Shape::kSymmetric);
    multiply(z_cov, gains.leftover, gains.leftover.t(), Into::kAdd, Shape::kSymmetric);

    // The errors of z, with their signs turned. A change of the state's error goes past z: see `of_state`.
    Errors<C> of_z{scratch_.copy_of(gains.by_innovation.t()),
                   times(informed_.some_cols(0, size), gains.by_next.t(), scratch_),
                   {},
                   scaled(mirrored(z_cov), -1, scratch_)};
    gains.through_next(of_z.v, of_z.w, gains.d_rows(of_z.z));
    const Matrix<C> informed = through_state(stage, of_z.v, of_z.w, scratch_);
    this->add_variance(of_z, earlier.own_cov);

    Errors<C> of_state{{}, {}, identity<C>(n_, scratch_), times(z_cov, gains.U.t(), scratch_, upper)};
    multiply(of_state.x, informed, gains.U.t(), Into::kSubtract, upper);
    if (earlier.by_state_cov) this->add_variance(of_state, earlier.by_state_cov);

    if (stage.advances && job_[by(kLagOneCov)]) {
      const Matrix<C> back = scaled(gains.U.t(), -1, scratch_);
      const Matrix<C> next_U = next_root(step);
      of_state.v = times(of_z.v, back, scratch_, upper);
      of_state.w = times(of_z.w, back, scratch_, upper);
      const Errors<C> of_next = smoothed(gains, scratch_.zeros<C>(m, n_), identity<C>(n_, scratch_), next_U,
                                         times(with_next, next_U.t(), scratch_, upper));
      const Matrix<C> weights = scaled(this->template given<C>(kLagOneCov, t), 0.5, scratch_);
      this->add_covariance(of_next.weighted(weights, scratch_), of_state);
      this->add_covariance(of_state.weighted(weights.t(), scratch_), of_next);
    }
    if (job_[by(kObservationCov)]) {
      const Matrix<C> by_next = gains.onward.some_rows(0, m);
      const Matrix<C> with_z = times(with_next, by_next.t(), scratch_);
      multiply(with_z, gains.leftover, step.leftover.some_rows(0, m).t(), Into::kAdd);
      const Matrix<C> v = identity<C>(m, scratch_);
      add_scaled(v, step.tracked_gain.some_rows(0, m).t(), -1);
      this->add_variance(smoothed(gains, v, scratch_.zeros<C>(n_, m), by_next, with_z), by_missing_cov(step, t));
    }
    if (step.pivots) this->add_pivots(gains);

    copy(next_cov, z_cov);
    copy(informed_.some_cols(0, size), informed);
    if (any(ended_)) clear_where<C>(ended_, {z_cov_, informed_});
  }

  // The smoothed errors of variables whose filtered errors are made of v and of the next state's error, by the
  // first two matrices, which are overwritten. `by_next` is their covariance with the next z.
  JPLG_NOINLINE Errors<C> smoothed(const Gains<C>& gains, const Matrix<C> v, const Matrix<C> next,
                                   const Matrix<C> by_next, const Matrix<C> with_z) const {
    multiply(next, informed_.some_cols(0, by_next.cols), by_next.t(), Into::kSubtract);
    gains.through_next(v, next, gains.d_rows(with_z));
    return {v, next, through_state(*gains.step.stage, v, next, scratch_), with_z};
  }

  JPLG_NOINLINE Matrix<C> by_missing_cov(const Step<C>& step, Index t) const {
    const Matrix<C> found = symmetrized(this->template given<C>(kObservationCov, t));
    const auto seen = [&](int j) { return step.whitener(j, j) != C(0); };
    each_entry(found, [&](int i, int j) { found(i, j) = select(seen(i) || seen(j), C(0), found(i, j)); });
    return found;
  }

  const bool by_covs_;
  std::map<Index, ByCoordinates> checkpoints_;  // At the beginning of each stretch.
  std::vector<Earlier> earlier_;
  // Of the next stage, given all the readings: the mean of z, the score of the state, and the covariance of z with
  // the loss on the means; the covariance of z, and the later readings' information times U.
  const Matrix<V> z_, score_, with_loss_;
  const Matrix<C> z_cov_, informed_;
  Mask<V> followed_ = false;  // Whether that stage counts...
  Mask<C> ended_ = true;      // ...and whether it has no covariances.
};

}  // namespace jplg::JPLG_BUILD
