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

// The fields of `Expansion`, those of `Interior` side by side, and the other arguments of `minimum`.
template <class V>
struct Program {
  Steps<V> jacobian, gradient, hessian, normals, excess, last_gradient, last_hessian, interior, resolution, goal;
};

template <class V>
class InteriorPoint {
 public:
  InteriorPoint(const Program<V>& program, Arena& arena)
      : given_(program),
        steps_(program.excess.steps),
        n_(program.last_gradient.size),
        z_(program.gradient.size),
        l_(z_ - n_),
        p_(program.excess.size),
        arena_(arena) {
    for (int t = 0; t < steps_; ++t) {
      const V* now = given_.interior[t];
      for (int i = 0; i < p_; ++i) residual_[t][i] = given_.excess[t][i] + now[i] - now[p_ + i];
    }
  }

  // Writes the fields of `Minimum`.
  template <class Write>
  void minimise(Write write) {
    V error = 0;
    Mask<V> going = true;
    for (int count = 0; count < kMostSteps && any(going); ++count) {
      error = select(going, iterate(going), error);
      going = going && error > given_.goal[0][0];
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
  JPLG_INLINE static V dot(int count, const V* a, std::ptrdiff_t a_stride, const V* b, std::ptrdiff_t b_stride = 1) {
    V total = 0;
    for (int k = 0; k < count; ++k) total += a[k * a_stride] * b[k * b_stride];
    return total;
  }

  // One step of the lanes that are going, and the error that it leaves.
  V iterate(const Mask<V>& going) {
    const Mask<V> convex = factorise();
    const V reach = V(1) / max(direction<false>(0, 0), V(1));
    const V gap = gap_along(0);
    const V left = min(gap_along(reach) / gap, V(1));
    const V centre = max(left * left * left * gap, given_.goal[0][0] / V(16)) / V(static_cast<Real>(2 * steps_ * p_));
    const V most = V(1) - min(max(left, V(static_cast<Real>(1e-4))), V(static_cast<Real>(0.01)));
    const V share = most / max(direction<true>(centre, reach), most);

    V unmet = 0;
    V bent = 0;
    for (int t = 0; t <= steps_; ++t) {
      const V* move = moves_[t];
      for (int i = 0; i < z_; ++i) points_[t][i] += select(going, share * move[i], V(0));
      for (int i = 0; i < n_; ++i) {
        const V costate = slopes_[t][i] + dot(n_, curvature_[t] + i * n_, 1, move);
        costates_[t][i] = select(going, costate, costates_[t][i]);
      }
      const int size = t < steps_ ? z_ : n_;
      const V* hessian = t < steps_ ? given_.hessian[t] : given_.last_hessian[0];
      V* gradient = t < steps_ ? given_.gradient[t] : given_.last_gradient[0];
      for (int i = 0; i < size; ++i) {
        const V change = dot(size, hessian + i * size, 1, move);
        gradient[i] += share * change;
        bent += change * move[i];
      }
      if (t == steps_) break;
      for (int i = 0; i < l_ * n_; ++i) last_gain_[t][i] = select(going, gain_[t][i], last_gain_[t][i]);
      V* now = given_.interior[t];
      for (int i = 0; i < 4 * p_; ++i) now[i] += select(going, share * way_[t][i], V(0));
      for (int i = 0; i < p_; ++i) {
        const V resolution = given_.resolution[0][i];
        V& residual = residual_[t][i];
        residual = (V(1) - share) * residual + share * resolution * way_[t][2 * p_ + i] * inverses_[t][2 * p_ + i];
        unmet += now[2 * p_ + i] * (abs(residual) - resolution * V(static_cast<Real>(0.05)));
      }
    }
    const V error = gap_along(0) + max(unmet, V(0)) + (V(1) - share) * (V(1) - share) * abs(bent);
    return select(convex, error, V(kNaN));
  }

  [[nodiscard]] V gap_along(const V& share) const {
    V total = 0;
    for (int t = 0; t < steps_; ++t) {
      const V *now = given_.interior[t], *way = way_[t];
      for (int i = 0; i < 2 * p_; ++i) total += (now[i] + share * way[i]) * (now[2 * p_ + i] + share * way[2 * p_ + i]);
    }
    return total;
  }

  // As `riccati.factorise`. Gives whether the program is convex.
  Mask<V> factorise() {
    const int n = n_, l = l_, z = z_;
    V *product = scratch_[0], *hessian = scratch_[1], *left = scratch_[2], *stiff = scratch_[3];
    Mask<V> convex = true;
    std::copy_n(given_.last_hessian[0], n * n, curvature_[steps_]);
    for (int t = steps_ - 1; t >= 0; --t) {
      const V *jacobian = given_.jacobian[t], *normals = given_.normals[t], *now = given_.interior[t];
      V *inverse = inverses_[t], *stiffness = stiffness_[t], *gain = gain_[t], *pivots = pivots_[t];
      for (int i = 0; i < 4 * p_; ++i) inverse[i] = V(1) / now[i];
      for (int i = 0; i < p_; ++i) {
        const V below = (now[i] + given_.resolution[0][i]) * inverse[2 * p_ + i];
        stiffness[i] = V(1) / (below + now[p_ + i] * inverse[3 * p_ + i]);
      }
      for (int j = 0; j < z; ++j) {
        for (int i = 0; i < n; ++i) product[i] = dot(n, curvature_[t + 1] + i * n, 1, jacobian + j, z);
        for (int i = j; i < z; ++i)
          hessian[j * z + i] = hessian[i * z + j] = given_.hessian[t][i * z + j] + dot(n, jacobian + i, z, product);
      }
      for (int a = 0; a < l; ++a) {
        for (int i = 0; i < p_; ++i) stiff[i] = stiffness[i] * normals[i * z + n + a];
        for (int j = 0; j < z; ++j)
          (j < n ? gain[a * n + j] : pivots[a * l + j - n]) = hessian[(n + a) * z + j] + dot(p_, normals + j, z, stiff);
        V& own = pivots[a * l + a];
        own += select(abs(own) > V(0), V(8 * kEpsilon) * abs(own), V(1));
      }
      convex = convex && eliminate(pivots);
      for (int j = 0; j < n; ++j) solve(pivots, gain + j, n);
      for (int j = 0; j < n; ++j) {
        for (int i = 0; i < z; ++i) product[i] = hessian[i * z + j] - dot(l, hessian + i * z + n, 1, gain + j, n);
        for (int i = 0; i < p_; ++i) {
          left[j * p_ + i] = normals[i * z + j] - dot(l, normals + i * z + n, 1, gain + j, n);
          stiff[i] = stiffness[i] * left[j * p_ + i];
        }
        for (int i = 0; i <= j; ++i) {
          curvature_[t][i * n + j] = curvature_[t][j * n + i] =
              product[i] - dot(l, gain + i, n, product + n) + dot(p_, left + i * p_, 1, stiff);
        }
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

  // Newton's step. Gives the largest share of its value that it takes from a positive number.
  template <bool kCorrects>
  V direction(const V& centre, const V& reach) {
    const int n = n_, l = l_, z = z_, p = p_;
    V *forces = scratch_[0], *gradient = scratch_[1];
    std::copy_n(given_.last_gradient[0], n, slopes_[steps_]);
    for (int t = steps_ - 1; t >= 0; --t) {
      const V* now = given_.interior[t];
      V* way = way_[t];
      for (int i = 0; i < 2 * p; ++i)
        way[i] = kCorrects ? (centre - reach * way[i] * way[2 * p + i]) * inverses_[t][2 * p + i] - now[i] : -now[i];
      for (int i = 0; i < p; ++i) {
        way[2 * p + i] = stiffness_[t][i] * (residual_[t][i] + way[i] - way[p + i]);
        forces[i] = now[2 * p + i] + way[2 * p + i];
      }
      for (int j = 0; j < z; ++j) {
        gradient[j] = given_.gradient[t][j] + dot(p, given_.normals[t] + j, z, forces) +
                      dot(n, given_.jacobian[t] + j, z, slopes_[t + 1]);
      }
      for (int j = 0; j < n; ++j) slopes_[t][j] = gradient[j] - dot(l, gain_[t] + j, n, gradient + n);
      std::copy_n(gradient + n, l, moves_[t] + n);
      solve(pivots_[t], moves_[t] + n, 1);
    }
    V closing = 0;
    for (int t = 0; t < steps_; ++t) {
      const V *now = given_.interior[t], *inverse = inverses_[t];
      V *way = way_[t], *move = moves_[t];
      for (int a = 0; a < l; ++a) move[n + a] = -move[n + a] - dot(n, gain_[t] + a * n, 1, move);
      for (int i = 0; i < n; ++i) moves_[t + 1][i] = dot(z, given_.jacobian[t] + i * z, 1, move);
      for (int i = 0; i < p; ++i) {
        const V more = way[2 * p + i] + stiffness_[t][i] * dot(z, given_.normals[t] + i * z, 1, move);
        const V below = more * inverse[2 * p + i], above = more * inverse[3 * p + i];
        const V slack = way[i] - now[i] * below, breach = way[p + i] + now[p + i] * above;
        closing = max(closing, max(above, -min(below, min(slack * inverse[i], breach * inverse[p + i]))));
        way[i] = slack;
        way[p + i] = breach;
        way[2 * p + i] = more;
        way[3 * p + i] = -more;
      }
    }
    return closing;
  }

  const Program<V>& given_;  // Its gradients and its interior move with the search.
  int steps_, n_, z_, l_, p_;
  Arena& arena_;
  Steps<V> points_{steps_ + 1, z_, arena_}, moves_{steps_ + 1, z_, arena_};
  Steps<V> costates_{steps_ + 1, n_, arena_}, slopes_{steps_ + 1, n_, arena_}, curvature_{steps_ + 1, n_ * n_, arena_};
  Steps<V> gain_{steps_, l_ * n_, arena_}, last_gain_{steps_, l_ * n_, arena_}, pivots_{steps_, l_ * l_, arena_};
  Steps<V> way_{steps_, 4 * p_, arena_}, inverses_{steps_, 4 * p_, arena_};
  Steps<V> residual_{steps_, p_, arena_}, stiffness_{steps_, p_, arena_}, scratch_{4, z_ * (z_ + p_), arena_};
};

}  // namespace jplg::JPLG_BUILD
