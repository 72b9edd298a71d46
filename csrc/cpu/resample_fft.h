// Resampling by overlap-save: a block's spectrum, cut or padded to another size, and transformed back.
#pragma once

#include <memory>

#include "common/resample.h"

namespace dcf {

// A block of `inputs` samples spans the same time as one of `outputs`. Both are multiples of kBlockMultiple.
// It reads `lead` samples, also such a multiple, before its first output, and keeps `output_hop` outputs.
struct ResampleBlocks {
  int inputs, outputs, input_hop, output_hop, lead;
};

constexpr int kBlockMultiple = 16;

class FftResampler {
 public:
  // `response` is the filter's gain at each bin below the lower Nyquist frequency.
  FftResampler(const ResampleBlocks& blocks, const float* response);
  ~FftResampler();

  // Blocks go in pairs from output 0 on. An output's bits depend only on the samples that its pair reads.
  void run(const Resampling& op) const;

 private:
  class Tables;  // its vectors differ between instruction sets, and the binding is compiled once
  std::unique_ptr<const Tables> tables_;
};

}  // namespace dcf
