// Dividing a batch into groups and tasks. This file is built once for each instruction set and precision.
#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "threads.h"
#include "verbs.h"

namespace jplg::JPLG_BUILD {
namespace {

constexpr int kLanes = kWidth<Lanes>;

// How the batch is divided. It does not depend on the number of threads, so neither do the results.
struct Plan {
  explicit Plan(const Call& call) : job(call), members(job.batch.size) {
    for (Index i = 0; i < job.batch.size; ++i) members[i] = {i, length(i)};
    // A group's matrices in lanes must stay in the cache, and plane rotations suit one trajectory best.
    in_lanes = job.n + job.per_stage <= 28;
    shares = job.batch.per_model >= 3;
    section = shares ? job.batch.per_model : job.batch.size;
    // Neighbours of like length waste no lanes, and a section's longest has all the covariances of the others.
    const auto longer = [](const Member& a, const Member& b) { return a.length > b.length; };
    for (auto first = members.begin(); first != members.end(); first += section) {
      if (!std::is_sorted(first, first + section, longer)) std::stable_sort(first, first + section, longer);
    }
    const Index group = shares || in_lanes ? kLanes : 1;
    per_task = group * std::clamp<Index>(job.batch.size / (32 * group), 1, 8);
    tasks_a_section = (section + per_task - 1) / per_task;
  }

  [[nodiscard]] Index length(Index member) const {
    const Index rows = job[kY].steps;
    const Index own = job[kLengths] ? std::clamp<Index>(job.batch.integer(kLengths, member), 0, rows) : rows;
    if (!job.scores_only()) return own + job.ahead;
    const Real* y = job.batch.find(kY, member);
    Index readings = own * job.m;
    while (readings > 0 && !is_seen(y[readings - 1])) --readings;
    return (readings + job.m - 1) / job.m;
  }

  // Whether the leader's covariances serve.
  [[nodiscard]] bool follows(const Member& member, const Member& leader) const {
    const Verb verb = job.call.verb;
    if ((verb == Verb::kScores || verb == Verb::kSmooth) && member.length != leader.length) return false;
    const Real* y = job.batch.find(kY, member.index);
    const Real* other = job.batch.find(kY, leader.index);
    const Index count = job.m * (job.scores_only() ? member.length : job[kY].steps);
    RegisterBits differ{};
    Index i = 0;
    for (; i + kRegisterWidth <= count; i += kRegisterWidth) {
      Register a;
      Register b;
      std::memcpy(&a, y + i, sizeof a);
      std::memcpy(&b, other + i, sizeof b);
      differ |= (a == a) ^ (b == b);  // NOLINT(misc-redundant-expression)
    }
    for (; i < count; ++i) differ[0] |= -static_cast<Bits>(is_seen(y[i]) != is_seen(other[i]));
    return !any(LaneMask(differ, differ));
  }

  // Waking a thread costs about as much as 100,000 multiplications.
  [[nodiscard]] int useful_helpers() const {
    const double size = job.n + job.m;
    const Index steps = job.call.verb == Verb::kStationary ? 100 : job.steps;
    const double work = static_cast<double>(job.batch.size * steps) * size * size * (shares ? 1 : job.n + 4);
    return static_cast<int>(std::min({work / 400'000, static_cast<double>(tasks() - 1), 1024.0}));
  }

  [[nodiscard]] Index tasks() const { return job.batch.size / section * tasks_a_section; }

  Job job;
  std::vector<Member> members;
  bool in_lanes, shares;
  Index section, per_task, tasks_a_section;
};

class Worker {
 public:
  explicit Worker(const Plan& plan) : plan_(plan) {}

  void run(Index task) {
    plan_.job.call.stop_if_interrupted();
    const Member* leader = &plan_.members[task / plan_.tasks_a_section * plan_.section];
    const Member* first = leader + task % plan_.tasks_a_section * plan_.per_task;
    const Member* last = std::min(first + plan_.per_task, leader + plan_.section);
    followers_.clear();
    others_.clear();
    for (const Member* member = first; member != last; ++member) {
      if (plan_.job.call.widened && plan_.job.call.imprecise[member->index] == 0) continue;
      (plan_.shares && plan_.follows(*member, *leader) ? followers_ : others_).push_back(*member);
    }
    if (followers_.size() > 1 && leader != leader_) {
      shared_.emplace(plan_.job, *leader, memory_.scratch);
      leader_ = leader;
    }
    if (followers_.size() > 1 && shared_ && shared_->fits()) {
      in_groups(followers_,
                [&](const Member* members, int count) { shared_->run({plan_.job, members, count}, memory_); });
    } else {
      others_.insert(others_.begin(), followers_.begin(), followers_.end());
    }
    in_groups(others_, [&](const Member* members, int count) {
      // Lanes take as long as their longest trajectory, and about three times as long as one alone.
      const auto total = [&] {
        return std::accumulate(members, members + count, Index{0},
                               [](Index sum, const Member& a) { return sum + a.length; });
      };
      for (; count > 0 && (!plan_.in_lanes || count < 3 || (plan_.job.scores_only() && total() < 3 * members->length));
           --count) {
        run_separate(Group<Real>(plan_.job, members++, 1), memory_);
      }
      if (count > 0) run_separate(Group<Lanes>(plan_.job, members, count), memory_);
    });
  }

 private:
  template <class Function>
  static void in_groups(const std::vector<Member>& members, Function function) {
    for (std::size_t i = 0; i < members.size(); i += kLanes) {
      function(&members[i], static_cast<int>(std::min<std::size_t>(kLanes, members.size() - i)));
    }
  }

  const Plan& plan_;
  Memory memory_;
  std::vector<Member> followers_, others_;
  const Member* leader_ = nullptr;
  std::optional<Shared> shared_;
};

}  // namespace

void run(const Call& call) {
  if (call.count(kStatus) == 0) return;
  const Plan plan(call);
  run_tasks<Worker>(plan, plan.tasks(), call.helpers, plan.useful_helpers());
}

}  // namespace jplg::JPLG_BUILD
