// Memory that will be needed soon. A loop that is limited by arithmetic fetches it a little at a time.
#pragma once

#include <algorithm>
#include <cstdint>

namespace dcf {

class Prefetcher {
 public:
  struct Span {
    const float* start;
    int64_t size;
  };

  // Lists `count` runs of `size` floats, `stride` apart. What does not fit in the list is not fetched.
  void add(const float* start, int64_t size, int64_t count = 1, int64_t stride = 0) {
    if (size <= 0 || count <= 0) return;
    if (stride == size) size *= count, count = 1;
    if (end_ - begin_ < kCapacity) runs_[end_++ % kCapacity] = {start, size, count, stride};
  }

  void clear() { begin_ = end_ = taken_ = 0; }

  // The next piece, of at most `most` floats; an empty one when nothing is left.
  Span take(int64_t most) {
    if (begin_ == end_) return {nullptr, 0};
    Runs& runs = runs_[begin_ % kCapacity];
    const Span span{runs.start + taken_, std::min(most, runs.size - taken_)};
    if ((taken_ += span.size) == runs.size) {
      taken_ = 0;
      runs.start += runs.stride;
      begin_ += --runs.count == 0;
    }
    return span;
  }

 private:
  static constexpr int kCapacity = 64;
  struct Runs {
    const float* start;
    int64_t size, count, stride;
  };

  Runs runs_[kCapacity];
  int64_t begin_ = 0, end_ = 0, taken_ = 0;
};

}  // namespace dcf
