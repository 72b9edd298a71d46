// Tells whether a table still holds the bits that it held.
#pragma once

#include <cstdint>
#include <vector>

namespace dcf {

// Mel filters are mostly zeros. Such a table is unchanged if its other values are, and are still as many. So
// a check reads little but the table itself.
class Snapshot {
 public:
  // The caller keeps the table's memory alive.
  Snapshot(const float* table, int64_t size);

  // Each call takes the pieces in the opposite order to the last, whose final ones are still in the cache.
  bool is_current();

 private:
  struct Piece {
    const float* values;
    int size;
    bool is_dense;
    std::vector<uint16_t> places;  // of the values that are not zero, unless the piece is dense
    std::vector<int32_t> bits;     // of those values, or of all

    Piece(const float* first, int count);
    bool is_current() const;
  };

  std::vector<Piece> pieces_;
  bool goes_backwards_ = false;
};

}  // namespace dcf
