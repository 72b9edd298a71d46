// A convolution as matrix products over a few pixels' patches, which are gathered in cache. It serves 1x1
// convolutions, first layers and narrow groups.
#include "cpu/matmul.h"
#include "cpu/stage.h"

namespace dcf {
namespace {

// Larger 1x1 filters do not stay in cache beside the pixels. They multiply the whole map at once.
constexpr int64_t kMostCachedFilters = 48 << 10;
constexpr int64_t kFewestPixels = 24, kPieceFloats = 8 << 10;

// Groups are merged into blocks of at least a vector of outputs. A block's filters are zero across groups.
struct Blocks {
  int64_t count, groups_each, inputs, outputs, depth;

  explicit Blocks(const Stage& op) {
    groups_each = std::min(op.groups, ceil_div<int64_t>(kLanes, op.output.channels / op.groups));
    while (op.groups % groups_each) ++groups_each;
    count = op.groups / groups_each;
    inputs = op.input.channels / count, outputs = op.output.channels / count, depth = inputs * op.taps();
  }
};

// Filters as a matrix for each block, whose rows are its outputs or else the values of a patch.
struct Layout {
  int64_t output_step, depth_step, block_size;

  Layout(const Blocks& blocks, bool by_output)
      : output_step(by_output ? padded(blocks.depth) : 1),
        depth_step(by_output ? 1 : padded(blocks.outputs)),
        block_size(by_output ? blocks.outputs * output_step : blocks.depth * depth_step) {}
};

// Calls body(place in the stored filters, place in the layout) for each weight.
template <class Body>
void for_each_weight(const Stage& op, const Blocks& blocks, const Layout& layout, const Body& body) {
  const int64_t inputs = op.input.channels / op.groups, outputs = op.output.channels / op.groups,
                taps = op.taps();
  const int64_t step = layout.depth_step;
  const int parts = part_count(op.output.channels * inputs * taps, 1 << 14);
  parallel_for(op.output.channels, parts, [&](int, int64_t begin, int64_t end) {
    for (int64_t output = begin; output < end; ++output) {
      const int64_t start = output / blocks.outputs * layout.block_size +
                            output % blocks.outputs * layout.output_step +
                            output / outputs % blocks.groups_each * inputs * step;
      for (int64_t tap = 0; tap < taps; ++tap) {
        const int64_t stored = output * inputs * taps + tap, place = start + tap * blocks.inputs * step;
        for (int64_t input = 0; input < inputs; ++input) body(stored + input * taps, place + input * step);
      }
    }
  });
}

Workspace pack_filters(const Stage& op, const Blocks& blocks, const Layout& layout) {
  Workspace packed(1, blocks.count * layout.block_size);
  for_each_weight(op, blocks, layout,
                  [target = packed[0], filters = op.filters](int64_t stored, int64_t place) {
                    target[place] = filters[stored];
                  });
  return packed;
}

// Calls body(place in the patches, place in x, lanes) for the parts of the run's patches that lie inside x,
// and before that at_border(patches, floats) for those that do not lie wholly inside.
template <class Border, class Body>
DCF_INLINE void for_each_stretch(const Stage& op, const Blocks& blocks, int64_t block, int64_t first_pixel,
                                 const Run& run, const Pixels& patches, const Border& at_border,
                                 const Body& body) {
  const MapShape input = op.input;
  const Stage::Axis down = op.down, across = op.across;
  const int64_t width = op.output.width, inputs = blocks.inputs;
  const bool is_dense = blocks.count == 1;  // then a row of a patch is one stretch of x
  int64_t row = first_pixel / width % op.output.height, column = first_pixel % width;
  const int64_t patch_step = patches.stride, source_step = across.stride * input.channels;
  for (int64_t pixel = 0, count; pixel < run.pixels; pixel += count) {
    const int64_t top = row * down.stride - down.padding, left = column * across.stride - across.padding;
    const Range rows{std::max<int64_t>(-top, 0), std::min(down.size, input.height - top)};
    const Range columns{std::max<int64_t>(-left, 0), std::min(across.size, input.width - left)};
    // These pixels' patches are all cut alike.
    count = 1;
    if (columns.size() == across.size)
      count = std::min(
          {run.pixels - pixel, width - column, (input.width - across.size - left) / across.stride + 1});
    if (rows.size() < down.size || columns.size() < across.size)
      at_border(patches.at(pixel), count * patch_step);
    const int64_t corner =
        ((run.image * input.height + top) * input.width + left) * input.channels + block * inputs;
    const int64_t taps = is_dense ? columns.size() : 1;
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      for (int64_t j = columns.begin; j < columns.end; j += taps) {
        float* place = patches.at(pixel) + (i * across.size + j) * inputs;
        const int64_t source = corner + (i * input.width + j) * input.channels;
        for_each_vector(taps * inputs, [&](int64_t at, int lanes) {
          for (int64_t k = 0; k < count; ++k)
            body(place + k * patch_step + at, source + k * source_step + at, lanes);
        });
      }
    }
    if ((column += count) == width) column = 0, ++row;
  }
}

void gather(const Stage& op, const Blocks& blocks, int64_t block, int64_t first_pixel, const Run& run,
            const Pixels& patches) {
  for_each_stretch(
      op, blocks, block, first_pixel, run, patches,
      [](float* patch, int64_t floats) { std::fill_n(patch, floats, 0.0f); },
      [x = op.x](float* place, int64_t source, int lanes) {
        store_first(place, load_first(x + source, lanes), lanes);
      });
}

void scatter(const Stage& op, const Blocks& blocks, int64_t block, int64_t first_pixel, const Run& run,
             const Pixels& patches, float* grad_x) {
  for_each_stretch(
      op, blocks, block, first_pixel, run, patches, [](float*, int64_t) {},
      [grad_x](float* place, int64_t source, int lanes) {
        store_first(grad_x + source, load_first(grad_x + source, lanes) + load_first(place, lanes), lanes);
      });
}

bool multiplies_at_once(const Stage& op) {
  return op.is_pixelwise() && (op.input.channels * op.output.channels > kMostCachedFilters ||
                               op.output.height * op.output.width < kFewestPixels);
}

Pieces cut(const Stage& op, const Blocks& blocks) {
  return {op.output, std::clamp<int64_t>(kPieceFloats / (blocks.depth + blocks.outputs), 48, 192)};
}

int count_parts(const Stage& op, const Blocks& blocks) {
  return part_count(op.output.pixels() * op.output.channels * (blocks.depth + 16), 1 << 19);
}

// Lists the piece after the one that starts at `first_pixel`.
void list_next(const float* map, const MapShape& shape, int64_t first_pixel, const Pieces& pieces,
               Prefetcher& upcoming) {
  const int64_t next = first_pixel + pieces.size;
  if (map && next < shape.pixels())
    upcoming.add(map + next * shape.channels, std::min(pieces.size, shape.pixels() - next) * shape.channels);
}

Run of_input(const Stage& op, const Run& run) { return {run.image, run.pixels, 0, op.input.channels}; }

// Takes the gradient of a pixelwise convolution's input back through the gate, activation and batch norm.
class InputGradient {
 public:
  InputGradient(const Stage& op, const StageGradients& gradients, int parts, int64_t pieces)
      : activator(op.before, op.input.channels, op.gate),
        op_(op),
        gradients_(gradients),
        norm_sums_(parts, 2, op.input.channels),
        gate_sums_(op.input, pieces, gradients.grad_gate) {}

  void finish(int part, int64_t piece, int64_t first, const Run& run, const Pixels& slopes,
              const Pixels& ungated) {
    if (!gradients_.grad_x || activator.is_identity()) return;
    const Pixels target = Pixels(gradients_.grad_x, run.channels).from(first);
    if (float* sums = gate_sums_.of(piece)) {
      for_each_column(run, [&](int64_t vector, int lanes, int64_t begin, int64_t end) {
        Vec sum{};
        for (int64_t pixel = begin; pixel < end; ++pixel)
          sum += load_first(target.at(pixel, vector), lanes) * load(ungated.at(pixel, vector));
        store(sums + vector * kLanes, load(sums + vector * kLanes) + sum);
      });
    }
    const Pixels x = Pixels(op_.x, run.channels).from(first);
    activator.pass_gradient(run, x, slopes, target, {}, target, norm_sums_, part);
  }

  void close() {
    activator.record(norm_sums_, gradients_.before);
    gate_sums_.record(1);
  }

  const Activator activator;

 private:
  const Stage& op_;
  const StageGradients& gradients_;
  ChannelSums norm_sums_;
  ImageSums gate_sums_;
};

// The whole of a pixelwise convolution's input.
const float* finished_input(const Stage& op, const Activator& activator, const Queue& queue) {
  if (activator.is_identity()) return op.x;
  const int64_t channels = op.input.channels;
  const Pixels values(queue.scratch<float>(op.input.pixels() * channels), channels);
  Pieces(op.input, 48).for_each(map_parts(op.input), [&](int, int64_t, int64_t first, const Run& run) {
    activator.apply(run, Pixels(op.x, channels).from(first), values.from(first));
  });
  return values.data;
}

void forward_at_once(const Stage& op, const StageResults& results, const Queue& queue) {
  const int64_t inputs = op.input.channels, outputs = op.output.channels;
  const float* values = finished_input(op, Activator(op.before, inputs, op.gate), queue);
  const Multiplier multiply(queue);
  multiply({Matrix(values, inputs), Matrix(op.filters, inputs).transposed(), Matrix(results.y, outputs),
            op.output.pixels(), inputs, outputs});
  const Pieces pieces(op.output, 48);
  const int parts = map_parts(op.output);
  StageWriter writer(op.output, results, parts, pieces.pieces);
  pieces.for_each(parts, [&](int part, int64_t piece, int64_t first, const Run& run) {
    writer.finish(part, piece, first, run);
  });
  writer.close();
}

void backward_at_once(const Stage& op, const StageGradients& gradients, const Queue& queue) {
  const int64_t inputs = op.input.channels, outputs = op.output.channels, pixels = op.output.pixels();
  Matrix given(gradients.grad_y, outputs);
  if (gradients.y) {
    given.data = queue.scratch<float>(pixels * outputs);
    const GradientReader reader(op.output, gradients);
    Pieces(op.output, 48).for_each(map_parts(op.output), [&](int, int64_t, int64_t first, const Run& run) {
      reader.read(first, run, Pixels(given.row(first), outputs));
    });
  }
  const Multiplier multiply(queue);
  if (gradients.grad_x)
    multiply({given, Matrix(op.filters, inputs), Matrix(gradients.grad_x, inputs), pixels, outputs, inputs});

  const Pieces pieces(op.input, 12);
  const int parts = map_parts(op.input);
  InputGradient input(op, gradients, parts, pieces.pieces);
  Matrix values(op.x, inputs);
  if (!input.activator.is_identity()) {
    const int64_t row = padded(inputs);
    values = Matrix(queue.scratch<float>(pixels * row), row);
    Workspace memory(parts, 2 * pieces.size * row);
    pieces.for_each(parts, [&](int part, int64_t piece, int64_t first, const Run& output_run) {
      const Run run = of_input(op, output_run);
      const Pixels slopes(memory[part], row), ungated = op.gate ? slopes.from(pieces.size) : Pixels();
      input.activator.apply_with_slopes(run, Pixels(op.x, inputs).from(first), Pixels(values.row(first), row),
                                        slopes, ungated);
      input.finish(part, piece, first, run, slopes, ungated);
    });
    input.close();
  }
  if (gradients.grad_filters)
    multiply({given.transposed(), values, Matrix(gradients.grad_filters, inputs), outputs, pixels, inputs});
}

}  // namespace

void conv_patches_forward(const Stage& op, const StageResults& results, const Queue& queue) {
  if (multiplies_at_once(op)) return forward_at_once(op, results, queue);
  const Blocks blocks(op);
  const Layout layout(blocks, false);
  const Pieces pieces = cut(op, blocks);
  const int parts = count_parts(op, blocks);
  const Activator activator(op.before, op.input.channels, op.gate);
  const bool reads_in_place = op.is_pixelwise() && activator.is_identity();
  Workspace filters = pack_filters(op, blocks, layout);
  Workspace memory(parts, reads_in_place ? 0 : pieces.size * padded(blocks.depth));
  StageWriter writer(op.output, results, parts, pieces.pieces);
  pieces.for_each(parts, [&](int part, int64_t piece, int64_t first, const Run& run) {
    Prefetcher upcoming;
    if (op.is_pixelwise()) list_next(op.x, op.input, first, pieces, upcoming);
    for (int64_t block = 0; block < blocks.count; ++block) {
      Pixels patches(memory[part], padded(blocks.depth));
      if (reads_in_place) {
        patches = Pixels(op.x, blocks.depth).from(first);
      } else if (op.is_pixelwise()) {
        activator.apply(of_input(op, run), Pixels(op.x, blocks.depth).from(first), patches);
      } else {
        gather(op, blocks, block, first, run, patches);
      }
      multiply_in_cache({patches.data, patches.stride, 1, filters[0] + block * layout.block_size,
                         layout.depth_step, results.y + first * run.channels + block * blocks.outputs,
                         run.channels, run.pixels, blocks.depth, blocks.outputs, false, &upcoming,
                         pieces.size * run.channels});
    }
    writer.finish(part, piece, first, run);
  });
  writer.close();
}

void conv_patches_backward(const Stage& op, const StageGradients& gradients, const Queue& queue) {
  if (multiplies_at_once(op)) return backward_at_once(op, gradients, queue);
  const Blocks blocks(op);
  // The longer side of the filters' gradient lies along the vectors.
  const bool by_output = blocks.depth >= blocks.outputs, scatters = gradients.grad_x && !op.is_pixelwise();
  const Layout layout(blocks, true), sum_layout(blocks, by_output);
  const Pieces pieces = cut(op, blocks);
  const int parts = count_parts(op, blocks);
  const int64_t row = padded(blocks.depth), output_row = padded(op.output.channels);
  const int64_t image_size = op.input.height * op.input.width * op.input.channels;
  Workspace filters = pack_filters(op, blocks, layout), sums(parts, blocks.count * sum_layout.block_size);
  Workspace memory(parts, pieces.size * (output_row + 3 * row));
  const GradientReader reader(op.output, gradients);
  InputGradient input(op, gradients, parts, pieces.pieces);

  const auto differentiate = [&](int part, int64_t piece, int64_t first, const Run& run) {
    const Pixels given(memory[part], output_row), patches(given.at(pieces.size), row);
    const Pixels slopes = patches.from(pieces.size), ungated = op.gate ? slopes.from(pieces.size) : Pixels();
    reader.read(first, run, given);
    Prefetcher upcoming;
    for (const float* map : {gradients.grad_y, gradients.y})
      list_next(map, op.output, first, pieces, upcoming);
    if (op.is_pixelwise()) list_next(op.x, op.input, first, pieces, upcoming);
    if (scatters && piece % pieces.pieces == 0)
      std::fill_n(gradients.grad_x + run.image * image_size, image_size, 0.0f);
    for (int64_t block = 0; block < blocks.count; ++block) {
      const float* own = given.data + block * blocks.outputs;
      if (op.is_pixelwise()) {
        input.activator.apply_with_slopes(of_input(op, run), Pixels(op.x, blocks.depth).from(first), patches,
                                          slopes, ungated);
      } else if (gradients.grad_filters) {
        gather(op, blocks, block, first, run, patches);
      }
      float* sum = sums[part] + block * sum_layout.block_size;
      if (gradients.grad_filters && by_output) {
        multiply_in_cache({own, 1, output_row, patches.data, row, sum, sum_layout.output_step, blocks.outputs,
                           run.pixels, blocks.depth, true, &upcoming});
      } else if (gradients.grad_filters) {
        multiply_in_cache({patches.data, 1, row, own, output_row, sum, sum_layout.depth_step, blocks.depth,
                           run.pixels, blocks.outputs, true, &upcoming});
      }
      if (!gradients.grad_x) continue;
      const Pixels target = scatters ? patches : Pixels(gradients.grad_x, blocks.depth).from(first);
      multiply_in_cache({own, output_row, 1, filters[0] + block * layout.block_size, layout.output_step,
                         target.data, target.stride, run.pixels, blocks.outputs, blocks.depth, false,
                         &upcoming, scatters ? 0 : pieces.size * blocks.depth});
      if (scatters) scatter(op, blocks, block, first, run, patches, gradients.grad_x);
    }
    input.finish(part, piece, first, of_input(op, run), slopes, ungated);
  };
  pieces.for_each(parts, differentiate, scatters);
  input.close();
  if (!gradients.grad_filters) return;
  float* total = sums[0];
  for (int part = 1; part < parts; ++part) {
    const float* terms = sums[part];
    for (int64_t i = 0; i < blocks.count * sum_layout.block_size; ++i) total[i] += terms[i];
  }
  for_each_weight(op, blocks, sum_layout,
                  [total, target = gradients.grad_filters](int64_t stored, int64_t place) {
                    target[stored] = total[place];
                  });
}

}  // namespace dcf
