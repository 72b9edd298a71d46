// How the tensor-core convolutions cut up a map.
#pragma once

#include "cuda/conv_tensor_core.h"
#include "cuda/hopper.cuh"

namespace dcf {

constexpr int kTaps = 9;

// Rows x 8 pixels. A tile's patch of the input adds a halo, is copied once, and serves all nine taps: each
// tap's operand just starts at another of the patch's pixels.
template <int Rows>
struct ConvTiles {
  static constexpr int kWidth = 8, kPatchWidth = kWidth + 2, kPatchHeight = Rows + 2;
  static constexpr int kLineBytes = kWidth * kRowBytes, kPatchLineBytes = kPatchWidth * kRowBytes;
  static constexpr int kPatchBytes = kPatchHeight * kPatchLineBytes;
  static constexpr int kPatchSlotBytes = round_up(kPatchBytes, kTileAlignment);
  int across, down, count;

  explicit ConvTiles(const MapShape& shape)
      : across(ceil_div(shape.width, kWidth)),
        down(ceil_div(shape.height, Rows)),
        count(shape.batch * down * across) {}

  static BoxMap patches(const TensorCoreConv& conv) {
    const MapShape input{conv.shape.batch, conv.shape.height, conv.shape.width, conv.in_channels};
    return box_map(conv.x, input, kPatchHeight, kPatchWidth);
  }

  DCF_DEVICE Corner corner(unsigned tile, int channel, int halo = 0) const {
    const unsigned line = tile / across;
    return {channel, int(tile % across) * kWidth - halo, int(line % down) * Rows - halo, int(line / down)};
  }
};

template <class Body>
void with_half_type(DType dtype, const Body& body) {
  dtype == DType::float16 ? body(__half{}) : body(__nv_bfloat16{});
}

}  // namespace dcf
