// The library's entry points: a whole verb for XLA or for a direct call, a small operation for XLA, and L-BFGS.
#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "call.h"
#include "lbfgs.h"
#include "validate.h"
#include "widened.h"
#include "xla/ffi/api/ffi.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

#define JPLG_EXPORT extern "C" __attribute__((visibility("default")))

namespace jplg {
namespace {

namespace ffi = xla::ffi;

enum InstructionSet : std::uint8_t { kBaseline, kAvx2, kAvx512 };

int best_instruction_set() noexcept {
#ifdef JPLG_HAS_AVX2
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
    return kAvx512;
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) return kAvx2;
#endif
  return kBaseline;
}

std::atomic<int> instruction_set{best_instruction_set()};
std::atomic<std::int64_t> calls{0};

// As `OUTCOMES` in jplg/_native/library.py.
enum Outcome : std::uint8_t { kDone, kOutOfMemory, kWrongType, kWrongShape };

ffi::Error as_error(Outcome outcome) {
  if (outcome == kDone) return ffi::Error::Success();
  if (outcome == kOutOfMemory) return {ffi::ErrorCode::kResourceExhausted, "jplg's kernel ran out of memory."};
  return ffi::Error::InvalidArgument(outcome == kWrongType ? "jplg's kernel was given an array of the wrong type."
                                                           : "jplg's kernel was given an array of the wrong shape.");
}

// An array of floats must be of the call's one precision.
bool has_valid_type(int slot, ffi::DataType type, bool wide) {
  return type == (holds_integers(slot) ? ffi::S32 : wide ? ffi::F64 : ffi::F32);
}

void run_best_build(const Call& call, bool wide) {
  ++calls;
  auto* build = wide ? baseline_double::run : baseline_float::run;
#ifdef JPLG_HAS_AVX2
  if (instruction_set >= kAvx2) build = wide ? avx2_double::run : avx2_float::run;
  // The widest registers pay if there are trajectories or rows to fill them. Floats have as many lanes already.
  const std::int64_t trajectories = call.count(kStatus);
  const bool many = trajectories > 8 || (call.verb == Verb::kLogLikelihood && call[kY].steps >= 1 << 15);
  const bool tall = call[kA].rows >= (trajectories < 3 ? 8 : 28);
  if (instruction_set == kAvx512 && wide && (many || tall)) build = avx512_double::run;
#endif
  build(call);
}

Outcome run(Call call, bool wide) {
  if (!has_valid_shapes(call)) return kWrongShape;
  // A diffuse belief's derivatives are in the coordinates that floats chose, and doubles may choose others.
  const auto is_given = [](const Array& array) { return array.given; };
  const bool keeps_coordinates = std::any_of(&call[by(kFinalDirections)], &call[by(kFinalScale)], is_given);
  const bool may_widen = !wide && !keeps_coordinates && (call.verb == Verb::kScores || call.is_adjoint());
  try {
    std::vector<std::uint8_t> imprecise(may_widen ? call.count(kStatus) : 0);
    if (may_widen) call.imprecise = imprecise.data();
    run_best_build(call, wide);
    if (std::count(imprecise.begin(), imprecise.end(), 1) == 0) return kDone;
    const Widened again(call);
    run_best_build(again.call, true);
    again.hand_back_derivatives();
  } catch (const std::exception&) {
    return kOutOfMemory;
  }
  return kDone;
}

Array array_of(void* data, const std::int64_t* shape, int batch_rank) {
  const std::int64_t* core = shape + batch_rank;
  return {data, shape, core[0], static_cast<int>(core[1]), static_cast<int>(core[2]), true};
}

// A large result is fresh memory, and faulting it in by small pages costs more than the filter. NumPy does the same.
void ask_for_huge_pages([[maybe_unused]] const ffi::AnyBuffer& result) {
#ifdef MADV_HUGEPAGE
  constexpr std::size_t kPage = std::size_t{2} << 20;
  void* first = result.untyped_data();
  std::size_t bytes = result.size_bytes();
  if (std::align(kPage, kPage, first, bytes) != nullptr) madvise(first, bytes / kPage * kPage, MADV_HUGEPAGE);
#endif
}

Helpers helpers_of(ffi::ThreadPool& pool) {
  return {static_cast<int>(pool.num_threads()) - 1,
          [&pool](std::function<void()> work) { pool.Schedule(std::move(work)); }};
}

// `slots` has the slot of each argument and then of each result. `rank` is the batch's, before any `vmap`.
ffi::Error run_for_xla(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                       std::int32_t verb, std::int32_t rank, ffi::Span<const std::int32_t> slots) {
  Call call;
  call.verb = static_cast<Verb>(verb);
  bool wide = false;
  std::size_t next = 0;
  for (const int slot : slots) {
    if (slot < 0 || slot >= kSlots || next >= arguments.size() + results.size()) return as_error(kWrongShape);
    const ffi::AnyBuffer buffer = next < arguments.size()
                                      ? arguments.get<ffi::AnyBuffer>(next).value()
                                      : *results.get<ffi::AnyBuffer>(next - arguments.size()).value();
    const int batch_rank = static_cast<int>(buffer.dimensions().size()) - 3;
    if (next == 0) {
      call.batch_rank = batch_rank;
      call.mapped_rank = batch_rank - rank;
      wide = buffer.element_type() == ffi::F64;
    }
    if (batch_rank < 0 || batch_rank != call.batch_rank) return as_error(kWrongShape);
    if (!has_valid_type(slot, buffer.element_type(), wide)) return as_error(kWrongType);
    if (next++ >= arguments.size()) ask_for_huge_pages(buffer);
    call.arrays[slot] = array_of(buffer.untyped_data(), buffer.dimensions().begin(), call.batch_rank);
  }
  call.helpers = helpers_of(pool);
  return as_error(run(call, wide));
}

ffi::Error operate_for_xla(ffi::ThreadPool pool, ffi::RemainingArgs arguments, ffi::RemainingRets results,
                           std::int32_t operation, std::int32_t options) {
  LaneCall call{static_cast<Operation>(operation), options, 0, {}, {}};
  if (call.operation == Operation::kInteriorPoint) call.helpers = helpers_of(pool);
  if (arguments.size() == 0 || arguments.size() + results.size() > call.arrays.size()) return as_error(kWrongShape);
  const bool wide = arguments.get<ffi::AnyBuffer>(0).value().element_type() == ffi::F64;
  for (std::size_t i = 0; i < arguments.size() + results.size(); ++i) {
    const ffi::AnyBuffer buffer = i < arguments.size() ? arguments.get<ffi::AnyBuffer>(i).value()
                                                       : *results.get<ffi::AnyBuffer>(i - arguments.size()).value();
    const auto shape = buffer.dimensions();
    const auto size = [&](std::size_t axis) { return axis + 1 < shape.size() ? static_cast<int>(shape[axis]) : 1; };
    const ffi::DataType type = buffer.element_type();
    if (type != ffi::PRED && type != ffi::S32 && type != (wide ? ffi::F64 : ffi::F32)) return as_error(kWrongType);
    if (shape.size() == 0 || shape.size() > 3) return as_error(kWrongShape);
    call.lanes = shape.back();  // Results have every lane.
    call.arrays[i] = {buffer.untyped_data(), size(0), size(1), call.lanes,
                      type == ffi::PRED  ? Kind::kBool
                      : type == ffi::S32 ? Kind::kInteger
                                         : Kind::kReal};
  }
  auto* build = wide ? baseline_double::operate : baseline_float::operate;
#ifdef JPLG_HAS_AVX2
  if (instruction_set >= kAvx2) build = wide ? avx2_double::operate : avx2_float::operate;
  if (instruction_set >= kAvx512 && wide && call.lanes >= 16) build = avx512_double::operate;
#endif
  try {
    build(call);
  } catch (const std::exception&) {
    return as_error(kOutOfMemory);
  }
  return as_error(kDone);
}

}  // namespace

JPLG_EXPORT XLA_FFI_Error* jplg_xla(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attr<std::int32_t>("verb")
                                   .Attr<std::int32_t>("rank")
                                   .Attr<ffi::Span<const std::int32_t>>("slots")
                                   .To(run_for_xla)
                                   .release();
  return handler->Call(frame);
}

JPLG_EXPORT XLA_FFI_Error* jplg_xla_lanes(XLA_FFI_CallFrame* frame) {
  static const auto* handler = ffi::Ffi::Bind()
                                   .Ctx<ffi::ThreadPool>()
                                   .RemainingArgs()
                                   .RemainingRets()
                                   .Attr<std::int32_t>("operation")
                                   .Attr<std::int32_t>("options")
                                   .To(operate_for_xla)
                                   .release();
  return handler->Call(frame);
}

// `table` holds the verb, whether the numbers are doubles, the batch's rank and the number of threads, and then
// for each array its slot, its address, its type as XLA numbers them, and its shape. Returns an `Outcome`.
JPLG_EXPORT int jplg_direct(const std::int64_t* table, std::int64_t size,
                            const std::atomic<std::int32_t>* interrupted) {
  Call call;
  call.interrupted = interrupted;
  call.verb = static_cast<Verb>(table[0]);
  call.batch_rank = static_cast<int>(table[2]);
  for (const std::int64_t* entry = table + 4; entry < table + size; entry += call.batch_rank + 6) {
    if (!has_valid_type(static_cast<int>(entry[0]), static_cast<ffi::DataType>(entry[2]), table[1] != 0))
      return kWrongType;
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    call.arrays[entry[0]] = array_of(reinterpret_cast<void*>(entry[1]), entry + 3, call.batch_rank);
  }
  std::vector<std::thread> threads;
  call.helpers = {static_cast<int>(table[3]) - 1, [&threads](std::function<void()> work) {
                    try {
                      threads.emplace_back(std::move(work));
                    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the others do its share.
                    }
                  }};
  const Outcome outcome = run(call, table[1] != 0);
  for (std::thread& thread : threads) thread.join();
  return outcome;
}

// `table` holds the `lbfgs::Sizes`, and then the addresses of the `lbfgs::Arrays`. Returns an `Outcome`.
JPLG_EXPORT int jplg_lbfgs(const std::int64_t* table, std::int64_t size, bool wide) {
  if (size * sizeof *table != sizeof(lbfgs::Sizes) + sizeof(lbfgs::Arrays<double>)) return kWrongShape;
  try {
    (wide ? lbfgs::advance<double> : lbfgs::advance<float>)(table + 4, {table[0], table[1], table[2], table[3]});
  } catch (const std::exception&) {
    return kOutOfMemory;
  }
  return kDone;
}

JPLG_EXPORT int jplg_interface_version() { return kInterfaceVersion; }

// The names of the slots, in their order, with a space after each.
#define JPLG_NAME(slot, name) #name " "
JPLG_EXPORT const char* jplg_slot_names() { return JPLG_SLOTS(JPLG_NAME); }

// How many calls have been served, which lets a test see that the kernel ran.
JPLG_EXPORT std::int64_t jplg_calls() { return calls; }

// Uses the best instruction set that is no newer than `newest`, and says which that is.
JPLG_EXPORT int jplg_choose_instruction_set(int newest) {
  return instruction_set = std::min(newest, best_instruction_set());
}

}  // namespace jplg
