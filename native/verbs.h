// Running a verb on one group of trajectories.
#pragma once

#include <cmath>
#include <optional>

#include "filter_adjoint.h"
#include "filtered.h"
#include "scores.h"
#include "smoother.h"
#include "smoother_adjoint.h"
#include "stationary.h"

namespace jplg::JPLG_BUILD {

// The most that a thread stores of a forward pass for the backward one. Beyond it, stretches are run twice.
constexpr std::size_t kStoredBytes = std::size_t{48} << 20;

struct Memory {
  Arena lasting;  // For the life of a group.
  Arena stretch;  // For that of a stretch.
  Arena scratch;
};

// Roughly what one step stores for the backward pass, if it has not settled.
template <class C>
std::size_t bytes_a_step(const Job& job) {
  const std::size_t size = padded<C>(job.n) + padded<C>(job.per_stage);
  return job.stages * size * size * sizeof(C);
}

// A pass that stores nothing for a backward one.
template <class V>
struct Forward {
  JPLG_NOINLINE Forward(const Group<V>& group, Memory& memory)
      : readings(group, memory.lasting),
        covariances(group, readings, memory.lasting),
        means(group, readings, covariances, memory.lasting) {
    if (!group.job.scores_only()) report.emplace(means, group, memory.lasting);
  }

  JPLG_NOINLINE void run_to(Index end, Memory& memory) {
    // Short stretches stay in the cache.
    const std::size_t bytes = std::max<std::size_t>(128 << 10, 4 * bytes_a_step<V>(means.group.job));
    Stretch<V> stretch;
    while (covariances.state.t < end) {
      const Scope scope(memory.stretch);
      covariances.run(stretch, std::min(end, covariances.state.t + 512), bytes, memory.stretch, memory.scratch);
      const Trail<V> trail = means.run(stretch, report.has_value(), memory.stretch);
      if (report) report->write(stretch, trail, memory.scratch);
    }
  }

  const Readings<V> readings;
  Covariances<V> covariances;
  Means<V> means;
  std::optional<FilterReport<V, V>> report;
};

// Scores one long series as overlapping pieces, one to a lane, each of which starts from the prior. That is
// right only if, by the end of each overlap, the later piece has forgotten its start: it must then agree with
// the earlier one to within rounding. Returns false, having written nothing, if it does not.
inline bool score_in_pieces(const Group<Real>& whole, Memory& memory) {
  constexpr int kPieces = kWidth<Lanes>;
  const Job& job = whole.job;
  const bool constant = !job.any_varies(kA, kObservationOffset);
  if (job.call.verb != Verb::kLogLikelihood || whole.steps < 512 * kPieces || job.n + job.m > 12 || !constant)
    return false;
  const Index stride = (whole.steps - std::min<Index>(whole.steps / (4 * kPieces), 2048)) / kPieces;
  const Index overlap = whole.steps - kPieces * stride;
  const Member piece{whole.members[0].index, overlap + stride};
  Group<Lanes> group(job, &piece, 1);
  for (int k = 1; k < kPieces; ++k) group.skip(k, k * stride);

  const Scope scope(memory.lasting);
  Forward<Lanes> pass(group, memory);
  pass.run_to(overlap, memory);
  if (pass.covariances.state.spread.directions) return false;
  const Matrix<Lanes> early_root = memory.lasting.copy_of(pass.covariances.state.spread.root);
  const Means<Lanes>::State early = pass.means.state.copied(memory.lasting);
  pass.means.state.total = pass.means.state.rounding = 0;
  pass.run_to(group.steps, memory);
  const Matrix<Lanes>& root = pass.covariances.state.spread.root;
  const Means<Lanes>::State& late = pass.means.state;

  bool agree = all(late.status == Lanes(kOk));
  for (int i = 0; i < job.n; ++i) {
    const Lanes deviation = largest_in_row(root, i);
    for (int k = 1; k < kPieces; ++k) {
      const auto same = [&](const Lanes& later, const Lanes& earlier) {
        return abs(lane(later, k) - lane(earlier, k - 1)) <=
               16 * kEpsilon * (lane(deviation, k - 1) + abs(lane(earlier, k - 1)));
      };
      agree = agree && same(early.mean[i], late.mean[i]);
      for (int j = 0; j <= i; ++j) agree = agree && same(early_root(i, j), root(i, j));
    }
  }
  if (!agree) return false;
  double total = lane(early.total, 0);
  for (int k = 0; k < kPieces; ++k) total += lane(late.total, k);
  if (job[kLogLikelihood]) *whole.start(kLogLikelihood, 0) = static_cast<Real>(total);
  job.batch.integer(kStatus, piece.index) = kOk;
  return true;
}

// A forward pass that keeps what a backward pass needs: its last stretch, and checkpoints for the others.
template <class V>
class Checkpointed {
 public:
  JPLG_NOINLINE Checkpointed(const Group<V>& group, Memory& memory)
      : readings(group, memory.lasting),
        covariances(group, readings, memory.lasting),
        means(group, readings, covariances, memory.lasting),
        memory_(memory),
        scope_(memory.stretch),
        empty_(memory.stretch.mark()) {
    // With stretches of √T steps or more, the checkpoints take no more room than one of them.
    const Job& job = group.job;
    const auto root = static_cast<std::size_t>(std::sqrt(static_cast<double>(group.steps)));
    bytes_ = std::max(kStoredBytes, root * bytes_a_step<V>(job));
    const std::size_t per_step = job.n + 2 * job.per_stage + 16 + (job.adjoint ? job.n * (job.n + 3) : 0);
    longest_ = static_cast<Index>(std::max(root, kStoredBytes / (job.stages * sizeof(V) * per_step)));
  }

  // Runs the next stretch. Returns false if there is none.
  JPLG_NOINLINE bool advance() {
    if (covariances.state.t >= means.group.steps) return false;
    checkpoints_.push_back({covariances.state.copied(memory_.lasting), means.state.copied(memory_.lasting), 0});
    run_to(std::min(means.group.steps, covariances.state.t + longest_));
    checkpoints_.back().end = stretch.end;
    return true;
  }

  // Runs the stretch before the present one again. Returns false if there is none.
  JPLG_NOINLINE bool retreat() {
    if (checkpoints_.size() < 2) return false;
    checkpoints_.pop_back();
    covariances.state = checkpoints_.back().covariances;
    means.state = checkpoints_.back().means;
    run_to(checkpoints_.back().end);
    return true;
  }

  const Readings<V> readings;
  Covariances<V> covariances;
  Means<V> means;
  Stretch<V> stretch;
  Trail<V> trail{};

 private:
  struct Checkpoint {
    typename Covariances<V>::State covariances;
    typename Means<V>::State means;
    Index end;
  };

  void run_to(Index end) {
    memory_.stretch.release(empty_);
    covariances.run(stretch, end, bytes_, memory_.stretch, memory_.scratch);
    trail = means.run(stretch, true, memory_.stretch);
  }

  Memory& memory_;
  const Scope scope_;
  const Arena::Mark empty_;
  std::size_t bytes_;
  Index longest_;
  std::vector<Checkpoint> checkpoints_;
};

// `Back` is `Scores` or `SmoothedMeans`.
template <template <class, class> class Back, class V>
JPLG_NOINLINE void run_both_ways(const Group<V>& group, Memory& memory) {
  using Spreads = typename Back<V, V>::Spreads;
  Checkpointed<V> pass(group, memory);
  while (pass.advance()) continue;
  Spreads spreads(group, pass.readings, memory.lasting);
  Back<V, V> back(pass.means, memory.lasting);
  const typename Means<V>::State last = pass.means.state;
  typename Spreads::Result found;
  for (bool more = group.steps > 0; more; more = pass.retreat()) {
    spreads.run(pass.stretch, found, memory.stretch, memory.scratch);
    back.run(pass.stretch, found, pass.trail, memory.scratch);
  }
  pass.means.state = last;
  back.finish();
}

// `Adjoint` is `FilterAdjoint` or `SmootherAdjoint`.
template <template <class, class> class Adjoint, class V>
JPLG_NOINLINE void run_adjoint(const Group<V>& group, Memory& memory) {
  Checkpointed<V> pass(group, memory);
  Adjoint<V, V> adjoint(pass.means, group, memory.lasting, memory.scratch);
  while (pass.advance()) adjoint.forward(pass.stretch, memory.stretch);
  adjoint.backward(pass.stretch, pass.trail);
  while (pass.retreat()) {
    adjoint.forward(pass.stretch, memory.stretch);
    adjoint.backward(pass.stretch, pass.trail);
  }
}

// Trajectories that each have covariances of their own.
template <class V>
void run_separate(const Group<V>& group, Memory& memory) {
  const Scope scope(memory.lasting);
  const Verb verb = group.job.call.verb;
  if (verb == Verb::kStationary) return run_stationary(group, memory.lasting, memory.scratch);
  if (group.job.adjoint && verb == Verb::kSmooth) return run_adjoint<SmootherAdjoint>(group, memory);
  if (group.job.adjoint) return run_adjoint<FilterAdjoint>(group, memory);
  if (verb == Verb::kScores) return run_both_ways<Scores>(group, memory);
  if (verb == Verb::kSmooth) return run_both_ways<SmoothedMeans>(group, memory);
  if constexpr (!kInLanes<V>) {
    if (score_in_pieces(group, memory)) return;
  }
  Forward<V> pass(group, memory);
  pass.run_to(group.steps, memory);
  pass.means.finish();
}

// The covariances of one trajectory, for all those that have its model and its gaps.
class Shared {
 public:
  JPLG_NOINLINE Shared(const Job& job, const Member& leader, Arena& scratch)
      : leader_(job, &leader, 1), readings_(leader_, arena_), covariances_(leader_, readings_, arena_, true) {
    covariances_.run(stretch_, leader_.steps, kStoredBytes, arena_, scratch);
    while (!fits() && arena_.used() < kStoredBytes)
      covariances_.run(later_.emplace_back(), leader_.steps, kStoredBytes - arena_.used(), arena_, scratch);
    if (!fits() || job.adjoint) return;
    if (job.call.verb == Verb::kScores)
      Information<Real>(leader_, readings_, arena_).run(stretch_, informed_, arena_, scratch);
    if (job.call.verb == Verb::kSmooth)
      SmoothedCovariances<Real>(leader_, readings_, arena_).run(stretch_, smoothed_, arena_, scratch);
  }

  [[nodiscard]] bool fits() const { return covariances_.state.t == leader_.steps; }

  JPLG_NOINLINE void run(const Group<Lanes>& group, Memory& memory) const {
    const Scope scope(memory.lasting);
    const Verb verb = group.job.call.verb;
    const Readings<Lanes> readings(group, memory.lasting);
    Means<Lanes> means(group, readings, covariances_, memory.lasting);
    if (group.job.adjoint && verb == Verb::kSmooth) return run_adjoint<SmootherAdjoint>(means, memory);
    if (group.job.adjoint) return run_adjoint<FilterAdjoint>(means, memory);
    const Trail<Lanes> trail = means.run(stretch_, verb != Verb::kLogLikelihood, memory.lasting);
    for (const Stretch<Real>& stretch : later_) means.run(stretch, false, memory.lasting);
    if (verb == Verb::kScores)
      return Scores<Real, Lanes>(means, memory.lasting).run(stretch_, informed_, trail, memory.scratch);
    if (verb == Verb::kSmooth) {
      SmoothedMeans<Real, Lanes> back(means, memory.lasting);
      back.run(stretch_, smoothed_, trail, memory.scratch);
      return back.finish();
    }
    if (verb != Verb::kLogLikelihood)
      FilterReport<Real, Lanes>(means, leader_, memory.lasting).write(stretch_, trail, memory.scratch);
    means.finish();
  }

 private:
  template <template <class, class> class Adjoint>
  void run_adjoint(Means<Lanes>& means, Memory& memory) const {
    Adjoint<Real, Lanes> adjoint(means, leader_, memory.lasting, memory.scratch);
    const Trail<Lanes> trail = means.run(stretch_, true, memory.lasting);
    adjoint.forward(stretch_, memory.lasting);
    adjoint.backward(stretch_, trail);
  }

  Arena arena_;
  Group<Real> leader_;
  Readings<Real> readings_;
  Covariances<Real> covariances_;
  Stretch<Real> stretch_;
  std::vector<Stretch<Real>> later_;  // A likelihood has one for each change between blocks and single steps.
  Informed<Real> informed_;
  SmoothedCovariances<Real>::Result smoothed_;
};

}  // namespace jplg::JPLG_BUILD
