// The filter is real, so two blocks go through as the real and the imaginary part of one signal.
//
// Lane l transforms the samples n with n % kLanes == l, so samples are read and written as whole vectors. A
// transposition and a transform of length kLanes join the lanes into a spectrum, and part them again.
#include "cpu/resample_fft.h"

#include "cpu/frame_fft.h"
#include "cpu/lane_fft.h"
#include "cpu/parallel.h"
#include "cpu/vector_math.h"

namespace dcf {
namespace {

constexpr int kSamplesForAThread = 1 << 17;
constexpr int kCachedSamples = 1 << 18;  // about what an L2 cache holds

// A transform of `size` samples, as kLanes interleaved strands.
struct Strands {
  explicit Strands(int size) : length(size / kLanes), fft(length), twiddles(length) {
    for (int k = 0; k < length; ++k) {
      for (int lane = 0; lane < kLanes; ++lane) {
        const Complex<float> root = root_of_unity(k * lane, size);
        twiddles[k].re[lane] = root.re;
        twiddles[k].im[lane] = root.im;
      }
    }
  }

  // Joining the strands' bins [k, k + kLanes) gives kLanes runs of bins. Those of the upper half are
  // negative.
  int first_bin(int k, int run) const { return k + length * (run < kLanes / 2 ? run : run - kLanes); }

  int length;
  LaneFft fft;
  std::vector<Complex<Vec>> twiddles;
};

// Samples [first, first + kLanes) of a row that zeros surround.
DCF_INLINE Vec load_padded(const float* row, int64_t samples, int64_t first) {
  if (first >= 0 && first + kLanes <= samples) return load(row + first);
  Vec values{};
  if (first <= -kLanes || first >= samples) return values;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (first + lane >= 0 && first + lane < samples) values[lane] = row[first + lane];
  }
  return values;
}

Upcoming upcoming(const float* row, int64_t begin, int64_t end) {
  if (begin >= end) return {};
  return {reinterpret_cast<uintptr_t>(row + begin),
          ceil_div<int64_t>((end - begin) * sizeof(float), Upcoming::kLineBytes)};
}

}  // namespace

class FftResampler::Tables {
 public:
  Tables(const ResampleBlocks& blocks, const float* response)
      : blocks_(blocks),
        half_(std::min(blocks.inputs, blocks.outputs) / 2),
        forward_(blocks.inputs),
        inverse_(blocks.outputs),
        response_(spectrum_vectors() * kLanes) {
    for (int bin = 1 - half_; bin < half_; ++bin) response_[origin() + bin] = response[std::abs(bin)];
  }

  void run(const Resampling& op) const {
    const int64_t pairs = ceil_div(op.count, 2 * blocks_.output_hop);
    const int parts = part_count(op.rows * pairs, kSamplesForAThread / (blocks_.inputs + blocks_.outputs));
    const int strand_vectors = std::max(forward_.fft.workspace(), inverse_.fft.workspace());
    const int64_t vectors = strand_vectors + 2 * spectrum_vectors();
    // Kept between calls: fresh pages would cost a short clip more than its arithmetic.
    thread_local std::vector<Vec> memory;
    if (std::ssize(memory) < parts * vectors) memory.resize(parts * vectors);
    parallel_for(op.rows * pairs, parts, [&, all = memory.data()](int part, int64_t begin, int64_t end) {
      Vec *work = all + part * vectors, *real = work + strand_vectors, *imaginary = real + spectrum_vectors();
      real[0] = imaginary[0] = real[spectrum_vectors() - 1] = imaginary[spectrum_vectors() - 1] = Vec{};
      float *re = reinterpret_cast<float*>(real) + origin(),
            *im = reinterpret_cast<float*>(imaginary) + origin();
      for (int64_t item = begin; item < end; ++item) {
        const int64_t row = item / pairs, block = item % pairs * 2, done = block * blocks_.output_hop;
        const float* samples = op.input + row * op.input_stride;
        const int64_t first = op.start + block * blocks_.input_hop;
        float* output = op.output + row * op.output_stride + done;
        transform(samples, op.samples, first, work);
        // The next pair's samples, and the memory of this one's outputs, arrive during the arithmetic.
        Upcoming inputs, outputs;
        if (op.rows * op.samples > kCachedSamples) {
          const int64_t unread = first + blocks_.input_hop + blocks_.inputs - blocks_.lead;
          inputs = upcoming(samples, unread, std::min(unread + 2 * blocks_.input_hop, op.samples));
          outputs = upcoming(output, 0, std::min<int64_t>(2 * blocks_.output_hop, op.count - done));
        }
        join(work, re, im, inputs);
        part_filtered(re, im, work, outputs);
        inverse_.fft.run(work);
        write(work, output, op.count - done);
      }
    });
  }

 private:
  // A spectrum holds the bins [-half_, half_), with a spare vector at each end.
  int spectrum_vectors() const { return 2 * half_ / kLanes + 2; }
  int origin() const { return half_ + kLanes; }
  bool is_kept(int first_bin) const { return first_bin > -origin() && first_bin < half_; }

  // A block is circular: it starts at its first output's time, and what comes before that lies at its end.
  void transform(const float* row, int64_t samples, int64_t first, Vec* work) const {
    const LaneFft& fft = forward_.fft;
    const int size = blocks_.inputs, hop = blocks_.input_hop, ahead = size - blocks_.lead;
    const auto fill = [&](const auto& read) {
      for (int i = 0, n = 0; n < size; ++i, n += kLanes) {
        const int64_t index = first + (n < ahead ? n : n - size);
        at(work, fft.input_slot(i)) = {read(index), read(index + hop)};
      }
    };
    if (first >= blocks_.lead && first + hop + ahead <= samples) {
      fill([=](int64_t index) { return load(row + index); });
    } else {
      fill([=](int64_t index) { return load_padded(row, samples, index); });
    }
    fft.run(work);
  }

  void join(Vec* work, float* real, float* imaginary, Upcoming ahead) const {
    const int length = forward_.length;
    ahead.divide(ceil_div(length, kLanes));
    for (int next = 0; next < length; next += kLanes) {
      const int k = std::min(next, length - kLanes);  // the last tile may overlap the one before
      ahead.fetch_part();
      Vec re[kLanes], im[kLanes];
      DCF_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        const Complex<Vec> value = at(work, forward_.fft.output_slot(k + i)) * forward_.twiddles[k + i];
        re[i] = value.re;
        im[i] = value.im;
      }
      transpose(re);
      transpose(im);
      Complex<Vec> x[kLanes];
      DCF_UNROLL
      for (int i = 0; i < kLanes; ++i) x[i] = {re[i], im[i]};
      fft(x);
      DCF_UNROLL
      for (int run = 0; run < kLanes; ++run) {
        if (const int bin = forward_.first_bin(k, run); is_kept(bin)) {
          store(real + bin, x[run].re);
          store(imaginary + bin, x[run].im);
        }
      }
    }
  }

  // The inverse transform is the forward one with the real and imaginary parts swapped before and after.
  void part_filtered(const float* real, const float* imaginary, Vec* work, Upcoming ahead) const {
    const int length = inverse_.length;
    ahead.divide(ceil_div(length, kLanes));
    const float* response = response_.data() + origin();
    for (int next = 0; next < length; next += kLanes) {
      const int k = std::min(next, length - kLanes);
      ahead.fetch_part();
      Complex<Vec> x[kLanes];
      DCF_UNROLL
      for (int run = 0; run < kLanes; ++run) {
        x[run] = Complex<Vec>{};
        if (const int bin = inverse_.first_bin(k, run); is_kept(bin)) {
          x[run] = scaled(Complex<Vec>{load(imaginary + bin), load(real + bin)}, load(response + bin));
        }
      }
      fft(x);
      Vec re[kLanes], im[kLanes];
      DCF_UNROLL
      for (int i = 0; i < kLanes; ++i) re[i] = x[i].re, im[i] = x[i].im;
      transpose(re);
      transpose(im);
      DCF_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        at(work, inverse_.fft.input_slot(k + i)) = Complex<Vec>{re[i], im[i]} * inverse_.twiddles[k + i];
      }
    }
  }

  void write(Vec* work, float* output, int64_t left) const {
    const int hop = blocks_.output_hop;
    for (int block = 0; block < 2 && left > 0; ++block, output += hop, left -= hop) {
      const int count = std::min<int64_t>(hop, left), whole = count / kLanes;
      const auto vector = [&](int i) { return at(work + 1 - block, inverse_.fft.output_slot(i)).re; };
      for (int i = 0; i < whole; ++i) store(output + i * kLanes, vector(i));
      if (count % kLanes) store_first(output + whole * kLanes, vector(whole), count % kLanes);
    }
  }

  ResampleBlocks blocks_;
  int half_;
  Strands forward_, inverse_;
  std::vector<float> response_;
};

FftResampler::FftResampler(const ResampleBlocks& blocks, const float* response)
    : tables_(std::make_unique<Tables>(blocks, response)) {}

FftResampler::~FftResampler() = default;

void FftResampler::run(const Resampling& op) const { tables_->run(op); }

}  // namespace dcf
