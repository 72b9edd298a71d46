#include "cpu/snapshot.h"

#include <bit>

#include "cpu/simd.h"

namespace dcf {

Snapshot::Snapshot(const float* table, int64_t rows, int64_t columns, int64_t row_stride)
    : table_(table), rows_(rows), columns_(columns), row_stride_(row_stride), copies_(1) {
  for (int64_t row = 0; row < rows; ++row, table += row_stride) {
    int64_t column = 0;
    for (; column + kBlockSize <= columns; column += kBlockSize) {
      const bool is_zeros = std::memcmp(table + column, &copies_[0], sizeof(Block)) == 0;
      copy_of_.push_back(is_zeros ? 0 : copies_.size());
      if (!is_zeros) std::memcpy(&copies_.emplace_back(), table + column, sizeof(Block));
    }
    for (; column < columns; ++column) rest_.push_back(std::bit_cast<int32_t>(table[column]));
  }
}

bool Snapshot::is_current() const {
  const auto bits = [](const float* values) { return reinterpret_cast<IntVec>(load(values)); };
  const float* table = table_;
  const uint32_t* copy_of = copy_of_.data();
  const int32_t* rest = rest_.data();
  IntVec changed{};
  int32_t any_changed = 0;
  for (int64_t row = 0; row < rows_; ++row, table += row_stride_) {
    int64_t column = 0;
    for (; column + kBlockSize <= columns_; column += kBlockSize) {
      const float* copy = copies_[*copy_of++].values;
      DCF_UNROLL
      for (int i = 0; i < kBlockSize; i += kLanes) changed |= bits(table + column + i) ^ bits(copy + i);
    }
    for (; column < columns_; ++column) any_changed |= std::bit_cast<int32_t>(table[column]) ^ *rest++;
  }
  for (int lane = 0; lane < kLanes; ++lane) any_changed |= changed[lane];
  return any_changed == 0;
}

}  // namespace dcf
