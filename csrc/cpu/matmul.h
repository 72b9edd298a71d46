// A matrix product whose operands' rows may be picked by index, as a convolution's pixels are.
#pragma once

#include "common/portable.h"

namespace dcf {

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
