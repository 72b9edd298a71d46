#include "cpu/stage.h"

namespace dcf {

void ImageSums::record(double factor) {
  for (int64_t image = 0; target_ && image < shape_.batch; ++image) {
    for_each_vector(shape_.channels, [&](int64_t channel, int lanes) {
      DoubleVec total{};
      for (int64_t piece = 0; piece < pieces_; ++piece)
        total += widen(load(of(image * pieces_ + piece, channel)));
      store_first(target_ + image * shape_.channels + channel, __builtin_convertvector(total * factor, Vec),
                  lanes);
    });
  }
}

StageWriter::StageWriter(const MapShape& shape, const StageResults& results, int parts, int64_t pieces)
    : shape_(shape),
      results_(results),
      activator_(results.after, shape.channels),
      means_(shape, pieces, results.means) {
  if (results.statistics) moments_.emplace(shape, parts);
}

void StageWriter::finish(int part, int64_t piece, int64_t first_pixel, const Run& run) {
  const int64_t offset = first_pixel * shape_.channels + run.first_channel;
  const Pixels y(results_.y + offset, shape_.channels);
  if (moments_) {
    const Patch patch{run.image, 0, 0, run.first_channel, 1, run.pixels, run.channels};
    return moments_->add(patch, View{y.data, 0, y.stride}, part);
  }
  if (activator_.is_identity() && !results_.residual && !results_.means) return;
  const Pixels residual(results_.residual ? results_.residual + offset : nullptr, shape_.channels);
  activator_.apply(run, y, y, residual, means_.of(piece, run.first_channel));
}

void StageWriter::close() {
  if (moments_) moments_->record(*results_.statistics);
  means_.record(1.0 / (shape_.height * shape_.width));
}

GradientReader::GradientReader(const MapShape& shape, const StageGradients& gradients)
    : grad_y_(gradients.grad_y, shape.channels),
      y_(gradients.y, shape.channels),
      constants_(ceil_div(shape.channels, kLanes)) {
  if (!gradients.y) return;
  const float share = 1.0f / shape.pixels();
  for_each_vector(shape.channels, [&](int64_t channel, int lanes) {
    constants_[channel / kLanes] = {load_first(gradients.mean + channel, lanes),
                                    load_first(gradients.grad_variance + channel, lanes) * (2 * share),
                                    load_first(gradients.grad_mean + channel, lanes) * share};
  });
}

void GradientReader::read(int64_t first_pixel, const Run& run, const Pixels& target) const {
  const Pixels grad_y = grad_y_.from(first_pixel), y = y_.from(first_pixel), to = target.local();
  for_each_column(run, [&](int64_t vector, int lanes, int64_t begin, int64_t end) {
    const Constants moments = constants_[vector];
    Lookahead upcoming(grad_y, run.channels, begin, vector), upcoming_y(y, run.channels, begin, vector);
    for (int64_t pixel = begin; pixel < end; ++pixel) {
      upcoming.fetch(), upcoming_y.fetch();
      Vec value = load_first(grad_y.at(pixel, vector), lanes);
      if (y.data)
        value += (load_first(y.at(pixel, vector), lanes) - moments.mean) * moments.slope + moments.offset;
      store_first(to.at(pixel, vector), value, lanes);
    }
  });
}

void squeeze_forward(const MapShape& shape, const float* y, const Finish& finish, float* means) {
  const Activator activator(finish, shape.channels);
  const Pieces pieces(shape, 384);
  const int parts = map_parts(shape);
  ImageSums sums(shape, pieces.pieces, means);
  Workspace unused(parts, shape.channels);
  pieces.for_each(parts, [&](int part, int64_t piece, int64_t first, const Run& run) {
    activator.apply(run, Pixels(y, shape.channels).from(first), Pixels(unused[part], 0), {}, sums.of(piece));
  });
  sums.record(1.0 / (shape.height * shape.width));
}

void squeeze_backward(const MapShape& shape, const float* y, const Finish& finish, const float* grad_means,
                      const float* onto, float* grad_y, const NormalisationGradients& gradients) {
  const int64_t channels = shape.channels, row = padded(channels);
  const Activator activator(finish, channels);
  const Pieces pieces(shape, 12);
  const int parts = map_parts(shape);
  std::vector<float> shares(grad_means, grad_means + shape.batch * channels);
  for (float& share : shares) share /= shape.height * shape.width;
  ChannelSums sums(parts, 2, channels);
  Workspace memory(parts, (pieces.size + 1) * row);
  pieces.for_each(parts, [&](int part, int64_t, int64_t first, const Run& run) {
    const Pixels values = Pixels(y, channels).from(first), unused(memory[part], 0),
                 slopes(memory[part] + row, row);
    activator.apply_with_slopes(run, values, unused, slopes);
    activator.pass_gradient(run, values, slopes, Pixels(&shares[run.image * channels], 0),
                            Pixels(onto, channels).from(first), Pixels(grad_y, channels).from(first), sums,
                            part);
  });
  activator.record(sums, gradients);
}

}  // namespace dcf
