// Tells whether a table still holds the bits that it held.
#pragma once

#include <cstdint>
#include <vector>

namespace dcf {

// Mel filters are mostly zeros. Blocks of zeros share one copy, so a check reads little but the table itself.
class Snapshot {
 public:
  // The caller keeps the table's memory alive. Rows are contiguous, and `row_stride` values apart.
  Snapshot(const float* table, int64_t rows, int64_t columns, int64_t row_stride);
  bool is_current() const;

 private:
  static constexpr int kBlockSize = 16;
  struct alignas(64) Block {
    float values[kBlockSize];
  };

  const float* table_;
  int64_t rows_, columns_, row_stride_;
  std::vector<Block> copies_;      // the first is zeros
  std::vector<uint32_t> copy_of_;  // for each whole block of each row
  std::vector<int32_t> rest_;      // the bits of what follows each row's whole blocks
};

}  // namespace dcf
