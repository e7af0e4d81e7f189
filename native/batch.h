// Finding each trajectory's arrays in a batch, and moving numbers between those arrays and lanes.
#pragma once

#include <array>
#include <vector>

#include "call.h"
#include "rounding.h"

namespace jplg::JPLG_BUILD {

using Index = std::int64_t;

// The batch as one list, in which the trajectories that have the same covariance arrays are neighbours.
class Batch {
 public:
  explicit Batch(const Call& call) : call_(call) {
    for (const bool shared : {true, false}) {
      for (int axis = call.batch_rank - 1; axis >= 0; --axis) {
        bool model_varies = axis < call.mapped_rank && call.is_adjoint();
        for (int slot = 0; slot < kInitialMean; ++slot) {
          model_varies = model_varies || (call.arrays[slot] && call.arrays[slot].batch[axis] != 1);
        }
        const Index length = call[kStatus].batch[axis];
        if (model_varies == shared || length == 1) continue;
        axes_.push_back({length, axis < call.mapped_rank, strides(axis)});
        size *= length;
        if (shared) per_model *= length;
      }
    }
  }

  // Where a trajectory's part of an array begins. A result that the batch shares is left to the first, and so is
  // the derivative by it.
  [[nodiscard]] JPLG_INLINE Real* find(int slot, Index member) const {
    Index offset = 0;
    for (const Axis& axis : axes_) {
      const bool last = &axis == &axes_.back();
      const Index position = last ? member : member % axis.length;
      if (!last) member /= axis.length;
      if (slot >= kLogLikelihood && position > 0 && axis.strides[slot] == 0 && !axis.mapped) return nullptr;
      offset += position * axis.strides[slot];
    }
    const Index bytes = offset * static_cast<Index>(holds_integers(slot) ? sizeof(std::int32_t) : sizeof(Real));
    return reinterpret_cast<Real*>(static_cast<std::byte*>(call_.arrays[slot].data) + bytes);
  }

  [[nodiscard]] std::int32_t& integer(Slot slot, Index member) const {
    return *reinterpret_cast<std::int32_t*>(find(slot, member));
  }

  Index size = 1;
  Index per_model = 1;

 private:
  struct Axis {
    Index length;
    bool mapped;
    std::array<Index, kSlots> strides;
  };

  [[nodiscard]] std::array<Index, kSlots> strides(int axis) const {
    std::array<Index, kSlots> found{};
    for (int slot = 0; slot < kSlots; ++slot) {
      const Array& array = call_.arrays[slot];
      if (!array || array.batch[axis] == 1) continue;
      found[slot] = array.steps * array.rows * array.cols;
      for (int later = axis + 1; later < call_.batch_rank; ++later) found[slot] *= array.batch[later];
    }
    return found;
  }

  const Call& call_;
  std::vector<Axis> axes_;
};

struct Member {
  Index index;
  Index length;  // How many steps are its own. A likelihood ends with the last reading.
};

// What is the same for every trajectory of a call.
struct Job {
  explicit Job(const Call& call)
      : call(call),
        batch(call),
        n(call[kA].rows),
        m(call[kH].rows),
        inputs(call[kU].rows),
        diffuse(call[kDirections].cols),
        ahead(call.ahead()),
        steps(call[kY].steps + ahead),
        per_stage(std::max(m, 1)),
        adjoint(call.is_adjoint()),
        rounding(call.widened ? kOfFloats : kOfReals),
        tracks_readings(call.verb == Verb::kSmooth &&
                        (!adjoint || call[by(kObservationMean)] || call[by(kObservationCov)])) {
    for (int slot = 0; slot < kSlots; ++slot) {
      if (call.arrays[slot]) given.push_back(slot);
    }
    const int few = std::max(8, n);
    const bool pairs_readings = adjoint && (call[by(kR)] || call[by(kObservationCov)]);
    if (2 * m > 3 * few && !pairs_readings && sensors_are_independent()) per_stage = few;
    stages = (m + per_stage - 1) / per_stage;
  }

  const Array& operator[](Slot slot) const { return call[slot]; }
  [[nodiscard]] bool scores_only() const { return call.verb == Verb::kLogLikelihood || call.verb == Verb::kScores; }
  [[nodiscard]] bool any_varies(int first, int last) const {
    return std::any_of(&call.arrays[first], &call.arrays[last] + 1, [](const Array& a) { return a.varies(); });
  }

  [[nodiscard]] bool shifts_vary() const { return inputs > 0 || any_varies(kB, kObservationOffset); }
  // See blocks.h. Floats are checked for rounding at each step.
  [[nodiscard]] bool takes_blocks() const {
    return call.verb == Verb::kLogLikelihood && !adjoint && !kChecksRounding && stages == 1 &&
           !any_varies(kA, kNoiseRoot);
  }

  static constexpr int kLongestBlock = 32;
  const Call& call;
  Batch batch;
  std::vector<int> given;  // The slots that hold an array.
  int n, m, inputs, diffuse;
  Index ahead, steps;
  // Many independent sensors are read a few at a time, and only the last stage of a step advances the state.
  int per_stage, stages = 1;
  bool adjoint;
  Rounding rounding;
  bool tracks_readings;  // Whether missing readings are to be estimated.

 private:
  [[nodiscard]] bool sensors_are_independent() const {
    const Array& R = call[kR];
    if (call[kNoiseRoot] || call[kCrossCov]) return false;
    if (!R) return true;
    const Index rows = call.count(kR) * R.steps * m;
    for (Index i = 0; i < rows; ++i) {
      const Real* row = static_cast<const Real*>(R.data) + i * m;
      if (std::count(row, row + m, Real{0}) + static_cast<int>(row[i % m] != 0) < m) return false;
    }
    return true;
  }
};

// The trajectories that run together. Lanes to spare repeat the last one, and write nothing.
template <class V>
class Group {
 public:
  Group(const Job& job, const Member* first, int count) : job(job), count(count) {
    for (int i = 0; i < kWidth<V>; ++i) {
      members[i] = first[std::min(i, count - 1)];
      steps = std::max(steps, members[i].length);
    }
    shortest_ = steps;
    for (const Member& member : members) shortest_ = std::min(shortest_, member.length);
    if (!job.scores_only() && job.ahead == 0) steps = job.steps;
    for (const int slot : job.given) {
      for (int i = 0; i < kWidth<V>; ++i) starts_[slot][i] = job.batch.find(slot, members[i].index);
    }
  }

  // Makes a lane begin at a later step of its trajectory's data.
  void skip(int lane, Index steps) {
    for (const Slot slot : {kY, kU}) {
      if (job[slot]) starts_[slot][lane] += steps * job[slot].rows;
    }
  }

  // The lanes in which step `t` is the trajectory's own.
  [[nodiscard]] Mask<V> owns(Index t) const {
    if (t < shortest_) return true;
    V own = 0;
    for (int i = 0; i < kWidth<V>; ++i) lane(own, i) = t < members[i].length ? 1 : 0;
    return own > V(0);
  }

  // The first step after `t` at which a trajectory has ended.
  [[nodiscard]] Index next_end(Index t) const {
    if (t < shortest_) return shortest_;
    Index next = steps;
    for (const Member& member : members) next = member.length > t ? std::min(next, member.length) : next;
    return next;
  }

  [[nodiscard]] bool ends_at(Index t) const {
    return std::any_of(members.begin(), members.end(), [t](const Member& member) { return member.length == t; });
  }

  // Whether any lane keeps a result for step `t`.
  [[nodiscard]] bool keeps(Slot slot, Index t) const {
    for (int i = 0; i < count && job[slot]; ++i) {
      if (result(slot, i, t) != nullptr) return true;
    }
    return false;
  }

  [[nodiscard]] const Real* input(Slot slot, int i, Index t = 0) const {
    const Array& array = job[slot];
    return starts_[slot][i] + (array.varies() ? t * array.rows * array.cols : 0);
  }

  // Null if it is not kept. A forecast keeps the last steps of each trajectory.
  [[nodiscard]] JPLG_INLINE Real* result(Slot slot, int i, Index t) const {
    const Array& array = job[slot];
    const Index row = job.ahead > 0 ? t - (members[i].length - job.ahead) : t;
    const bool kept = starts_[slot][i] != nullptr && row >= 0 && row < array.steps;
    return kept ? starts_[slot][i] + row * array.rows * array.cols : nullptr;
  }

  [[nodiscard]] JPLG_INLINE Real* start(Slot slot, int i) const { return starts_[slot][i]; }

  // Reads the block of an array whose corner is at (row, col). An array that was not given leaves `out` alone.
  JPLG_NOINLINE void read(const Matrix<V> out, Slot slot, Index t = 0, int row = 0, int col = 0) const {
    if (!job[slot]) return;
    const Index cols = job[slot].cols;
    const Index corner = input(slot, 0, t) - start(slot, 0) + row * cols + col;
    const std::array<Real*, kWidth<V>>& from = starts_[slot];
    each_entry(out.t(), [&](int j, int i) {
      V entry;
      JPLG_UNROLL for (int k = 0; k < kWidth<V>; ++k) lane(entry, k) = from[k][corner + i * cols + j];
      out(i, j) = entry;
    });
  }

  template <class C>
  JPLG_NOINLINE void write(Slot slot, Index t, const Matrix<C> values, int row = 0) const {
    for (int k = 0; k < count && job[slot]; ++k) {
      if (Real* to = result(slot, k, t)) write_lane(to + static_cast<Index>(row) * values.cols, values, k);
    }
  }

  template <class C>
  static JPLG_INLINE void write_lane(Real* to, const Matrix<C>& values, int k) {
    if (values.cols == 1) {
      for (int i = 0; i < values.rows; ++i) to[i] = lane(values(i, 0), k);
    } else {
      each_entry(values.t(), [&](int j, int i) { *to++ = lane(values(i, j), k); });
    }
  }

  const Job& job;
  int count;
  Index steps = 0;
  std::array<Member, kWidth<V>> members{};

 private:
  Index shortest_;
  std::array<std::array<Real*, kWidth<V>>, kSlots> starts_;
};

// The readings of a group, one row after another, with NaN for a gap.
template <class V>
struct Readings {
  JPLG_NOINLINE Readings(const Group<V>& group, Arena& arena) : channels(group.job.m) {
    const Job& job = group.job;
    if constexpr (!kInLanes<V>) {
      values = group.start(kY, 0);
      if (job.ahead == 0) return;
    }
    // A block of steps that is shared with a longer trajectory may pass the end.
    const Index size =
        (group.steps + (job.takes_blocks() ? std::min(job.steps - group.steps, Index{Job::kLongestBlock}) : 0)) *
        channels;
    values = arena.take<V>(size);
    // Past its end a likelihood is not looked at, and made-up readings leave settled covariances settled.
    const Real filler = job.scores_only() ? 0 : kNaN;
    std::array<const Real*, kWidth<V>> from;
    std::array<Index, kWidth<V>> given;
    for (int k = 0; k < kWidth<V>; ++k) {
      given[k] = channels * (job.scores_only() ? group.members[k].length : std::min(group.steps, job[kY].steps));
      from[k] = group.input(kY, k);
    }
    const Index common = *std::min_element(given.begin(), given.end());
    V* out = values;
    if (common > 0) interleave(out, from.data(), common);
    for (int k = 0; k < kWidth<V>; ++k) {
      for (Index i = common; i < size; ++i) lane(out[i], k) = i < given[k] ? from[k][i] : filler;
    }
  }

  [[nodiscard]] JPLG_INLINE const V* at(Index t) const { return values + t * channels; }

  V* values;
  int channels;
};

}  // namespace jplg::JPLG_BUILD
