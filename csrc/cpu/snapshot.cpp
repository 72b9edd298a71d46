#include "cpu/snapshot.h"

#include <algorithm>
#include <bit>

#include "cpu/simd.h"

namespace dcf {
namespace {

constexpr int kPieceSize = 4096;  // stays in the L1 cache for its second reading

DCF_INLINE int32_t bits_of(float value) { return std::bit_cast<int32_t>(value); }

int count_not_zero(const float* values, int size) {
  constexpr int kChains = 4;
  IntVec counts[kChains] = {};
  int i = 0, count = 0;
  for (; i + kChains * kLanes <= size; i += kChains * kLanes) {
    DCF_UNROLL
    for (int j = 0; j < kChains; ++j) {
      counts[j] = reinterpret_cast<IntVec>(load(values + i + j * kLanes)) != 0 ? counts[j] + 1 : counts[j];
    }
  }
  const IntVec sums = (counts[0] + counts[1]) + (counts[2] + counts[3]);
  for (int lane = 0; lane < kLanes; ++lane) count += sums[lane];
  for (; i < size; ++i) count += bits_of(values[i]) != 0;
  return count;
}

}  // namespace

Snapshot::Piece::Piece(const float* first, int count)
    : values(first), size(count), is_dense(count_not_zero(first, count) > count / 32) {
  for (int i = 0; i < size; ++i) {
    if (!is_dense && bits_of(values[i]) == 0) continue;
    if (!is_dense) places.push_back(i);
    bits.push_back(bits_of(values[i]));
  }
}

bool Snapshot::Piece::is_current() const {
  if (is_dense) return std::memcmp(values, bits.data(), size * sizeof(float)) == 0;
  int32_t changed = count_not_zero(values, size) ^ static_cast<int>(places.size());
  for (size_t i = 0; i < places.size(); ++i) changed |= bits_of(values[places[i]]) ^ bits[i];
  return changed == 0;
}

Snapshot::Snapshot(const float* table, int64_t size) {
  for (int64_t first = 0; first < size; first += kPieceSize) {
    pieces_.emplace_back(table + first, std::min<int64_t>(kPieceSize, size - first));
  }
}

bool Snapshot::is_current() {
  const auto is_current = [](const Piece& piece) { return piece.is_current(); };
  goes_backwards_ = !goes_backwards_;
  return goes_backwards_ ? std::all_of(pieces_.rbegin(), pieces_.rend(), is_current)
                         : std::all_of(pieces_.begin(), pieces_.end(), is_current);
}

}  // namespace dcf
