// Whether a call's arrays have the shapes that the kernel will read and write.
#pragma once

#include <algorithm>

#include "call.h"

namespace jplg {

namespace validation {

constexpr int kAny = -1;

struct Core {
  int rows, cols;
};

inline Core wanted_core(const Call& call, Slot slot) {
  const int n = call[kA].rows;
  const int m = call[kH].rows;
  const int inputs = call[kU].rows;
  const int shown = call[kReadoutMatrix] ? call[kReadoutMatrix].rows : n;
  // clang-format off
  switch (slot) {
    case kA: case kQ: case kDynamics: case kInitialCov: case kFinalRoot: case kFinalSlack: return {n, n};
    case kH: return {m, n};
    case kR: case kObservationCov: return {m, m};
    case kCrossCov: return {n, m};
    case kB: return {n, inputs};
    case kD: return {m, inputs};
    case kU: return {inputs, 1};
    case kNoiseRoot: return {m + n, kAny};
    case kInitialRoot: return {n, call[kInitialScale] ? n : kAny};
    case kDirections: case kFinalDirections: return {n, call[kDirections].cols};
    case kInformation: case kFinalInformation: return {call[kDirections].cols, call[kDirections].cols};
    case kSums: case kFinalSums: return {call[kDirections].cols, 1};
    case kVolume: case kFinalVolume: case kUnchecked: return {1, 1};
    case kReadoutMatrix: return {shown, n};
    case kCov: case kPredictedCov: case kLagOneCov: case kReadoutCov: return {shown, shown};
    case kMean: case kPredictedMean: case kReadoutOffset: return {shown, 1};
    case kInitialMean: case kStateOffset: case kFinalMean: return {n, 1};
    case kLengths: case kInitialStatus: case kStatus: case kLogLikelihood: case kStepLogLikelihood: return {1, 1};
    default: return {m, 1};
  }
  // clang-format on
}

// Results are written only as far as they reach, but whatever varies in time is read at every step.
inline bool has_enough_steps(const Call& call, Slot slot) {
  const Array& array = call[slot];
  if (const int named = slot % kNamed; named == kY || (named > kStatus && named < kFinalMean)) {
    return slot != by(kY) || array.steps == call[kY].steps;
  }
  return array.steps == 1 || (array.steps > 1 && array.steps >= call[kY].steps + call.ahead());
}

inline bool has_required(const Call& call) {
  const auto all = [&](std::initializer_list<Slot> slots) {
    return std::all_of(slots.begin(), slots.end(), [&](Slot slot) { return call[slot].given; });
  };
  if (call.verb == Verb::kStationary) return all({kA, kQ, kStatus});
  if (call[by(kResidual)] && call[kDirections]) return false;
  if ((call[by(kFinalRoot)] || call[by(kFinalSlack)]) && !call[kFinalRoot]) return false;
  const bool noise = call[kNoiseRoot] || (call[kQ] && (call[kR] || call[kRVariances]));
  return noise && (call[kInitialCov] || call[kInitialRoot]) && all({kA, kH, kY, kStatus});
}

}  // namespace validation

inline bool has_valid_shapes(const Call& call) {
  if (!validation::has_required(call)) return false;
  for (int index = 0; index < kSlots; ++index) {
    const Array& array = call.arrays[index];
    if (!array) continue;
    const auto slot = static_cast<Slot>(index % kNamed);
    const validation::Core core = validation::wanted_core(call, slot);
    if (array.rows != core.rows || (core.cols != validation::kAny && array.cols != core.cols)) return false;
    if (!validation::has_enough_steps(call, static_cast<Slot>(index))) return false;
    // Only covariances may be shared among the results.
    const bool is_cov = slot == kCov || slot == kPredictedCov || slot == kObservationCov || slot == kLagOneCov;
    const bool broadcasts = is_cov || !call.writes(index);
    for (int axis = 0; axis < call.batch_rank; ++axis) {
      if (array.batch[axis] != call[kStatus].batch[axis] && !(broadcasts && array.batch[axis] == 1)) return false;
    }
  }
  return true;
}

}  // namespace jplg
