// What the adjoints of the filter and of the smoother share.
//
// A step has the noises v and w, and begins at a state whose error is U z. Every estimate's error is linear in
// those three. To first order the gains may be held fixed, so a change of the model reaches a covariance of two
// errors only through them: it adds change(H) U z to v, and change(A) U z to w. For two errors a and b, with
// derivatives a_v, a_w, b_v and b_w by one step's noises,
//
//     ∂Cov[a, b] / ∂R = a_v b_vᵀ                              and likewise for Q and cross_cov
//     ∂Cov[a, b] / ∂A = (a_w Cov[b, z] + b_w Cov[a, z]) Uᵀ    and likewise for H
//
// Every loss reduces to such covariances. One on a covariance has the estimate's error twice, and one on the
// likelihood has the residual twice. One on a mean has the means' errors, weighted by the loss, and the residuals
// that the mean has seen, weighted by their own values. The smoother's pass first gathers, forwards, what the earlier
// estimates owe to each z. A posterior draw is the smoothed mean of a model whose offsets hold drawn noises.
// As in forward.h, C is the covariances' kind of number and V the means'.
//
// While there are diffuse directions they are further columns of U, and their coordinates d further rows of z. An
// error's covariance with d is also its derivative by the sums that weak readings gather.
#pragma once

#include "cancellation.h"
#include "forward.h"

namespace jplg::JPLG_BUILD {

// Errors of estimates, one to a column: their derivatives by v, by w and by the state's error, and their
// covariances with z. A part that is null is zero.
template <class X>
struct Errors {
  Matrix<X> v, w, x, z;

  // Combinations of them, for the left side of `Adjoint::add_covariance`.
  template <class W>
  [[nodiscard]] JPLG_NOINLINE Errors<W> weighted(const Matrix<W> weights, Arena& arena) const {
    const auto part = [&](const Matrix<X>& from) { return from ? times(from, weights, arena) : Matrix<W>{}; };
    return {part(v), part(w), part(x), x && z.rows > x.rows ? part(z) : Matrix<W>{}};
  }
};

// A product is vectorised down the columns of its left factor, which for one trajectory must be stored in order.
template <class X>
JPLG_INLINE Matrix<X> transposed(const Matrix<X>& matrix, Arena& arena) {
  return kInLanes<X> ? matrix.t() : arena.copy_of(matrix.t());
}

// out += weight from.
template <class X>
JPLG_NOINLINE void add_scaled(const Matrix<X> out, const Matrix<X> from, Real weight = 1) {
  const int packed = in_packs(out) && in_packs(from) ? from.rows / kPackRows<X> * kPackRows<X> : 0;
  for (int j = 0; j < from.cols; ++j) {
    for (int i = 0; i < packed; i += kPackRows<X>) as<Pack<X>>(out(i, j)) += as<Pack<X>>(from(i, j)) * X(weight);
    for (int i = packed; i < from.rows; ++i) out(i, j) += from(i, j) * X(weight);
  }
}

template <class X>
JPLG_NOINLINE Matrix<X> scaled(const Matrix<X> from, Real weight, Arena& arena) {
  const Matrix<X> out = arena.zeros<X>(from.rows, from.cols);
  add_scaled(out, from, weight);
  return out;
}

template <class X>
Matrix<X> identity(int size, Arena& arena) {
  const Matrix<X> out = arena.matrix<X>(size, size);
  set_identity(out);
  return out;
}

// Copies the lower triangle to the upper.
template <class X>
JPLG_NOINLINE Matrix<X> mirrored(const Matrix<X> matrix) {
  for (int j = 0; j < matrix.cols; ++j) {
    for (int i = 0; i < j; ++i) matrix(i, j) = matrix(j, i);
  }
  return matrix;
}

// The same numbers in the covariances' kind. Lanes that share their covariances become columns, so that a product
// over the columns sums them.
template <class C, class V>
JPLG_NOINLINE Matrix<C> as_columns(const Matrix<V> from, Arena& arena) {
  if constexpr (std::is_same_v<C, V>) {
    return from;
  } else {
    if (!from) return {};
    const Matrix<C> out = arena.zeros<C>(from.rows, from.cols * kWidth<V>);
    each_entry(from, [&](int i, int j) {
      JPLG_UNROLL for (int k = 0; k < kWidth<V>; ++k) out(i, j * kWidth<V> + k) = lane(from(i, j), k);
    });
    return out;
  }
}

// Likewise for one number.
template <class C, class V>
C as_sum(V from) {
  C sum = 0;
  for (int k = 0; k < kWidth<V>; ++k) lane(sum, k) += lane(from, k);
  return sum;
}

// The lanes in which a step has no covariances. In the padding an unstable model may overflow.
template <class C>
JPLG_INLINE Mask<C> has_failed(const Step<C>& step) {
  const Mask<C> failed = step.failure != C(kOk);
  return step.after.directions ? failed || !all_finite(step.after.directions) : failed;
}

// A step's z, with any d in further rows.
template <class C>
struct Coordinates {
  JPLG_NOINLINE Coordinates(const Step<C>& step, Arena& arena)
      : U(beside(step.before.root, step.before.directions, arena)),
        onward(beside(step.rotation, step.directions, arena)),
        by_next(onward.some_rows(step.coordinates, U.cols)) {}

  Matrix<C> U;
  Matrix<C> onward;   // All the tracked rows by the next z...
  Matrix<C> by_next;  // ...and those of z alone.
};

// The matrices of a step that both adjoints use. The residual is W e, and the next state's error is L U z + w - K v.
// The step's z is `by_innovation` times e, plus `by_next` times the next z, plus what is left over.
template <class C>
struct Gains : Coordinates<C> {
  JPLG_NOINLINE Gains(const Step<C>& step, Arena& arena)
      : Coordinates<C>(step, arena),
        step(step),
        n(step.before.root.rows),
        q(step.before.directions.cols),
        W_t(transposed(step.whitener, arena)),
        K_t(transposed(step.gain, arena)),
        by_innovation(step.tracked_gain.some_rows(step.coordinates, n + q)),
        by_residual(step.by_residual.some_rows(step.coordinates, n + q)),
        leftover(step.leftover.some_rows(step.coordinates, n + q)) {
    if (q > 0) fixes = scaled(copied(step.mixing.some_rows(step.mixing.rows - q, q), arena), -1, arena);
    if (step.design) to_sums_t = times(W_t, step.design, arena);
  }

  // Adds to some errors' derivatives by v what goes through the next state's error, and through the sums.
  template <class X>
  JPLG_NOINLINE void through_next(const Matrix<X> v, const Matrix<X> of_next, const Matrix<X> with_d) const {
    multiply(v, K_t, of_next, Into::kSubtract);
    if (to_sums_t) multiply(v, to_sums_t, with_d, Into::kSubtract);
  }

  template <class X>
  [[nodiscard]] Matrix<X> d_rows(const Matrix<X>& z) const {
    return z.some_rows(n, q);
  }

  // The zeros that a product with U can skip.
  [[nodiscard]] Shape unless_diffuse(Shape shape) const { return q > 0 ? Shape::kFull : shape; }

  const Step<C>& step;
  int n, q;
  Matrix<C> W_t, K_t, by_innovation, by_residual, leftover;
  Matrix<C> fixes;      // From e to the d that the spent readings fix.
  Matrix<C> to_sums_t;  // From e to the sums, transposed. Null until a reading is weak.
};

// The derivatives by the state's error, from those by v and by w.
template <class C, class X>
JPLG_NOINLINE void through_state(const Matrix<X> out, const Stage<C>& stage, const Matrix<X> v, const Matrix<X> w) {
  multiply(out, stage.A_transposed, w);
  multiply(out, stage.H_transposed, v, Into::kAdd);
}

template <class C, class X>
Matrix<X> through_state(const Stage<C>& stage, const Matrix<X> v, const Matrix<X> w, Arena& arena) {
  const Matrix<X> out = blank<X>(w.rows, w.cols, arena);
  through_state(out, stage, v, w);
  return out;
}

// The backward pass's state, and the sums of its derivatives by the model.
template <class C, class V>
class Adjoint {
 public:
  JPLG_NOINLINE Adjoint(Means<V>& means, Arena& lasting, Arena& scratch)
      : means_(means),
        group_(means.group),
        job_(group_.job),
        n_(job_.n),
        lasting_(lasting),
        scratch_(scratch),
        healthy_(means.state.status == V(kOk)),
        by_model_(std::any_of(&job_[by(kA)], &job_[by(kInitialMean)], [](const Array& a) { return a.given; }) ||
                  job_[by(kSums)]),
        by_mean_(lasting.zeros<V>(n_, 1)),
        by_sums_(lasting.zeros<V>(job_.diffuse, 1)),
        by_cov_(lasting.zeros<C>(n_, n_)),
        by_root_(lasting.zeros<C>(n_, n_ + job_.diffuse)),
        by_weak_(lasting.zeros<C>(job_.diffuse, n_ + job_.diffuse)),
        status_(means.state.status),
        needs_R_(job_[by(kR)] || job_[by(kRVariances)] ||
                 (kChecksRounding && (job_[by(kQ)] || job_[by(kCrossCov)] || job_[by(kNoiseRoot)]))),
        cancellation_(job_, lasting) {
    for (int k = group_.count - 1; k >= 0; --k) credited_ = lane(status_, k) == kOk ? k : credited_;
    each_result([&](Slot slot, Real* first, Index size, int /*k*/) {
      std::fill_n(first, size, 0);
      const Array& array = job_[by(slot)];
      if (array.varies() || model_sums_[slot] || mean_sums_[slot]) return;
      if (slot < kInitialMean) model_sums_[slot] = lasting.zeros<C>(array.rows, array.cols);
      if (slot >= kInitialMean) mean_sums_[slot] = lasting.zeros<V>(array.rows, array.cols);
    });
  }

 protected:
  // The derivative by a result at one step, or by some of its rows. A failed trajectory's counts as zero, and
  // trajectories that share their covariances add theirs up.
  template <class X>
  [[nodiscard]] JPLG_NOINLINE Matrix<X> given(Slot slot, Index t, int first = 0, int count = -1) const {
    const Array& array = job_[by(slot)];
    const Matrix<X> out = scratch_.zeros<X>(count < 0 ? array.rows : count, array.cols);
    std::array<const Real*, kWidth<V>> from{};
    for (int k = 0; k < group_.count; ++k) {
      const Real* row = group_.result(by(slot), k, t);
      if (row != nullptr && (lane(status_, k) == kOk || is_shared(array))) from[k] = row + Index{first} * array.cols;
    }
    // An entry at a time, if every lane has one, so that each is stored once.
    if (std::is_same_v<X, V> && std::count(from.begin(), from.end(), nullptr) == 0) {
      each_entry(out, [&](int i, int j) {
        X entry = 0;
        JPLG_UNROLL for (int k = 0; k < kWidth<X>; ++k) lane(entry, k) = from[k][i * array.cols + j];
        out(i, j) = entry;
      });
      return out;
    }
    for (int k = 0; k < group_.count; ++k) {
      if (from[k] != nullptr) each_entry(out.t(), [&](int j, int i) { lane(out(i, j), k) += *from[k]++; });
    }
    return out;
  }

  // Adds to the derivative by an argument at one step, from its row `first` on.
  template <class X>
  JPLG_NOINLINE void add_to(Slot slot, Index t, const Matrix<X> values, int first = 0) {
    const Array& array = job_[by(slot)];
    if (!array || (array.varies() && t >= array.steps)) return;
    if (array.varies()) return scatter(slot, t, values, first);
    if constexpr (std::is_same_v<X, C>) {
      if (slot < kInitialMean) return add_scaled(model_sums_[slot].some_rows(first, values.rows), values);
    }
    if constexpr (std::is_same_v<X, V>) add_scaled(mean_sums_[slot].some_rows(first, values.rows), values);
  }

  // Begins the derivatives by a stage's arrays with what the later ones pass on, if there is any.
  JPLG_NOINLINE void begin(const Gains<C>& gains, bool passes_on) {
    const Stage<C>& stage = *gains.step.stage;
    const int m = stage.m;
    const bool by_Q = job_[by(kQ)] && stage.advances;
    if (gains.to_sums_t) weak_ = weak_ || gains.step.after.is_weak();
    R_ = needs_R_ ? scratch_.zeros<C>(m, job_[by(kR)] ? m : 1) : Matrix<C>{};
    cross_ = job_[by(kCrossCov)] ? scratch_.zeros<C>(n_, m) : Matrix<C>{};
    Q_ = by_Q ? scratch_.copy_of(by_cov_) : Matrix<C>{};
    if (passes_on && by_model_) {
      pass_on(gains);
    } else {
      HU_ = scratch_.zeros<C>(m, gains.U.cols);
      AU_ = scratch_.zeros<C>(n_, gains.U.cols);
      if (Q_) clear(Q_);
    }
    if (!job_[by(kH)]) HU_ = {};
    if (!job_[by(kA)] || !stage.advances) AU_ = {};
  }

  // The spent readings' pivots count in the volume. Where none was spent, the step began by taking the directions
  // out of the state's error: a map I - directions B pivotsᵀ A, in which B is the change of basis.
  JPLG_NOINLINE void add_pivots(const Gains<C>& gains) {
    const Step<C>& step = gains.step;
    const Stage<C>& stage = *step.stage;
    const int q = gains.q;
    const Matrix<C> by_loadings = scratch_.copy_of(gains.fixes.t());
    each_entry(by_loadings, [&](int j, int k) { by_loadings(j, k) = C(0.5) * by_volume_ * by_loadings(j, k); });
    if (HU_) add_scaled(HU_.some_cols(n_, q), by_loadings);
    multiply(by_root_.some_cols(n_, q), stage.H_transposed, by_loadings, Into::kAdd);
    if (!step.pivots) return;

    const Matrix<C> to_d = times(step.pivots, gains.d_rows(gains.by_next).some_cols(n_, q).t(), scratch_);
    const Matrix<C> from_state = times(stage.A_transposed.dense, to_d, scratch_);
    const Matrix<C> along = times(step.before.directions.t(), by_root_, scratch_);
    for (int k = 0; k < q; ++k) along(k, n_ + k) -= C(0.5) * by_volume_;
    if (AU_) multiply(AU_, to_d, along, Into::kSubtract);
    multiply(by_root_, from_state, along, Into::kSubtract);
    const Matrix<C> map_t = identity<C>(n_, scratch_);
    multiply(map_t, from_state, step.before.directions.t(), Into::kSubtract);
    multiply(by_cov_, times(map_t, mirrored(by_cov_), scratch_), map_t.t());
  }

  // Adds the derivatives of the sum of Cov[left, right] over the columns. The calls together must be symmetric.
  JPLG_NOINLINE void add_covariance(const Errors<C>& left, const Errors<C>& right) {
    const auto add = [](const Matrix<C>& out, const Matrix<C>& a, const Matrix<C>& b, Shape shape) {
      if (out && a && b) multiply(out, a, b.t(), Into::kAdd, shape);
    };
    if (left.v && right.v) add_to_R(left.v, right.v);
    add(cross_, left.w, right.v, Shape::kFull);
    add(Q_, left.w, right.w, Shape::kSymmetric);
    add(by_cov_, left.x, right.x, Shape::kSymmetric);
    add(HU_, left.v, right.z, Shape::kFull);
    add(AU_, left.w, right.z, Shape::kFull);
    add(by_root_.some_cols(0, right.z.rows), left.x, right.z, Shape::kFull);
    if (left.x && left.z.rows > n_)
      add(by_weak_, copied(left.z.some_rows(n_, job_.diffuse), scratch_), right.z, Shape::kFull);
  }

  // The same for Cov[errors] times a symmetric matrix.
  void add_variance(const Errors<C>& errors, const Matrix<C>& weights) {
    const Scope scope(scratch_);
    add_covariance(errors.weighted(weights, scratch_), errors);
  }

  // The same for Cov[a, b], where each trajectory has one of each.
  JPLG_NOINLINE void add_pair(const Errors<V>& a, const Errors<V>& b, const Mask<V>& live) {
    const Scope scope(scratch_);
    const auto pair = [&](const Matrix<V>& first, const Matrix<V>& second, Real weight) -> Matrix<C> {
      if (!first && !second) return {};
      const Matrix<V> both = scratch_.zeros<V>(first ? first.rows : second.rows, 2);
      for (int i = 0; i < first.rows; ++i) both(i, 0) = select(live, first[i] * V(weight), V(0));
      for (int i = 0; i < second.rows; ++i) both(i, 1) = select(live, second[i] * V(weight), V(0));
      return as_columns<C>(both, scratch_);
    };
    add_covariance({pair(a.v, b.v, 0.5), pair(a.w, b.w, 0.5), pair(a.x, b.x, 0.5),
                    a.z.rows > n_ ? pair(a.z, b.z, 0.5) : Matrix<C>{}},
                   {pair(b.v, a.v, 1), pair(b.w, a.w, 1), pair(b.x, a.x, 1), pair(b.z, a.z, 1)});
  }

  // Ends a stage, given the derivatives by the means of its readings and of its next state.
  JPLG_NOINLINE void end(const Gains<C>& gains, Index t, const Matrix<V> mean, const Matrix<V> by_readings,
                         const Matrix<V> by_next, const Mask<V>& live) {
    const Stage<C>& stage = *gains.step.stage;
    const int first = stage.first_channel;
    if (!all(live)) clear_where<V>(!live, {mean, by_readings, by_next, by_mean_, by_sums_});
    add_shift(kObservationOffset, kD, t, by_readings, first);
    if (stage.advances) add_shift(kStateOffset, kB, t, by_next, 0);
    if (!by_model_) return;
    mirrored(by_cov_);
    const Matrix<C> means = HU_ || AU_ ? as_columns<C>(mean, scratch_) : Matrix<C>{};
    const auto by_matrix = [&](const Matrix<C>& rooted, const Matrix<V>& by_shift) {
      if (!rooted) return rooted;
      add_scaled(rooted, rooted);
      const Matrix<C> out = times(rooted, gains.U.t(), scratch_, gains.unless_diffuse(Shape::kUpper));
      multiply(out, as_columns<C>(by_shift, scratch_), means.t(), Into::kAdd);
      return out;
    };
    const Matrix<C> H = by_matrix(HU_, by_readings);
    const Matrix<C> A = by_matrix(AU_, by_next);
    if (const Mask<C> failed = has_failed(gains.step); any(failed))
      clear_where<C>(failed, {H, A, R_, cross_, Q_, by_cov_, by_root_, by_weak_});
    if (H) add_to(kH, t, H, first);
    if (A) add_to(kA, t, A);
    if (Q_) add_to(kQ, t, mirrored(Q_));
    if (R_) add_to(job_[by(kR)] ? kR : kRVariances, t, job_[by(kR)] ? mirrored(R_) : R_, first);
    if (cross_) add_to(kCrossCov, t, scaled(cross_, 2, scratch_));
  }

  // Adds to the derivatives by an offset, by the matrix of the inputs beside it, and by the inputs.
  JPLG_NOINLINE void add_shift(Slot offset, Slot drive, Index t, const Matrix<V> by_shift, int first) {
    add_to(offset, t, by_shift, first);
    if (!job_[by(drive)] && !(job_[by(kU)] && job_[drive])) return;
    Shifts<V>& shifts = means_.shifts;
    shifts.move_to(t);
    if (job_[by(drive)]) add_to(drive, t, times(by_shift, shifts.u.t(), scratch_), first);
    const Matrix<V> matrix = (drive == kD ? shifts.D : shifts.B).some_rows(first, by_shift.rows);
    if (job_[by(kU)]) add_to(kU, t, times(scratch_.copy_of(matrix.t()), by_shift, scratch_));
  }

  // The covariance of d with these multiples of it.
  template <class X>
  [[nodiscard]] JPLG_NOINLINE Matrix<X> with_d(const Spread<C>& spread, const Matrix<X> weights) const {
    if (!spread.information) return scratch_.zeros<X>(weights.rows, weights.cols);
    const Matrix<C> root = inverse_root(spread.information, scratch_);
    return times(root, times(root.t(), weights, scratch_), scratch_);
  }

  // The trajectories whose stage counts.
  [[nodiscard]] JPLG_NOINLINE Mask<V> is_live(const Step<C>& step, const Matrix<V> next_mean) const {
    return healthy_ && Mask<V>(!has_failed(step)) && all_finite(next_mean);
  }

  // Short sums keep their digits in float32.
  void end_step(Index t) {
    job_.call.stop_if_interrupted();
    if (t % 1024 != 0) return;
    for (int slot = 0; slot < kLogLikelihood; ++slot) {
      flush(static_cast<Slot>(slot), model_sums_[slot]);
      flush(static_cast<Slot>(slot), mean_sums_[slot]);
    }
  }

  // Writes the derivatives by the first state, whose root is U, and those of the trajectories that failed.
  JPLG_NOINLINE void finish(const Matrix<C> U) {
    const Scope scope(scratch_);
    // The derivatives by the sums have the square of a weak reading's condition number.
    ask_for_doubles(group_, Mask<V>(weak_ || cancellation_.exceeds(1e-3)));
    add_to(kInitialMean, 0, by_mean_);
    const Matrix<C> by_root = scaled(by_root_.some_cols(0, n_), 2, scratch_);
    add_to(kInitialRoot, 0, by_root);
    add_to(kDirections, 0, scaled(by_root_.some_cols(n_, job_.diffuse), 2, scratch_));
    add_to(kInformation, 0, scaled(by_weak_.some_cols(n_, job_.diffuse), -1, scratch_));
    add_to(kSums, 0, by_sums_);
    add_to(kVolume, 0, Matrix<C>{&by_volume_, 1, 1, 1, 0});
    // A belief's root has derivatives of its own. A model's takes those along its large pivots, as in
    // jplg/core/factored.py: under a vague prior the slack would lose them to rounding.
    auto* large = scratch_.take<Mask<C>>(n_);
    for (int i = 0; i < n_; ++i) large[i] = U(i, i) * U(i, i) > C(0.03 * 0.03) * row_variance(U, i);
    add_to(kInitialCov, 0, job_[kInitialScale] ? by_cov_ : by_covariance(U, large, by_root, by_cov_, scratch_));
    end_step(0);
    each_result([&](Slot /*slot*/, Real* first, Index size, int k) {
      if (lane(status_, k) == kOk) return;
      const bool counts = is_weighted(k);
      std::transform(first, first + size, first, [&](Real x) { return counts ? kNaN : std::isfinite(x) ? x : 0; });
    });
  }

  Means<V>& means_;
  const Group<V>& group_;
  const Job& job_;
  const int n_;
  Arena &lasting_, &scratch_;
  const Mask<V> healthy_;
  const bool by_model_;  // Whether any array that the covariances depend on is differentiated by.
  // The derivatives by the predicted state's mean and covariance, and the second times U, which would cancel under
  // a vague prior if it were multiplied out.
  const Matrix<V> by_mean_, by_sums_;
  const Matrix<C> by_cov_, by_root_;
  // Once a reading is weak, the sums are as further states, whose covariance with the others is the directions, and
  // whose own is minus the information. These are their rows of `by_root_`.
  const Matrix<C> by_weak_;
  C by_volume_ = 0;
  const V status_;  // As the verb itself found it, which is given as the first status.

 private:
  // The closed loop is applied by its factors, to one side and then to the other. Multiplied out, its rounding would
  // be as large as the gain in every direction, and would compound.
  JPLG_NOINLINE void pass_on(const Gains<C>& gains) {
    const Stage<C>& stage = *gains.step.stage;
    const auto by_noise = [&](const Matrix<C>& by_next, const Matrix<C>& by_sums) {
      const Matrix<C> v = scratch_.zeros<C>(stage.m, by_next.cols);
      gains.through_next(v, by_next, by_sums);
      return v;
    };
    const auto of_d = [&](const Matrix<C>& rooted) { return rooted.some_cols(n_, gains.q); };
    const Matrix<C> by_root = by_root_.some_cols(0, gains.U.cols);
    if (gains.to_sums_t) copy(by_weak_, times(by_weak_, gains.by_next.t(), scratch_));
    AU_ = times(by_root, gains.by_next.t(), scratch_);
    HU_ = by_noise(AU_, by_weak_);
    through_state(by_root, stage, HU_, AU_);

    const Scope scope(scratch_);
    const Matrix<C> with_next = by_noise(by_cov_, of_d(AU_).t());
    if (cross_) copy(cross_, with_next.t());
    add_to_R(with_next, gains.K_t, Into::kSubtract);
    if (gains.to_sums_t) add_to_R(of_d(HU_), gains.to_sums_t, Into::kSubtract);
    const auto by_variance = [&](int j) { return R_(j, R_.cols > 1 ? j : 0); };
    if (R_) cancellation_.step_back(gains.step, by_cov_, by_variance, scratch_);
    const Matrix<C> one_side = through_state(stage, with_next, by_cov_, scratch_).t();
    through_state(by_cov_, stage, by_noise(one_side, of_d(by_root).t()), one_side);
    symmetrized(by_cov_);
  }

  template <class Function>
  void each_result(Function function) const {
    for (int index = 0; index < kLogLikelihood; ++index) {
      const auto slot = static_cast<Slot>(index);
      const Array& array = job_[by(slot)];
      for (int k = 0; k < group_.count && array; ++k)
        function(slot, group_.start(by(slot), k), array.steps * array.rows * array.cols, k);
    }
  }

  [[nodiscard]] bool is_shared(const Array& array) const {
    const Call& call = job_.call;
    return !std::equal(array.batch + call.mapped_rank, array.batch + call.batch_rank,
                       job_[kStatus].batch + call.mapped_rank);
  }

  // Whether the loss depends on a trajectory.
  [[nodiscard]] bool is_weighted(int k) const {
    for (int slot = by(kLogLikelihood); slot < kSlots; ++slot) {
      const Array& array = job_.call.arrays[slot];
      if (!array || is_shared(array)) continue;
      const Real* first = group_.start(static_cast<Slot>(slot), k);
      if (std::any_of(first, first + array.steps * array.rows * array.cols, [](Real x) { return x != 0; })) return true;
    }
    return false;
  }

  void add_to_R(const Matrix<C>& left, const Matrix<C>& right, Into into = Into::kAdd) const {
    if (job_[by(kR)]) return multiply(R_, left, right.t(), into, Shape::kSymmetric);
    const C sign = into == Into::kAdd ? 1 : -1;
    if (R_) each_entry(left, [&](int i, int j) { R_[i] += sign * left(i, j) * right(i, j); });
  }

  // The caller sums the derivatives by shared arrays, so those of a whole group may go to one of its trajectories.
  template <class X>
  JPLG_NOINLINE void scatter(Slot slot, Index t, const Matrix<X> values, int first) const {
    const Array& array = job_[by(slot)];
    const bool summed = !std::is_same_v<X, V>;
    for (int k = summed ? credited_ : 0; k < (summed ? credited_ + 1 : group_.count); ++k) {
      Real* to = group_.start(by(slot), k) + (t * array.rows + first) * array.cols;
      each_entry(values.t(), [&](int j, int i) { *to++ += lane(values(i, j), k); });
    }
  }

  template <class X>
  void flush(Slot slot, const Matrix<X>& sum) const {
    if (!sum) return;
    scatter(slot, 0, sum, 0);
    clear(sum);
  }

  const bool needs_R_;  // `cancellation_` reads the derivatives by its diagonal, whichever noise is asked for.
  Cancellation<C> cancellation_;
  Mask<C> weak_ = false;
  int credited_ = 0;
  // One stage's derivatives by its noise's covariance, and half those by H U and by A U. Null if not wanted.
  Matrix<C> R_, cross_, Q_, HU_, AU_;
  std::array<Matrix<C>, kLogLikelihood> model_sums_;
  std::array<Matrix<V>, kLogLikelihood> mean_sums_;
};

}  // namespace jplg::JPLG_BUILD
