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
    case kA: case kQ: case kInitialCov: case kFinalRoot: case kByA: case kByQ: case kByInitialCov: return {n, n};
    case kH: case kByH: return {m, n};
    case kR: case kObservationCov: case kByR: return {m, m};
    case kCrossCov: case kByCrossCov: return {n, m};
    case kB: case kByB: return {n, inputs};
    case kD: case kByD: return {m, inputs};
    case kU: case kByU: return {inputs, 1};
    case kNoiseRoot: return {m + n, kAny};
    case kInitialRoot: return {n, call[kInitialScale] ? n : kAny};
    case kDirections: case kFinalDirections: return {n, call[kDirections].cols};
    case kInformation: case kFinalInformation: return {call[kDirections].cols, call[kDirections].cols};
    case kSums: case kFinalSums: return {call[kDirections].cols, 1};
    case kVolume: case kFinalVolume: return {1, 1};
    case kDynamics: return {n, n};
    case kReadoutMatrix: return {shown, n};
    case kCov: case kPredictedCov: case kLagOneCov: case kReadoutCov: return {shown, shown};
    case kMean: case kPredictedMean: case kReadoutOffset: return {shown, 1};
    case kInitialMean: case kStateOffset: case kFinalMean: case kByInitialMean: case kByStateOffset: return {n, 1};
    case kLengths: case kInitialStatus: case kStatus: case kLogLikelihood: case kStepLogLikelihood: return {1, 1};
    default: return {m, 1};
  }
  // clang-format on
}

// Results are written only as far as they reach, but whatever varies in time is read at every step.
inline bool has_enough_steps(const Call& call, Slot slot) {
  const Array& array = call[slot];
  if (slot == kY || (slot > kStatus && slot < kFinalMean)) return true;
  const std::int64_t ahead = call.verb == Verb::kForecast ? call[kObservationMean].steps : 0;
  return array.steps == 1 || (array.steps > 1 && array.steps >= call[kY].steps + ahead);
}

inline bool has_required(const Call& call) {
  const auto all = [&](std::initializer_list<Slot> slots) {
    return std::all_of(slots.begin(), slots.end(), [&](Slot slot) { return call[slot].given; });
  };
  if (call.verb == Verb::kStationary) return all({kA, kQ, kStatus});
  if (call[kFinalMean] && !all({kFinalRoot, kFinalScale})) return false;
  if (call[kFinalDirections] && !all({kFinalInformation, kFinalVolume, kFinalSums})) return false;
  const bool noise = call[kNoiseRoot] || (call[kQ] && (call[kR] || call[kRVariances]));
  return noise && (call[kInitialCov] || call[kInitialRoot]) && all({kA, kH, kY, kLogLikelihood, kStatus});
}

}  // namespace validation

inline bool has_valid_shapes(const Call& call) {
  if (!validation::has_required(call)) return false;
  for (int index = 0; index < kSlots; ++index) {
    const auto slot = static_cast<Slot>(index);
    const Array& array = call[slot];
    if (!array) continue;
    const validation::Core core = validation::wanted_core(call, slot);
    if (array.rows != core.rows || (core.cols != validation::kAny && array.cols != core.cols)) return false;
    if (!validation::has_enough_steps(call, slot)) return false;
    // Only covariances may be shared among the results.
    const bool broadcasts =
        slot < kLogLikelihood || slot == kCov || slot == kPredictedCov || slot == kObservationCov || slot == kLagOneCov;
    for (int axis = 0; axis < call.batch_rank; ++axis) {
      if (array.batch[axis] != call[kStatus].batch[axis] && !(broadcasts && array.batch[axis] == 1)) return false;
    }
  }
  return true;
}

}  // namespace jplg
