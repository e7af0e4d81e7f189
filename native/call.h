// What the kernel is asked to do. This is all that the entry points and the arithmetic share.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <exception>
#include <functional>
#include <numeric>
#include <vector>

namespace jplg {

// Raised whenever the slots or their meaning change, so that a stale build is refused.
constexpr int kInterfaceVersion = 11;

// In the order of `VERBS` in jplg/_native/library.py. `kScores` is the log-likelihood with its gradient.
enum class Verb : std::uint8_t { kLogLikelihood, kScores, kFilter, kForecast, kSmooth, kStationary };

// The arrays of a call, with the names by which Python knows them. Most are optional.
// clang-format off
#define JPLG_SLOTS(X)                                                                                                 \
  /* What the covariances depend on. Where a root is given, the covariance is not read. */                            \
  X(kA, A) X(kH, H) X(kQ, Q) X(kR, R) X(kRVariances, R_variances) X(kCrossCov, cross_cov) X(kNoiseRoot, noise_root)   \
  X(kInitialCov, initial_cov) X(kInitialRoot, initial_root) X(kDirections, directions)                                \
  X(kDynamics, dynamics) /* The model's A, under a diffuse start. An online update has another in kA. */              \
  X(kInformation, information) X(kVolume, volume) X(kInitialScale, initial_scale)                                     \
  X(kReadoutMatrix, readout_matrix) X(kReadoutCov, readout_cov)                                                       \
  /* What only the means depend on. */                                                                                \
  X(kInitialMean, initial_mean) X(kSums, sums) X(kB, B) X(kD, D) X(kStateOffset, state_offset)                        \
  X(kObservationOffset, observation_offset) X(kReadoutOffset, readout_offset) X(kY, y) X(kU, u)                       \
  X(kUnchecked, unchecked) /* If it is given, no step is tested for a move that rounding has lost. */                \
  X(kLengths, lengths) X(kInitialStatus, initial_status)                                                              \
  /* Results. */                                                                                                      \
  X(kLogLikelihood, log_likelihood) X(kStatus, status) X(kMean, mean) X(kCov, cov)                                    \
  X(kPredictedMean, predicted_mean) X(kPredictedCov, predicted_cov) X(kObservationMean, observation_mean)             \
  X(kObservationCov, observation_cov) X(kStepLogLikelihood, step_log_likelihood) X(kInnovation, innovation)           \
  X(kResidual, standardized_residual) X(kLagOneCov, lag_one_cov)                                                      \
  X(kFinalMean, final_mean) X(kFinalRoot, final_root) X(kFinalSlack, final_slack)                                     \
  X(kFinalDirections, final_directions) X(kFinalInformation, final_information) X(kFinalVolume, final_volume)         \
  X(kFinalSums, final_sums) X(kFinalScale, final_scale)
// clang-format on

#define JPLG_ENUMERATOR(slot, name) slot,
enum Slot : std::uint8_t { JPLG_SLOTS(JPLG_ENUMERATOR) kNamed, kSlots = 2 * kNamed };
#undef JPLG_ENUMERATOR

// The derivative by an array. Those by the arguments are written, one for each trajectory. If those by any results
// are given, the call is the verb's adjoint.
constexpr Slot by(Slot slot) { return static_cast<Slot>(kNamed + slot); }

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
  int mapped_rank = 0;  // The first batch axes may be those of `vmap`. No derivative is summed along them.
  std::array<Array, kSlots> arrays;
  Helpers helpers;
  const std::atomic<std::int32_t>* interrupted = nullptr;  // Set by the caller to abandon the call.
  // A backward pass on floats marks the trajectories for which it must be repeated on doubles, unless this is null.
  std::uint8_t* imprecise = nullptr;
  bool widened = false;  // Whether this is that repeat, whose arguments have the rounding of floats.

  void stop_if_interrupted() const {
    if (interrupted != nullptr && interrupted->load(std::memory_order_relaxed) != 0) throw std::exception();
  }
  const Array& operator[](Slot slot) const { return arrays[slot]; }

  // The size of an array's batch. The status has the whole call's.
  [[nodiscard]] std::int64_t count(int slot) const {
    return std::accumulate(arrays[slot].batch, arrays[slot].batch + batch_rank, std::int64_t{1}, std::multiplies<>());
  }

  [[nodiscard]] bool is_adjoint() const {
    return std::any_of(arrays.begin() + by(kLogLikelihood), arrays.end(), [](const Array& a) { return a.given; });
  }

  // An adjoint reads the last root that the verb gave.
  [[nodiscard]] bool writes(int slot) const {
    return slot >= kLogLikelihood && slot < by(kLogLikelihood) && (slot != kFinalRoot || !is_adjoint());
  }

  // How many steps a forecast covers.
  [[nodiscard]] std::int64_t ahead() const {
    if (verb != Verb::kForecast) return 0;
    return std::max({arrays[kObservationMean].steps, arrays[kObservationCov].steps, arrays[by(kObservationMean)].steps,
                     arrays[by(kObservationCov)].steps});
  }
};

// The small operations, in the order of `OPERATIONS` in jplg/_native/lanes.py.
enum class Operation : std::uint8_t {
  kFactor,
  kTriangle,
  kStep,
  kStepAdjoint,
  kCholeskyAdjoint,
  kRegression,
  kJoin,
  kReplay,
  kInteriorPoint
};

enum Option : std::uint8_t {
  kSlope = 1,       // The joint root comes as a matrix and the root that it maps.
  kConditions = 2,  // The first rows are read, and have all the noise.
  kTriangular = 4,  // The new root is to be triangular.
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
  std::array<LaneArray, 17> arrays;  // the arguments, and then the results
  Helpers helpers;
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
