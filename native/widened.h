// A call on floats as one on doubles, for a gradient that floats cannot hold.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "call.h"

namespace jplg {

class Widened {
 public:
  // `narrow` has been run. Its values and its statuses stand, and so do the derivatives that it did not mark.
  explicit Widened(const Call& narrow) : call(narrow), narrow_(narrow), statuses_(size(kStatus)) {
    call.widened = true;
    if (narrow.verb == Verb::kScores) call.arrays[kInitialStatus] = narrow[kStatus];
    call.arrays[kStatus].data = statuses_.data();
    for (int slot = 0; slot < kSlots; ++slot) {
      if (!narrow.arrays[slot] || holds_integers(slot)) continue;
      numbers_[slot].assign(floats(slot), floats(slot) + size(slot));
      call.arrays[slot].data = numbers_[slot].data();
    }
  }

  void hand_back_derivatives() const {
    for (int slot = by(kA); slot < by(kLogLikelihood); ++slot)
      std::transform(numbers_[slot].begin(), numbers_[slot].end(), floats(slot),
                     [](double x) { return static_cast<float>(x); });
  }

  Call call;

 private:
  [[nodiscard]] float* floats(int slot) const { return static_cast<float*>(narrow_.arrays[slot].data); }

  [[nodiscard]] std::int64_t size(int slot) const {
    const Array& array = narrow_.arrays[slot];
    return narrow_.count(slot) * array.steps * array.rows * array.cols;
  }

  const Call& narrow_;
  std::vector<std::int32_t> statuses_;
  std::array<std::vector<double>, kSlots> numbers_;
};

}  // namespace jplg
