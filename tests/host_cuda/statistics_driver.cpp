// Runs one real kernel on the host and checks its answer. test_host_cuda.py plants faults in the kernel.
#include <cstdio>
#include <list>
#include <vector>

#include "common/first_layer.h"

int main() {
  const dcf::MapShape shape{7, 5, 6, 1};
  std::vector<float> x(shape.pixels()), centre_tap(9);
  std::vector<double> moments(10 * 9);
  centre_tap[4] = 1;
  double sum = 0, squares = 0;
  for (size_t i = 0; i < x.size(); ++i) {
    x[i] = i * i % 23;
    sum += x[i];
    squares += x[i] * x[i];
  }

  std::list<std::vector<char>> scratch;
  const dcf::Queue queue{0, nullptr, [&](size_t bytes) { return scratch.emplace_back(bytes).data(); }};
  float mean, variance;
  dcf::first_layer_statistics({shape, 1, 3, x.data(), centre_tap.data()}, moments.data(),
                              {&mean, &variance, nullptr, nullptr, nullptr, 0}, queue);

  const double expected = squares / x.size() - std::pow(sum / x.size(), 2);
  std::puts(std::abs(variance - expected) < 1e-4 ? "right answer" : "wrong answer");
}
