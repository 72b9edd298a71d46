// csrc/cuda/hopper.cuh for the host. Asynchronous work happens as late as it may, and a load poisons its
// target as early as it may, so a missing wait or a slot refilled too soon gives a wrong result.
#pragma once

#include <map>
#include <vector>

namespace dcf {

constexpr bool kCompilingForHopper = true;

inline bool runs_hopper_build() { return true; }

struct BoxMap {
  unsigned char* data;
  MapShape shape;
  int height, width;

  int bytes() const { return height * width * kRowBytes; }

  // Calls body(offset in the tile, address in the map or null) for every 16-byte piece of the box.
  template <class Body>
  void for_each_piece(Corner at, const Body& body) const {
    for (int row = 0; row < height * width; ++row) {
      const int64_t h = at.top + row / width, w = at.left + row % width;
      const int64_t pixel = (at.clip * shape.height + h) * shape.width + w;
      for (int piece = 0; piece < 8; ++piece) {
        const int64_t channel = at.channel + piece * 8;
        const bool inside = h >= 0 && h < shape.height && w >= 0 && w < shape.width &&
                            at.clip < shape.batch && channel < shape.channels;
        body(swizzled(row, piece), inside ? data + 2 * (pixel * shape.channels + channel) : nullptr);
      }
    }
  }
};

inline BoxMap box_map(const void* map, const MapShape& shape, int box_height, int box_width) {
  if (!is_aligned(map, 16) || shape.channels % 8 || shape.pixels() == 0) {
    throw std::runtime_error("CUDA: the tensor copy engine cannot address this map");
  }
  return {static_cast<unsigned char*>(const_cast<void*>(map)), shape, box_height, box_width};
}

namespace host {

using Deferred = std::vector<std::function<void()>>;

inline void run(Deferred& work) {
  for (const auto& step : work) step();
  work.clear();
}

struct InFlight {
  Deferred stores, started_products, ended_products;
};

inline InFlight& in_flight() {
  static std::map<int, InFlight> of_threads;
  return of_threads[thread_rank()];
}

inline void require(bool condition, const char* message) {
  if (condition) return;
  std::fprintf(stderr, "host CUDA: %s\n", message);
  std::abort();
}

template <class T>
float element(Operand operand, Along layout, int outer, int depth) {
  const int row = layout == Along::depth ? outer : depth, column = layout == Along::depth ? depth : outer;
  const auto address = reinterpret_cast<uintptr_t>(operand.start) + row / 8 * operand.group_bytes +
                       row % 8 * kRowBytes + column / kRowHalves * operand.outer_bytes +
                       column % kRowHalves * 2;
  return *reinterpret_cast<const T*>(address ^ (address / kRowBytes % 8 * 16));
}

}  // namespace host

inline void fence_for_copies() {}

class CopyBarrier {
 public:
  void reset() { fills_ = missing_bytes_ = 0; }

  void expect(int bytes) {
    host::require(missing_bytes_ == 0 && copies().empty(), "a slot is refilled before anyone waited for it");
    missing_bytes_ = bytes;
  }

  void load(void* target, const void* source, int bytes) {
    start(target, bytes, [=] { std::memcpy(target, source, bytes); });
  }

  void load(void* target, const BoxMap& map, Corner at) {
    host::require(is_aligned(target, kTileAlignment), "a box is not aligned");
    start(target, map.bytes(), [=] {
      map.for_each_piece(at, [&](int offset, const unsigned char* source) {
        void* piece = static_cast<unsigned char*>(target) + offset;
        source ? std::memcpy(piece, source, 16) : std::memset(piece, 0, 16);
      });
    });
  }

  void wait(unsigned fill) {
    host::wait_until([&] {
      if (fills_ % 2 == fill % 2 && missing_bytes_ == 0 && !copies().empty()) {
        host::run(copies());
        ++fills_;
      }
      return fills_ % 2 != fill % 2;
    });
  }

 private:
  host::Deferred& copies() {
    static std::map<const CopyBarrier*, host::Deferred> of_barriers;
    return of_barriers[this];
  }

  void start(void* target, int bytes, std::function<void()> copy) {
    std::memset(target, 0xff, bytes);
    missing_bytes_ -= bytes;
    copies().push_back(std::move(copy));
  }

  unsigned fills_;
  int missing_bytes_;
};

inline void store_box(const BoxMap& map, Corner at, const void* source) {
  host::in_flight().stores.push_back([=] {
    map.for_each_piece(at, [&](int offset, unsigned char* target) {
      if (target) std::memcpy(target, static_cast<const unsigned char*>(source) + offset, 16);
    });
  });
}

inline void wait_for_stores() { host::run(host::in_flight().stores); }

inline void store_transposed(void* target, uint32_t first, uint32_t second) {
  const uint32_t mine[] = {first, second};
  const unsigned char* lanes = host::exchange_in_warp(mine, sizeof mine);
  const int lane = host::thread_rank() % kWarp, matrix = lane / 8, column = lane % 8;
  for (int row = 0; row < 8 && matrix < 2; ++row) {
    std::memcpy(static_cast<uint16_t*>(target) + row,
                lanes + (row * 4 + column / 2) * host::kLaneBytes + matrix * 4 + column % 2 * 2, 2);
  }
}

template <class T, Along Layout, int Count>
void start_product(float (&sums)[Count], Operand a, Operand b, bool add) {
  const int rank = host::thread_rank() % kWarpgroup, lane = rank % kWarp;
  host::in_flight().started_products.push_back([=, &sums] {
    if (!add) std::fill_n(sums, Count, 0.0f);
    for (int depth = 0; depth < 16; ++depth) {
      const float upper = host::element<T>(a, Layout, rank / kWarp * 16 + lane / 4, depth);
      const float lower = host::element<T>(a, Layout, rank / kWarp * 16 + lane / 4 + 8, depth);
      for (int i = 0; i < Count / 2; ++i) {
        const float right = host::element<T>(b, Layout, i / 2 * 8 + lane % 4 * 2 + i % 2, depth);
        sums[i / 2 * 4 + i % 2] += upper * right;
        sums[i / 2 * 4 + i % 2 + 2] += lower * right;
      }
    }
  });
}

inline void begin_products() {}

inline void end_products() {
  auto& work = host::in_flight();
  host::run(work.ended_products);
  std::swap(work.ended_products, work.started_products);
}

template <int Count>
void wait_for_products(float (&)[Count]) {
  host::run(host::in_flight().ended_products);
}

}  // namespace dcf
