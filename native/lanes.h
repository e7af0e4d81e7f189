// The two kinds of number that the algorithms are written for: `Real`, for one trajectory, and `Lanes`, which
// holds one number for each of several trajectories. Both have the same functions.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#define JPLG_NOINLINE __attribute__((noinline))
#ifdef JPLG_SANITIZE  // With every access checked, unrolled code takes minutes to compile.
#define JPLG_INLINED
#define JPLG_UNROLL
#else
#define JPLG_INLINED __attribute__((always_inline))
#define JPLG_UNROLL _Pragma("GCC unroll 16")
#endif
#define JPLG_INLINE inline JPLG_INLINED

namespace jplg::JPLG_BUILD {

using Real = JPLG_REAL;
using Bits = std::conditional_t<sizeof(Real) == 8, std::int64_t, std::int32_t>;

constexpr Real kEpsilon = std::numeric_limits<Real>::epsilon();
constexpr Real kInfinity = std::numeric_limits<Real>::infinity();
constexpr Real kNaN = std::numeric_limits<Real>::quiet_NaN();
constexpr Real kRootTwoPi = 2.5066282746310002;

#if defined(__AVX512BW__)
constexpr int kRegisterBytes = 64;
#elif defined(__AVX2__)
constexpr int kRegisterBytes = 32;
#else
constexpr int kRegisterBytes = 16;
#endif
#if defined(__AVX512BW__) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
// Whether small models are compiled for their own sizes. That is not worth the wait for an x86 without AVX2.
#if defined(__x86_64__) && !defined(__AVX2__)
constexpr bool kHasSizes = false;
#else
constexpr bool kHasSizes = true;
#endif
constexpr int kRegisterWidth = kRegisterBytes / sizeof(Real);
using Register __attribute__((vector_size(kRegisterBytes))) = Real;
using RegisterBits __attribute__((vector_size(kRegisterBytes))) = Bits;

// Two registers, so that one works while the other waits for a square root. Copies are spelt out, since GCC
// would move 16 bytes at a time, and the next whole load would stall.
// NOLINTBEGIN(modernize-use-equals-default)
struct Lanes {
  Register low, high;

  Lanes() = default;
  JPLG_INLINE Lanes(const Lanes& other) : low(other.low), high(other.high) {}
  JPLG_INLINE Lanes& operator=(const Lanes& other) {
    low = other.low;
    high = other.high;
    return *this;
  }
  JPLG_INLINE Lanes(Register low, Register high) : low(low), high(high) {}
  JPLG_INLINE Lanes(Real x) : low(x - Register{}), high(low) {}  // NOLINT(google-explicit-constructor)
};

struct LaneMask {
  RegisterBits low, high;

  LaneMask() = default;
  JPLG_INLINE LaneMask(const LaneMask& other) : low(other.low), high(other.high) {}
  JPLG_INLINE LaneMask& operator=(const LaneMask& other) {
    low = other.low;
    high = other.high;
    return *this;
  }
  JPLG_INLINE LaneMask(RegisterBits low, RegisterBits high) : low(low), high(high) {}
  // NOLINTNEXTLINE(google-explicit-constructor)
  JPLG_INLINE LaneMask(bool x) : low(RegisterBits{} - static_cast<Bits>(x)), high(low) {}
};
// NOLINTEND(modernize-use-equals-default)

template <class V>
constexpr bool kInLanes = std::is_same_v<V, Lanes>;
template <class V>
constexpr int kWidth = kInLanes<V> ? 2 * kRegisterWidth : 1;
template <class V>
using Mask = std::conditional_t<kInLanes<V>, LaneMask, bool>;

// NOLINTBEGIN(bugprone-macro-parentheses)
#define JPLG_BINARY(Result, Argument, op) \
  JPLG_INLINE Result operator op(const Argument& a, const Argument& b) { return {a.low op b.low, a.high op b.high}; }
// NOLINTEND(bugprone-macro-parentheses)
JPLG_BINARY(Lanes, Lanes, +)
JPLG_BINARY(Lanes, Lanes, -)
JPLG_BINARY(Lanes, Lanes, *)
JPLG_BINARY(Lanes, Lanes, /)
JPLG_BINARY(LaneMask, Lanes, <)
JPLG_BINARY(LaneMask, Lanes, <=)
JPLG_BINARY(LaneMask, Lanes, >)
JPLG_BINARY(LaneMask, Lanes, ==)
JPLG_BINARY(LaneMask, Lanes, !=)
#undef JPLG_BINARY
JPLG_INLINE Lanes operator-(const Lanes& a) { return {-a.low, -a.high}; }
JPLG_INLINE void operator+=(Lanes& a, const Lanes& b) { a = a + b; }
JPLG_INLINE void operator-=(Lanes& a, const Lanes& b) { a = a - b; }
JPLG_INLINE LaneMask operator&&(const LaneMask& a, const LaneMask& b) { return {a.low & b.low, a.high & b.high}; }
JPLG_INLINE LaneMask operator||(const LaneMask& a, const LaneMask& b) { return {a.low | b.low, a.high | b.high}; }
JPLG_INLINE LaneMask operator!=(const LaneMask& a, const LaneMask& b) { return {a.low ^ b.low, a.high ^ b.high}; }
JPLG_INLINE LaneMask operator!(const LaneMask& a) { return {~a.low, ~a.high}; }

template <class To, class From>
JPLG_INLINE To same_bits(const From& from) {
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

JPLG_INLINE Real& lane(Real& x, int /*index*/) { return x; }
JPLG_INLINE Real& lane(Lanes& x, int index) { return reinterpret_cast<Real*>(&x)[index]; }
JPLG_INLINE Real lane(const Real& x, int /*index*/) { return x; }
JPLG_INLINE Real lane(const Lanes& x, int index) { return reinterpret_cast<const Real*>(&x)[index]; }

// Exchanges entries between registers, in blocks of `kSize` and then of smaller sizes, which transposes them.
template <int kSize = kRegisterWidth / 2, int... kIndex>
JPLG_INLINE void transpose(std::array<Register, kRegisterWidth>& rows, std::integer_sequence<int, kIndex...> all) {
  JPLG_UNROLL for (int i = 0; i < kRegisterWidth; ++i) {
    if ((i & kSize) != 0) continue;
    const Register a = rows[i];
    const Register b = rows[i + kSize];
    rows[i] = Register{((kIndex & kSize) == 0 ? a[kIndex] : b[kIndex ^ kSize])...};
    rows[i + kSize] = Register{((kIndex & kSize) == 0 ? a[kIndex ^ kSize] : b[kIndex])...};
  }
  if constexpr (kSize > 1) transpose<kSize / 2>(rows, all);
}

// Lane k of `out[i]` becomes `from[k][i]`.
JPLG_NOINLINE inline void interleave(Lanes* out, const Real* const* from, std::int64_t count) {
  std::int64_t i = 0;
  for (; i + kRegisterWidth <= count; i += kRegisterWidth) {
    JPLG_UNROLL for (int half = 0; half < 2; ++half) {
      std::array<Register, kRegisterWidth> rows;
      JPLG_UNROLL for (int k = 0; k < kRegisterWidth; ++k)
          std::memcpy(&rows[k], from[half * kRegisterWidth + k] + i, sizeof(Register));
      transpose(rows, std::make_integer_sequence<int, kRegisterWidth>());
      JPLG_UNROLL for (int k = 0; k < kRegisterWidth; ++k)(half == 0 ? out[i + k].low : out[i + k].high) = rows[k];
    }
  }
  for (; i < count; ++i) {
    Lanes row;
    JPLG_UNROLL for (int k = 0; k < kWidth<Lanes>; ++k) lane(row, k) = from[k][i];
    out[i] = row;
  }
}
JPLG_INLINE void interleave(Real* out, const Real* const* from, std::int64_t count) {
  std::memcpy(out, *from, count * sizeof(Real));
}

JPLG_INLINE bool any(bool mask) { return mask; }
JPLG_INLINE bool any(const LaneMask& mask) {
  const RegisterBits either = mask.low | mask.high;
#if defined(__AVX2__)
  using Bytes __attribute__((vector_size(kRegisterBytes))) = char;
#endif
#if defined(__AVX512BW__)
  return __builtin_ia32_cvtb2mask512(same_bits<Bytes>(either)) != 0;
#elif defined(__AVX2__)
  return __builtin_ia32_pmovmskb256(same_bits<Bytes>(either)) != 0;
#else
  Bits found = 0;
  JPLG_UNROLL for (int i = 0; i < kRegisterWidth; ++i) found |= either[i];
  return found != 0;
#endif
}
template <class M>
JPLG_INLINE bool all(const M& mask) {
  return !any(!mask);
}

JPLG_INLINE Real select(bool mask, Real yes, Real no) { return mask ? yes : no; }
JPLG_INLINE Register select(RegisterBits mask, Register yes, Register no) {
  return same_bits<Register>((mask & same_bits<RegisterBits>(yes)) | (~mask & same_bits<RegisterBits>(no)));
}
JPLG_INLINE Lanes select(const LaneMask& mask, const Lanes& yes, const Lanes& no) {
  return {select(mask.low, yes.low, no.low), select(mask.high, yes.high, no.high)};
}

JPLG_INLINE Real sqrt(Real x) { return std::sqrt(x); }
JPLG_INLINE Register sqrt(Register x) {
  Register root = x;
  // The compiler makes one instruction of this.
  for (int i = 0; i < kRegisterWidth; ++i) root[i] = std::sqrt(x[i]);
  return root;
}
JPLG_INLINE Lanes sqrt(const Lanes& x) { return {sqrt(x.low), sqrt(x.high)}; }

JPLG_INLINE Real abs(Real x) { return std::abs(x); }
JPLG_INLINE Register abs(Register x) {
  return same_bits<Register>(same_bits<RegisterBits>(x) & std::numeric_limits<Bits>::max());
}
JPLG_INLINE Lanes abs(const Lanes& x) { return {abs(x.low), abs(x.high)}; }

// The first argument is the result if either is NaN. In this form each is one instruction.
template <class V>
JPLG_INLINE V max(const V& a, const V& b) {
  return a < b ? b : a;
}
template <class V>
JPLG_INLINE V min(const V& a, const V& b) {
  return b < a ? b : a;
}
JPLG_INLINE Lanes max(const Lanes& a, const Lanes& b) { return {max(a.low, b.low), max(a.high, b.high)}; }
JPLG_INLINE Lanes min(const Lanes& a, const Lanes& b) { return {min(a.low, b.low), min(a.high, b.high)}; }
template <class V>
JPLG_INLINE Mask<V> is_finite(const V& x) {
  return abs(x) < V(kInfinity);
}
template <class V>
JPLG_INLINE Mask<V> is_seen(const V& reading) {
  return reading == reading;  // NOLINT(misc-redundant-expression): NaN marks a gap.
}

// A status is held as a number, so that it has lanes too. The first failure stays.
template <class V>
JPLG_INLINE void fail(V& status, const Mask<V>& where, const V& code) {
  status = select(where && status == V(0), code, status);
}

// Splits a positive x into a power of two and a factor between sqrt(1/2) and sqrt(2), which is left in x.
template <class Number, class Integer>
JPLG_INLINE Number take_exponent(Number& x) {
  constexpr int kDigits = std::numeric_limits<Real>::digits - 1;
  constexpr Bits kBias = std::numeric_limits<Real>::max_exponent - 1;
  const Bits low = same_bits<Bits>(static_cast<Real>(0.7071067811865476));
  const Integer bits = (same_bits<Integer>(x) & std::numeric_limits<Bits>::max()) - low;
  x = same_bits<Number>((bits & ((Bits{1} << kDigits) - 1)) + low);
  // An integer becomes a float by being laid in the mantissa of a power of two.
  constexpr Real kShift = Bits{1} << kDigits;
  return same_bits<Number>(((bits >> kDigits) + kBias) | same_bits<Bits>(kShift)) - (kShift + kBias);
}
JPLG_INLINE Real take_exponent(Real& x) { return take_exponent<Real, Bits>(x); }
JPLG_INLINE Lanes take_exponent(Lanes& x) {
  return {take_exponent<Register, RegisterBits>(x.low), take_exponent<Register, RegisterBits>(x.high)};
}

// The logarithm of a product of positive factors, which itself might overflow.
template <class V>
class LogProduct {
 public:
  JPLG_INLINE void times(const V& factor) {
    mantissa_ = mantissa_ * factor;
    exponent_ += take_exponent(mantissa_);
  }

  // By the series of log x = 2 atanh((x - 1) / (x + 1)).
  [[nodiscard]] JPLG_INLINE V value() const {
    constexpr int kTerms = sizeof(Real) == 8 ? 10 : 5;
    const V ratio = (mantissa_ - V(1)) / (mantissa_ + V(1));
    const V square = ratio * ratio;
    V sum = 0;
    JPLG_UNROLL for (int k = kTerms - 1; k >= 0; --k) sum = sum * square + V(Real{2} / static_cast<Real>(2 * k + 1));
    return sum * ratio + exponent_ * V(0.6931471805599453);
  }

 private:
  V mantissa_ = 1;
  V exponent_ = 0;
};

}  // namespace jplg::JPLG_BUILD
