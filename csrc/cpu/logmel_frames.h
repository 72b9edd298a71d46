// What the log-mel kernel's two directions share: one frame in each vector lane, from samples to mels.
#pragma once

#include <list>

#include "common/logmel.h"
#include "cpu/frame_fft.h"

namespace dcf {

// The plan for `size`, from a small cache of the calling thread. Valid until that thread's next call.
template <class Fft>
const Fft& cached_fft(int size) {
  constexpr size_t kCapacity = 16;
  thread_local std::list<Fft> plans;
  for (const Fft& plan : plans) {
    if (plan.size() == size) return plan;
  }
  if (plans.size() == kCapacity) plans.pop_back();
  return plans.emplace_front(size);
}

// Frames are numbered through the whole batch, so that short clips fill the lanes together.
struct FrameGroup {
  int count = 0;
  int64_t clip[kLanes], frame[kLanes];
  const float* samples[kLanes];  // the lanes past `count` repeat the first

  Upcoming upcoming;

  // Whether the lanes are consecutive frames of one clip.
  bool is_run() const { return clip[0] == clip[count - 1]; }
};

// One thread's memory for a call.
struct FrameWorkspace {
  float* window;
  float* staging;   // frames that cannot be read where they lie: padded, strided or not float32
  float* prepared;  // a row for each lane, if the plan has a preparation
  Vec* spectrum;
  Vec* extra;
};

// Memory for each of `parts` threads, with the given numbers of vectors. The calling thread keeps
// it from call to call, since fresh pages cost more than a short clip does.
class FrameWorkspaces {
 public:
  FrameWorkspaces(const LogMel& op, int parts, int64_t spectrum, int64_t extra);
  FrameWorkspace prepare(int part, float window_scale) const;

 private:
  const LogMel& op_;
  int64_t frame_vectors_, prepared_vectors_, spectrum_vectors_, part_vectors_;
  Vec* memory_;
};

// Hands out the frames [begin, end) of the batch, leaving out those past a clip's own length.
class FrameReader {
 public:
  FrameReader(const LogMel& op, int64_t begin, int64_t end, float* staging)
      : op_(op),
        clip_(begin / op.frames),
        frame_(begin % op.frames),
        remaining_(end - begin),
        staging_(staging) {}

  // False when no frame is left.
  bool next(FrameGroup& group);

 private:
  const LogMel& op_;
  int64_t clip_, frame_, remaining_;
  float* staging_;
};

// If the plan has a preparation, points the group at its prepared frames, which it writes to `rows`.
void prepare_frames(const LogMel& op, FrameGroup& group, float* rows);

// Takes a frame's gradient back through the preparation, in place. `row` has room for one more vector.
void differentiate_preparation(const LogMel& op, float* row);

// For a large result that is about to be written for the first time. Without this, page faults take longer
// than the transforms do. NumPy asks for huge pages itself, but torch does not.
void prefer_huge_pages(float* data, int64_t count);

// How many threads `op` keeps busy.
int frame_parts(const LogMel& op);

// From the bins at `slots`, squared unless the plan keeps them complex, to op.width() `values`.
void compute_features(const LogMel& op, const Slot* slots, Vec* spectrum, Vec* values);

// Writes `width` vectors over the group's frames. `values` has room for whole blocks.
void write_frames(const FrameGroup& group, const Vec* values, int width, const FeatureView& out);

DCF_INLINE float sum_of_lanes(Vec values) {
  float sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += values[lane];
  return sum;
}

// One filter of a bank over input(i).
template <class Input>
DCF_INLINE Vec filtered(const FilterBank& bank, int index, const Input& input) {
  const Band band = bank.bands[index];
  const float* weights = bank.weights + band.offset;
  Vec sums[4] = {};
  int i = 0;
  for (; i + 4 <= band.count; i += 4) {
    DCF_UNROLL
    for (int j = 0; j < 4; ++j) sums[j] += input(band.first + i + j) * weights[i + j];
  }
  DCF_UNROLL
  for (int j = 0; j < 3; ++j) {
    if (i + j < band.count) sums[j] += input(band.first + i + j) * weights[i + j];
  }
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

}  // namespace dcf
