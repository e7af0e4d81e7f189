// The interior-point method of jplg/control/ddp/interior.py, which explains it and defines its answers.
#pragma once

#include "matrix.h"

namespace jplg::JPLG_BUILD {

// A row of numbers for each step. A matrix lies in its row, one of its own rows after another.
template <class V>
struct Steps {
  V* data;
  int steps, size;

  Steps(int steps, int size, Arena& arena)
      : data(arena.take<V>(static_cast<std::size_t>(steps) * size)), steps(steps), size(size) {
    std::fill(data, (*this)[steps], V(0));
  }
  JPLG_INLINE V* operator[](int t) const { return data + static_cast<std::ptrdiff_t>(t) * size; }
  [[nodiscard]] Matrix<V> matrix() const { return {data, steps, size, size, 1}; }
};

// Those fields of `Expansion`.
template <class C>
struct Matrices {
  Steps<C> jacobian, hessian, normals;
};

// Its other fields, those of `Interior` side by side, and the other arguments of `minimum`.
template <class V>
struct Program {
  Steps<V> gradient, excess, last_gradient, last_hessian, interior, resolution, goal;
};

// `C` is `Real` if the lanes share their matrices. Fetching from memory takes most of the time, so each sweep
// over the steps does all that it can.
template <class V, class C>
class InteriorPoint {
 public:
  InteriorPoint(const Matrices<C>& matrices, const Program<V>& program, Arena& arena)
      : matrices_(matrices),
        given_(program),
        steps_(program.excess.steps),
        n_(program.last_gradient.size),
        z_(program.gradient.size),
        l_(z_ - n_),
        p_(program.excess.size),
        arena_(arena) {
    for (int t = 0; t < steps_; ++t) {
      const V* now = given_.interior[t];
      for (int i = 0; i < p_; ++i) residual_[t][i] = given_.excess[t][i] + now[i] - now[p_ + i];
      gap_ += dot(2 * p_, now, 1, now + 2 * p_);
    }
  }

  // Writes the fields of `Minimum`.
  template <class Write>
  void minimise(Write write) {
    V error = 0;
    Mask<V> going = true;
    for (int count = 1; any(going); ++count) {
      error = select(going, iterate(going), error);
      const Mask<V> ended = going && (!(error > given_.goal[0][0]) || Mask<V>(count == kMostSteps));
      if (any(ended)) keep_feedback(ended);
      going = going && !ended;
    }
    const Matrix<V> points = points_.matrix();
    const Matrix<V> interior = given_.interior.matrix();
    for (const Matrix<V>& result : {points.some_cols(0, n_), points.some_cols(n_, l_).some_rows(0, steps_),
                                    costates_.matrix(), last_gain_.matrix(), interior.some_cols(0, p_),
                                    interior.some_cols(2 * p_, p_), Matrix<V>{&error, 1, 1, 1, 0}}) {
      write(result);
    }
  }

 private:
  static constexpr int kMostSteps = 80;

  // The sum of products along two arrays, which advance by these strides.
  template <class A>
  JPLG_INLINE static V dot(int count, const A* a, std::ptrdiff_t a_stride, const V* b, std::ptrdiff_t b_stride = 1) {
    V total = 0;
    for (int k = 0; k < count; ++k) total += a[k * a_stride] * b[k * b_stride];
    return total;
  }

  // One step of the lanes that are going, and the error that it leaves.
  V iterate(const Mask<V>& going) {
    Mask<V> convex = true;
    std::copy_n(given_.last_hessian[0], n_ * n_, curvature_[steps_]);
    std::copy_n(given_.last_gradient[0], n_, slopes_[steps_]);
    for (int t = steps_ - 1; t >= 0; --t) {
      convex = factorise(t) && convex;
      solve_backwards<false>(t, 0, 0);
    }
    V products = 0;
    const V reach = V(1) / max(solve_forwards<false>(products), V(1));
    const V left = min(max(V(1) - reach + reach * reach * products / gap_, V(0)), V(1));
    const V centre = max(left * left * left * gap_, given_.goal[0][0] / V(16)) / V(static_cast<Real>(2 * steps_ * p_));
    for (int t = steps_ - 1; t >= 0; --t) solve_backwards<true>(t, centre, reach);
    const V most = V(1) - min(max(left, V(static_cast<Real>(1e-4))), V(static_cast<Real>(0.01)));
    const V share = most / max(solve_forwards<true>(products), most);
    return select(convex, advance(going, share), V(kNaN));
  }

  // Takes a share of Newton's step. Gives the error.
  V advance(const Mask<V>& going, const V share) {
    const int p = p_;
    V gap = 0;
    V unmet = 0;
    V bent = 0;
    const auto move = [&](int t, int size, const auto* hessian, V* gradient) {
      for (int i = 0; i < size; ++i) {
        const V change = dot(size, hessian + i * size, 1, moves_[t]);
        points_[t][i] += select(going, share * moves_[t][i], V(0));
        gradient[i] += share * change;
        bent += change * moves_[t][i];
      }
    };
    move(steps_, n_, given_.last_hessian[0], given_.last_gradient[0]);
    for (int t = steps_ - 1; t >= 0; --t) {
      move(t, z_, matrices_.hessian[t], given_.gradient[t]);
      V *now = given_.interior[t], *residual = residual_[t];
      const V *way = way_[t], *resolution = given_.resolution[0];
      for (int i = 0; i < p; ++i) {
        const V more = select(going, share * way[2 * p + i], V(0));
        now[i] += select(going, share * way[i], V(0));
        now[p + i] += share * way[p + i];
        now[2 * p + i] += more;
        now[3 * p + i] -= more;
        residual[i] = (V(1) - share) * residual[i] + resolution[i] * more * inverses_[t][i];
        unmet += now[2 * p + i] * (abs(residual[i]) - resolution[i] * V(static_cast<Real>(0.05)));
        gap += now[i] * now[2 * p + i] + now[p + i] * now[3 * p + i];
      }
    }
    gap_ = gap;
    return gap + max(unmet, V(0)) + (V(1) - share) * (V(1) - share) * abs(bent);
  }

  void keep_feedback(const Mask<V>& where) {
    for (int t = 0; t <= steps_; ++t) {
      for (int i = 0; i < n_; ++i)
        costates_[t][i] = select(where, slopes_[t][i] + dot(n_, curvature_[t] + i * n_, 1, moves_[t]), costates_[t][i]);
    }
    for (int i = 0; i < steps_ * l_ * n_; ++i) last_gain_[0][i] = select(where, gain_[0][i], last_gain_[0][i]);
  }

  // A step of `riccati.factorise`. Gives whether it is convex.
  JPLG_INLINE Mask<V> factorise(int t) {
    const int n = n_, l = l_, z = z_, p = p_;
    V *product = scratch_[0], *hessian = scratch_[1], *left = scratch_[2], *stiff = scratch_[3];
    const C *jacobian = matrices_.jacobian[t], *normals = matrices_.normals[t], *own = matrices_.hessian[t];
    const V *now = given_.interior[t], *later = curvature_[t + 1];
    V *inverse = inverses_[t], *stiffness = stiffness_[t], *gain = gain_[t], *pivots = pivots_[t];
    V* curvature = curvature_[t];
    for (int i = 0; i < 2 * p; ++i) inverse[i] = V(1) / now[2 * p + i];
    for (int i = 0; i < p; ++i)
      stiffness[i] = V(1) / ((now[i] + given_.resolution[0][i]) * inverse[i] + now[p + i] * inverse[p + i]);
    for (int j = 0; j < z; ++j) {
      for (int i = 0; i < n; ++i) product[i] = dot(n, jacobian + j, z, later + i * n);
      for (int i = j; i < z; ++i)
        hessian[j * z + i] = hessian[i * z + j] = own[i * z + j] + dot(n, jacobian + i, z, product);
    }
    for (int a = 0; a < l; ++a) {
      for (int i = 0; i < p; ++i) stiff[i] = stiffness[i] * normals[i * z + n + a];
      for (int j = 0; j < z; ++j)
        (j < n ? gain[a * n + j] : pivots[a * l + j - n]) = hessian[(n + a) * z + j] + dot(p, normals + j, z, stiff);
      V& pivot = pivots[a * l + a];
      pivot += select(abs(pivot) > V(0), V(8 * kEpsilon) * abs(pivot), V(1));
    }
    const Mask<V> convex = eliminate(pivots);
    for (int j = 0; j < n; ++j) solve(pivots, gain + j, n);
    for (int j = 0; j < n; ++j) {
      for (int i = 0; i < z; ++i) product[i] = hessian[i * z + j] - dot(l, hessian + i * z + n, 1, gain + j, n);
      for (int i = 0; i < p; ++i) {
        left[j * p + i] = normals[i * z + j] - dot(l, normals + i * z + n, 1, gain + j, n);
        stiff[i] = stiffness[i] * left[j * p + i];
      }
      for (int i = 0; i <= j; ++i) {
        curvature[i * n + j] = curvature[j * n + i] =
            product[i] - dot(l, gain + i, n, product + n) + dot(p, left + i * p, 1, stiff);
      }
    }
    return convex;
  }

  // Gaussian elimination in place, which leaves the reciprocal of each pivot. Gives whether all were positive.
  JPLG_INLINE Mask<V> eliminate(V* matrix) const {
    const int l = l_;
    Mask<V> positive = true;
    for (int k = 0; k < l; ++k) {
      positive = positive && matrix[k * l + k] > V(0);
      matrix[k * l + k] = V(1) / matrix[k * l + k];
      for (int i = k + 1; i < l; ++i) {
        matrix[i * l + k] = matrix[i * l + k] * matrix[k * l + k];
        for (int j = k + 1; j < l; ++j) matrix[i * l + j] -= matrix[i * l + k] * matrix[k * l + j];
      }
    }
    return positive;
  }

  JPLG_INLINE void solve(const V* matrix, V* x, std::ptrdiff_t stride) const {
    const int l = l_;
    for (int i = 1; i < l; ++i) x[i * stride] -= dot(i, matrix + i * l, 1, x, stride);
    for (int i = l - 1; i >= 0; --i) {
      const V* row = matrix + i * l + i;
      x[i * stride] = (x[i * stride] - dot(l - 1 - i, row + 1, 1, x + (i + 1) * stride, stride)) * row[0];
    }
  }

  // A step of the first half of Newton's step. The predictor has left in `way_` the products to correct for.
  template <bool kCorrects>
  JPLG_INLINE void solve_backwards(int t, const V centre, const V reach) {
    const int n = n_, l = l_, z = z_, p = p_;
    V *forces = scratch_[0], *gradient = scratch_[1], *way = way_[t];
    const V* now = given_.interior[t];
    for (int i = 0; kCorrects && i < 2 * p; ++i) way[i] = (centre - reach * way[i]) * inverses_[t][i] - now[i];
    for (int i = 0; i < p; ++i) {
      const V closer = kCorrects ? way[i] - way[p + i] : now[p + i] - now[i];
      forces[i] = now[2 * p + i] + stiffness_[t][i] * (residual_[t][i] + closer);
    }
    for (int j = 0; j < z; ++j) {
      gradient[j] = given_.gradient[t][j] + dot(p, matrices_.normals[t] + j, z, forces) +
                    dot(n, matrices_.jacobian[t] + j, z, slopes_[t + 1]);
    }
    for (int j = 0; j < n; ++j) slopes_[t][j] = gradient[j] - dot(l, gain_[t] + j, n, gradient + n);
    for (int a = 0; a < l; ++a) moves_[t][n + a] = gradient[n + a];
    solve(pivots_[t], moves_[t] + n, 1);
  }

  // The second half. Gives the largest share of its value that the step takes from a positive number.
  template <bool kCorrects>
  V solve_forwards(V& products) {
    const int n = n_, l = l_, z = z_, p = p_;
    V closing = 0;
    V total = 0;
    for (int t = 0; t < steps_; ++t) {
      const V *now = given_.interior[t], *inverse = inverses_[t];
      V *way = way_[t], *move = moves_[t];
      for (int a = 0; a < l; ++a) move[n + a] = -move[n + a] - dot(n, gain_[t] + a * n, 1, move);
      for (int i = 0; i < n; ++i) moves_[t + 1][i] = dot(z, matrices_.jacobian[t] + i * z, 1, move);
      for (int i = 0; i < p; ++i) {
        V slack = kCorrects ? way[i] : -now[i];
        V breach = kCorrects ? way[p + i] : -now[p + i];
        const V more =
            stiffness_[t][i] * (residual_[t][i] + (slack - breach) + dot(z, matrices_.normals[t] + i * z, 1, move));
        const V below = more * inverse[i], above = more * inverse[p + i];
        slack -= now[i] * below;
        breach += now[p + i] * above;
        const V own = kCorrects ? -min(slack / now[i], breach / now[p + i]) : V(1) + max(below, -above);
        closing = max(closing, max(own, max(above, -below)));
        way[i] = kCorrects ? slack : slack * more;
        way[p + i] = kCorrects ? breach : -breach * more;
        if (kCorrects) way[2 * p + i] = more;
        if (!kCorrects) total += way[i] + way[p + i];
      }
    }
    products = total;
    return closing;
  }

  const Matrices<C>& matrices_;
  const Program<V>& given_;  // Its gradients and its interior move with the search.
  int steps_, n_, z_, l_, p_;
  Arena& arena_;
  V gap_ = 0;
  Steps<V> points_{steps_ + 1, z_, arena_}, moves_{steps_ + 1, z_, arena_};
  Steps<V> costates_{steps_ + 1, n_, arena_}, slopes_{steps_ + 1, n_, arena_}, curvature_{steps_ + 1, n_ * n_, arena_};
  Steps<V> gain_{steps_, l_ * n_, arena_}, last_gain_{steps_, l_ * n_, arena_}, pivots_{steps_, l_ * l_, arena_};
  Steps<V> way_{steps_, 3 * p_, arena_};       // The changes of the slacks, the breaches and the multipliers.
  Steps<V> inverses_{steps_, 2 * p_, arena_};  // Of the multipliers and the margins.
  Steps<V> residual_{steps_, p_, arena_}, stiffness_{steps_, p_, arena_}, scratch_{4, z_ * (z_ + p_), arena_};
};

template <class V, class Write>
void minimise(const Matrices<V>& matrices, const Program<V>& program, Arena& arena, Write write) {
  Mask<V> alike = true;
  const auto first_lane = [&](const Steps<V>& all) {
    const Steps<Real> one(all.steps, all.size, arena);
    for (int i = 0; i < all.steps * all.size; ++i) {
      one.data[i] = lane(all.data[i], 0);
      alike = alike && all.data[i] == V(one.data[i]);
    }
    return one;
  };
  const Matrices<Real> shared{first_lane(matrices.jacobian), first_lane(matrices.hessian),
                              first_lane(matrices.normals)};
  if (all(alike)) return InteriorPoint<V, Real>(shared, program, arena).minimise(write);
  InteriorPoint<V, V>(matrices, program, arena).minimise(write);
}

}  // namespace jplg::JPLG_BUILD
