// The matrix products at a tile's positions, which are nearly all of a convolution's arithmetic.
#pragma once

#include "cpu/prefetcher.h"
#include "cpu/winograd_tiling.h"

namespace dcf {

constexpr int kProductRows = 6;  // of the result, held in registers at once

// At each position, result (rows, channels) = left (rows, depth) times right (depth, channels).
struct Product {
  Panels left, right, result;
  int positions, rows, depth, channels;
  bool is_left_transposed;
  bool adds;  // to what the result holds
};

// Meanwhile fetches what `upcoming` lists.
void multiply(const Product& product, Prefetcher& upcoming);

}  // namespace dcf
