// What the kernel is asked to do. This is all that the entry points and the arithmetic share.
#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <vector>

namespace jplg {

// Raised whenever the slots or their meaning change, so that a stale build is refused.
constexpr int kInterfaceVersion = 2;

enum class Verb : std::uint8_t { kLogLikelihood, kScores, kFilter, kForecast, kSmooth, kStationary };

// The arrays of a call, in the order of `SLOTS` in jplg/_native/slots.py. Most are optional.
enum Slot : std::uint8_t {
  // What the covariances depend on. The noise comes as covariances, or as one root of (v, w).
  kA,
  kH,
  kQ,
  kR,
  kRVariances,
  kCrossCov,
  kNoiseRoot,
  kInitialCov,
  kInitialRoot,
  kDirections,
  kDynamics,  // The model's A, under a diffuse start. An online update has another in kA.
  kInformation,
  kVolume,
  kInitialScale,
  kReadoutMatrix,
  kReadoutCov,
  // What only the means depend on.
  kInitialMean,
  kSums,
  kB,
  kD,
  kStateOffset,
  kObservationOffset,
  kReadoutOffset,
  kY,
  kU,
  kLengths,
  kInitialStatus,
  // Results.
  kLogLikelihood,
  kStatus,
  kMean,
  kCov,
  kPredictedMean,
  kPredictedCov,
  kObservationMean,
  kObservationCov,
  kStepLogLikelihood,
  kInnovation,
  kResidual,
  kLagOneCov,
  kFinalMean,
  kFinalRoot,
  kFinalDirections,
  kFinalInformation,
  kFinalVolume,
  kFinalSums,
  kFinalScale,
  // Each trajectory's derivatives of its log-likelihood.
  kByA,
  kByH,
  kByQ,
  kByR,
  kByRVariances,
  kByCrossCov,
  kByInitialCov,
  kByInitialMean,
  kByB,
  kByD,
  kByStateOffset,
  kByObservationOffset,
  kByY,
  kByU,
  kSlots
};

constexpr bool holds_integers(int slot) { return slot == kLengths || slot == kInitialStatus || slot == kStatus; }

// The codes of jplg.Status.
enum Status : std::uint8_t {
  kOk = 0,
  kInvalidModel = 1,
  kInvalidData = 2,
  kSingular = 3,
  kNotFinite = 4,
  kUnstable = 5,
  kUnresolved = 6,
  kRounding = 10
};

// A C-ordered array of shape (*batch, steps, rows, cols). Batch axes and steps of length one broadcast.
struct Array {
  void* data = nullptr;
  const std::int64_t* batch = nullptr;
  std::int64_t steps = 0;
  int rows = 0;
  int cols = 0;
  bool given = false;

  explicit operator bool() const { return given; }
  [[nodiscard]] bool varies() const { return steps > 1; }
};

// Threads other than the caller's.
struct Helpers {
  int count = 0;
  std::function<void(std::function<void()>)> start;
};

struct Call {
  Verb verb = Verb::kLogLikelihood;
  int batch_rank = 0;
  std::array<Array, kSlots> arrays;
  Helpers helpers;
  const std::atomic<std::int32_t>* interrupted = nullptr;  // Set by the caller to abandon the call.

  void stop_if_interrupted() const {
    if (interrupted != nullptr && interrupted->load(std::memory_order_relaxed) != 0) throw std::exception();
  }
  const Array& operator[](Slot slot) const { return arrays[slot]; }
};

// The small operations, in the order of `OPERATIONS` in jplg/_native/lanes.py.
enum class Operation : std::uint8_t {
  kFactor,
  kTriangle,
  kUpdate,
  kPredict,
  kUpdateAdjoint,
  kPredictAdjoint,
  kCholeskyAdjoint
};

enum Option : std::uint8_t {
  kSlope = 1,   // A function's image comes as its Jacobian, and not as a root from sigma points.
  kRecord = 2,  // A half step also writes all that its adjoint needs.
};

enum class Kind : std::uint8_t { kReal, kInteger, kBool };

// A C-ordered array of shape (rows, cols, lanes). A single lane is shared by all.
struct LaneArray {
  void* data;
  int rows, cols;
  std::int64_t lanes;
  Kind kind;
};

struct LaneCall {
  Operation operation;
  int options;
  std::int64_t lanes;
  std::array<LaneArray, 16> arrays;  // the arguments, and then the results
};

// One build of run.cc and operations.cc for each instruction set and precision.
#define JPLG_DECLARE(build)      \
  namespace build {              \
  void run(const Call&);         \
  void operate(const LaneCall&); \
  }
JPLG_DECLARE(baseline_float)
JPLG_DECLARE(baseline_double)
JPLG_DECLARE(avx2_float)
JPLG_DECLARE(avx2_double)
JPLG_DECLARE(avx512_double)
#undef JPLG_DECLARE

}  // namespace jplg
