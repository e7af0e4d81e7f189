// One turn of L-BFGS for a batch of problems. `advance` in jplg/core/lbfgs.py defines it, and gives the reasons.
//
// NumPy needs some 150 operations for a turn, which take longer than the likelihood of a small model.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <numeric>
#include <vector>

namespace jplg::lbfgs {

using Index = std::int64_t;

constexpr int kMaxTrials = 24;
constexpr double kDecrease = 1e-4;
constexpr double kCurvature = 0.9;

struct Sizes {
  Index problems, coordinates;
  Index pairs;  // Zero if the memory is a matrix.
  Index recent;
};

struct Limits {
  double steps, tolerance, magnitude, window, trials;
};

// The arrays of a `Descent`, in its order, and then the trial. Each has a row for each problem.
template <class Real>
struct Arrays {
  struct Point {
    Real *position, *value, *gradient;
  };
  Point current, best;
  Real *direction, *length, *too_short, *too_long;
  std::int32_t* trials;
  Real *memory, *changes, *weights;  // The matrix alone, or the pairs with their moves first.
  Real *recent, *ceiling;
  std::int32_t *steps, *evaluations;
  bool *restarted, *converged, *done;
  Point tried;
  const Limits* limits;
};

template <class Real>
class Problem {
 public:
  Problem(const Arrays<Real>& all, const Sizes& sizes, Index k)
      : all_(all),
        sizes_(sizes),
        limits_(all.limits[k]),
        k_(k),
        n_(sizes.coordinates),
        current_(row(all.current)),
        best_(row(all.best)),
        tried_(row(all.tried)),
        direction_(all.direction + k * n_),
        recent_(all.recent + k * sizes.recent),
        memory_(all.memory + k * n_ * (sizes.pairs > 0 ? sizes.pairs : n_)) {}

  void advance() {
    const bool first = all_.steps[k_] < 0;
    const bool finite = std::isfinite(*tried_.value) && all_finite(tried_.gradient, n_);
    const bool accepted = first ? finite : search(finite);
    const bool lost = !accepted && (first || all_.trials[k_] >= kMaxTrials);
    const bool stuck = lost && (first || all_.restarted[k_]);
    if (first) all_.ceiling[k_] = *tried_.value;
    if (lost || first) forget();
    if (accepted && !first) learn();
    if (accepted) record();
    if (accepted || lost) begin_line();
    const std::int32_t steps = all_.steps[k_] = std::max(all_.steps[k_] + static_cast<int>(accepted), 0);
    const bool laboured = ++all_.evaluations[k_] > limits_.trials * (steps + 20);
    all_.restarted[k_] = lost || (all_.restarted[k_] && !accepted);
    all_.converged[k_] = (accepted || stuck) && has_converged(stuck);
    all_.done[k_] = all_.converged[k_] || stuck || laboured || steps >= limits_.steps;
  }

 private:
  using Point = typename Arrays<Real>::Point;
  static constexpr Real kEpsilon = std::numeric_limits<Real>::epsilon();

  [[nodiscard]] Point row(const Point& all) const {
    return {all.position + k_ * n_, all.value + k_, all.gradient + k_ * n_};
  }

  static bool all_finite(const Real* first, Index count) {
    return std::all_of(first, first + count, [](Real a) { return std::isfinite(a); });
  }

  Real dot(const Real* left, const Real* right) const {
    return static_cast<Real>(std::transform_reduce(left, left + n_, right, 0.0));
  }

  [[nodiscard]] Real rounding(const Point& point) const {
    return 4 * kEpsilon * std::max(std::abs(*point.value), static_cast<Real>(limits_.magnitude));
  }

  // Whether the trial meets the weak Wolfe conditions. It also sets the next length to try.
  bool search(bool finite) {
    const Real slope = dot(current_.gradient, direction_);
    const Real new_slope = dot(tried_.gradient, direction_);
    const Real rise = *tried_.value - *current_.value;
    Real& length = all_.length[k_];
    const bool level = rise <= rounding(current_) && new_slope <= -0.8 * slope;
    const bool lower = finite && slope < 0 && (rise <= kDecrease * length * slope || level);
    const bool acceptable = lower && (new_slope >= kCurvature * slope || all_.trials[k_] >= kMaxTrials / 2);

    (lower ? all_.too_short : all_.too_long)[k_] = length;
    const Real too_short = all_.too_short[k_];
    const Real too_long = all_.too_long[k_];
    const Real parabola = -slope * length / (2 * (rise - slope * length));
    const Real shrink = std::isfinite(parabola) ? std::clamp<Real>(parabola, 0.1, 0.5) : static_cast<Real>(0.1);
    length = std::isinf(too_long) ? 4 * too_short : too_short > 0 ? (too_short + too_long) / 2 : shrink * too_long;
    ++all_.trials[k_];
    return acceptable;
  }

  void record() {
    const auto set = [&](const Point& point) {
      std::copy_n(tried_.position, n_, point.position);
      std::copy_n(tried_.gradient, n_, point.gradient);
      *point.value = *tried_.value;
    };
    if (*tried_.value <= std::min(*best_.value + rounding(tried_), all_.ceiling[k_])) set(best_);
    set(current_);
    prepend(recent_, sizes_.recent, tried_.value, 1);
  }

  // Puts a row before the others, and drops the last.
  static void prepend(Real* table, Index rows, const Real* row, Index width) {
    std::copy_backward(table, table + (rows - 1) * width, table + rows * width);
    std::copy_n(row, width, table);
  }

  void forget() {
    if (sizes_.pairs > 0) {
      std::fill_n(weights(), sizes_.pairs, Real{0});
    } else {
      std::fill_n(memory_, n_ * n_, Real{0});
    }
  }

  void learn() {
    std::vector<Real> move(n_);
    std::vector<Real> change(n_);
    for (Index i = 0; i < n_; ++i) {
      move[i] = tried_.position[i] - current_.position[i];
      change[i] = tried_.gradient[i] - current_.gradient[i];
    }
    const Real product = dot(move.data(), change.data());
    if (!(product > 0)) return;
    if (sizes_.pairs == 0) return learn_matrix(move, change, product);
    const Real weight = 1 / product;
    if (!std::isfinite(weight) || weight == 0) return;
    prepend(memory_, sizes_.pairs, move.data(), n_);
    prepend(changes(), sizes_.pairs, change.data(), n_);
    prepend(weights(), sizes_.pairs, &weight, 1);
  }

  void learn_matrix(const std::vector<Real>& move, const std::vector<Real>& change, Real product) {
    const bool known = memory_[0] > 0;
    std::vector<Real> image = change;
    for (Index i = 0; i < n_ && known; ++i) image[i] = dot(memory_ + i * n_, change.data());
    const Real ratio = product / dot(change.data(), image.data());
    const Real scale = known ? std::max<Real>(ratio, 1) : ratio;
    const auto half = [&](Index i, Index j) {
      return move[i] / product * ((1 + scale / ratio) / 2 * move[j] - scale * image[j]);
    };
    std::vector<Real> updated(n_ * n_);
    for (Index i = 0; i < n_; ++i) {
      for (Index j = 0; j < n_; ++j) {
        updated[i * n_ + j] =
            scale * (known ? memory_[i * n_ + j] : static_cast<Real>(i == j)) + half(i, j) + half(j, i);
      }
    }
    if (all_finite(updated.data(), n_ * n_)) std::copy(updated.begin(), updated.end(), memory_);
  }

  void begin_line() {
    all_.length[k_] = 1;
    all_.too_short[k_] = 0;
    all_.too_long[k_] = std::numeric_limits<Real>::infinity();
    all_.trials[k_] = 0;
    const Real* gradient = current_.gradient;
    if (!((sizes_.pairs > 0 ? weights() : memory_)[0] > 0)) {
      const Real steepest = 1 / std::max<Real>(std::sqrt(dot(gradient, gradient)), 1);
      for (Index i = 0; i < n_; ++i) direction_[i] = -steepest * gradient[i];
    } else if (sizes_.pairs > 0) {
      two_loops();
    } else {
      for (Index i = 0; i < n_; ++i) direction_[i] = -dot(memory_ + i * n_, gradient);
    }
  }

  void two_loops() {
    const auto add = [&](Real share, const Real* row) {
      for (Index i = 0; i < n_; ++i) direction_[i] += share * row[i];
    };
    const Real* weight = weights();
    std::vector<Real> shares(std::find(weight, weight + sizes_.pairs, Real{0}) - weight);
    const auto count = static_cast<Index>(shares.size());
    for (Index i = 0; i < n_; ++i) direction_[i] = -current_.gradient[i];
    for (Index j = 0; j < count; ++j) {
      shares[j] = weight[j] * dot(memory_ + j * n_, direction_);
      add(-shares[j], changes() + j * n_);
    }
    const Real scale = 1 / (weight[0] * dot(changes(), changes()));
    for (Index i = 0; i < n_; ++i) direction_[i] *= scale;
    for (Index j = count - 1; j >= 0; --j) {
      add(shares[j] - weight[j] * dot(changes() + j * n_, direction_), memory_ + j * n_);
    }
  }

  // After a step, or when no step can be found.
  [[nodiscard]] bool has_converged(bool stuck) const {
    const Real tolerance = std::max(static_cast<Real>(limits_.tolerance), rounding(current_));
    const Real promised = std::abs(dot(current_.gradient, direction_));
    const Index entries = std::min(static_cast<Index>(limits_.window) + 1, sizes_.recent);
    const auto [least, most] = std::minmax_element(recent_, recent_ + entries);
    const bool at_rest = stuck || *most - *least <= tolerance || promised <= kEpsilon * tolerance;
    const Real value = *current_.value;
    return at_rest && promised <= 100 * tolerance && std::isfinite(value) && value <= *best_.value + 100 * tolerance;
  }

  [[nodiscard]] Real* changes() const { return all_.changes + k_ * sizes_.pairs * n_; }
  [[nodiscard]] Real* weights() const { return all_.weights + k_ * sizes_.pairs; }

  const Arrays<Real>& all_;
  const Sizes& sizes_;
  const Limits& limits_;
  const Index k_, n_;
  const Point current_, best_, tried_;
  Real *const direction_, *const recent_, *const memory_;
};

template <class Real>
void advance(const void* arrays, const Sizes& sizes) {
  for (Index k = 0; k < sizes.problems; ++k)
    Problem<Real>(*static_cast<const Arrays<Real>*>(arrays), sizes, k).advance();
}

}  // namespace jplg::lbfgs
