#include "cpu/logmel_frames.h"

#include <sys/mman.h>

#include "cpu/parallel.h"

namespace dcf {
namespace {

template <class T>
void convert(const void* waveform, int64_t first, int64_t stride, int64_t count, float scale, float* target) {
  const T* source = static_cast<const T*>(waveform) + first;
  if (stride == 1) {
    for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(source[i]) * scale;
  } else if (stride == -1) {
    for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(source[-i]) * scale;
  } else {
    for (int64_t i = 0; i < count; ++i) target[i] = static_cast<float>(source[i * stride]) * scale;
  }
}

// Positions [begin, end) of a padded clip as floats, a straight stretch of samples at a time.
void stage(const LogMel& op, int64_t clip, int64_t length, int64_t begin, int64_t end, float* target) {
  for (int64_t position = begin; position < end;) {
    const int64_t index = padded_index(position, length, op.pad_mode);
    const bool inside = position == index && index >= 0;
    int64_t count = (position < 0 ? std::min<int64_t>(end, 0) : end) - position;
    if (index < 0 || (op.pad_mode == PadMode::edge && !inside)) {
      std::fill_n(target, count, padded_sample(op, clip, position, length));
    } else {
      const bool backwards = !inside && padded_index(position + 1, length, op.pad_mode) == index - 1;
      const bool forwards = inside || padded_index(position + 1, length, op.pad_mode) == index + 1;
      count = std::min(count, backwards ? index + 1 : forwards ? length - index : 1);
      const int64_t first = clip * op.clip_stride + index * op.sample_stride;
      const int64_t stride = backwards ? -op.sample_stride : op.sample_stride;
      if (op.dtype == DType::float32) convert<float>(op.waveform, first, stride, count, 1, target);
      if (op.dtype == DType::float64) convert<double>(op.waveform, first, stride, count, 1, target);
      if (op.dtype == DType::int16) convert<int16_t>(op.waveform, first, stride, count, kInt16Scale, target);
    }
    position += count;
    target += count;
  }
}

int frame_vectors(const LogMel& op) { return op.n_fft / kLanes + 2; }

// Zeros in place of all but the first `count` lanes, whatever those hold.
DCF_INLINE Vec first_lanes(Vec values, int count) {
  IntVec lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  return lanes < count ? values : Vec{};
}

// Lane i of the result is the sum of `count` values of rows[i].
DCF_INLINE Vec sums_of(const float* const (&rows)[kLanes], int count) {
  Vec sums[kLanes] = {};
  int first = 0;
  for (; first + kLanes <= count; first += kLanes) {
    DCF_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) sums[lane] += load(rows[lane] + first);
  }
  if (first < count) {
    DCF_UNROLL
    for (int lane = 0; lane < kLanes; ++lane)
      sums[lane] += first_lanes(load(rows[lane] + first), count - first);
  }
  return row_sums(sums);
}

constexpr int lane_before(int lane) { return lane == 0 ? 0 : lane - 1; }

}  // namespace

FrameWorkspaces::FrameWorkspaces(const LogMel& op, int parts, int64_t spectrum, int64_t extra)
    : op_(op),
      frame_vectors_(frame_vectors(op)),
      prepared_vectors_(op.preparation.enabled ? kLanes * frame_vectors_ : 0),
      spectrum_vectors_(spectrum) {
  // A page between threads, so that neither's prefetcher takes the other's lines.
  constexpr int64_t kGap = 4096 / sizeof(Vec);
  part_vectors_ = (1 + kLanes) * frame_vectors_ + prepared_vectors_ + spectrum + extra + kGap;
  thread_local std::vector<Vec> memory;
  if (std::ssize(memory) < parts * part_vectors_) memory = std::vector<Vec>(parts * part_vectors_);
  memory_ = memory.data();
}

FrameWorkspace FrameWorkspaces::prepare(int part, float window_scale) const {
  Vec* memory = memory_ + part * part_vectors_;
  Vec *prepared = memory + (1 + kLanes) * frame_vectors_, *spectrum = prepared + prepared_vectors_;
  for (Vec* row = prepared; row < spectrum; row += frame_vectors_) {
    std::fill(row + op_.frame_length / kLanes, row + frame_vectors_, Vec{});
  }
  float* window = reinterpret_cast<float*>(memory);
  for (int n = 0; n < op_.n_fft; ++n) window[n] = op_.window[n] * window_scale;
  return {window, reinterpret_cast<float*>(memory + frame_vectors_), reinterpret_cast<float*>(prepared),
          spectrum, spectrum + spectrum_vectors_};
}

bool FrameReader::next(FrameGroup& group) {
  const bool is_plain = op_.dtype == DType::float32 && op_.sample_stride == 1;
  float* unused = staging_;
  bool follows_staged = false;
  for (group.count = 0; group.count < kLanes && remaining_ > 0; --remaining_, ++frame_) {
    if (frame_ == op_.frames) ++clip_, frame_ = 0, follows_staged = false;
    const int64_t length = op_.length_of(clip_), begin = op_.start + frame_ * op_.hop,
                  end = begin + op_.frame_length;
    if (frame_ >= op_.frames_in(length)) continue;
    const int lane = group.count++;
    group.clip[lane] = clip_;
    group.frame[lane] = frame_;
    if (is_plain && begin >= 0 && end + kLanes <= length) {
      group.samples[lane] = static_cast<const float*>(op_.waveform) + clip_ * op_.clip_stride + begin;
      follows_staged = false;
    } else {
      // Overlapping frames share their staged samples.
      const int64_t fresh = follows_staged ? std::min<int64_t>(op_.hop, op_.frame_length) : op_.frame_length;
      stage(op_, clip_, length, end - fresh, end, unused);
      unused += fresh;
      group.samples[lane] = unused - op_.frame_length;
      follows_staged = true;
    }
  }
  if (group.count == 0) return false;
  std::fill(group.samples + group.count, group.samples + kLanes, group.samples[0]);
  group.upcoming = {};
  if (remaining_ > 0 && op_.sample_stride == 1 && op_.hop <= op_.frame_length) {
    const int size = op_.dtype == DType::float32 ? 4 : op_.dtype == DType::int16 ? 2 : 8;
    const int64_t read_until =
        clip_ * op_.clip_stride + op_.start + (frame_ - 1) * op_.hop + op_.frame_length;
    group.upcoming = {reinterpret_cast<uintptr_t>(op_.waveform) + read_until * size,
                      kLanes * op_.hop * size / Upcoming::kLineBytes};
  }
  return true;
}

void prepare_frames(const LogMel& op, FrameGroup& group, float* rows) {
  const Preparation steps = op.preparation;
  if (!steps.enabled) return;
  const int length = op.frame_length, last = (length - 1) / kLanes * kLanes;
  const Vec sums = steps.removes_dc ? sums_of(group.samples, length) : Vec{};
  for (int lane = 0; lane < group.count; ++lane) {
    const float* samples = group.samples[lane];
    float* row = rows + lane * frame_vectors(op) * kLanes;
    const float mean = steps.mean(sums[lane], length);
    Vec values = steps.apply(load(samples), shuffled<lane_before>(load(samples), Vec{}), mean);
    for (int n = kLanes; n <= last; n += kLanes) {
      store(row + n - kLanes, values);
      values = steps.apply(load(samples + n), load(samples + n - 1), mean);
    }
    store(row + last, first_lanes(values, length - last));
    group.samples[lane] = row;
  }
  std::fill(group.samples + group.count, group.samples + kLanes, group.samples[0]);
}

void differentiate_preparation(const LogMel& op, float* row) {
  const Preparation steps = op.preparation;
  const int length = op.frame_length;
  store(row + length, Vec{});
  Vec sums{};
  for (int n = 0; n < length; n += kLanes) sums += load(row + n);
  const float mean = steps.mean(sum_of_lanes(sums), length), first = row[0];
  for (int n = 0; n < length; n += kLanes)
    store(row + n, steps.adjoint(load(row + n), load(row + n + 1), mean));
  row[0] -= steps.preemphasis * first;
}

void prefer_huge_pages([[maybe_unused]] float* data, [[maybe_unused]] int64_t count) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const uintptr_t begin = round_up(reinterpret_cast<uintptr_t>(data), kHugePage);
  const uintptr_t end = reinterpret_cast<uintptr_t>(data + count) / kHugePage * kHugePage;
  if (begin + kHugePage < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

int frame_parts(const LogMel& op) {
  // Waking a thread costs about as much as transforming this many samples.
  constexpr int64_t kSamplesPerThread = 1 << 15;
  return part_count(ceil_div(op.clips * op.frames, kLanes), kSamplesPerThread / kLanes / op.n_fft);
}

}  // namespace dcf
