// A matrix product whose operands' rows may be picked by index, as a convolution's pixels are.
#pragma once

#include <algorithm>

#include "common/portable.h"
#include "cpu/prefetcher.h"

namespace dcf {

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
  Range from(int64_t first, int64_t most) const { return {first, std::min(first + most, end)}; }
};

struct Matrix {
  float* data;
  int64_t stride;
  const int64_t* picks = nullptr;  // row i is stored at row picks[i]
  bool is_transposed = false;      // the stored rows are the operand's columns

  Matrix(const float* data, int64_t stride, const int64_t* picks = nullptr)
      : data(const_cast<float*>(data)), stride(stride), picks(picks) {}

  float* row(int64_t index) const { return data + (picks ? picks[index] : index) * stride; }
  Matrix transposed() const {
    Matrix other = *this;
    other.is_transposed = !is_transposed;
    return other;
  }
};

// result (rows, columns) = left (rows, depth) times right (depth, columns). The result is not transposed.
struct Matmul {
  Matrix left, right, result;
  int64_t rows, depth, columns;
  bool adds = false;  // to what the result holds
};

// A product on one thread, of operands that are in cache. Rows of `right` are read in whole vectors.
struct CachedProduct {
  const float* left;
  int64_t left_stride, left_step;  // from row to row, and along the depth
  const float* right;
  int64_t right_stride;
  float* result;
  int64_t result_stride;
  int64_t rows, depth, columns;
  bool adds = false;
  Prefetcher* upcoming = nullptr;  // what a later product will read
  int64_t lookahead = 0;           // from each result to memory that a later product will write
};

void multiply_in_cache(const CachedProduct& op);

// Copies rows and columns of a matrix that is stored transposed. Rows end in a whole vector.
void copy_transposed(const Matrix& source, Range rows, Range columns, float* target, int64_t stride,
                     int64_t vector_stride);

// Holds the threads' working memory for any number of products.
class Multiplier {
 public:
  explicit Multiplier(const Queue& queue);
  void operator()(const Matmul& product) const;

 private:
  int threads_;
  float* memory_;
};

}  // namespace dcf
