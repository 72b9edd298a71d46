// What a binding file needs: checked views of arrays, registration and the launch itself.
#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <string>
#include <vector>

#include "common/portable.h"

namespace dcf {

namespace py = pybind11;

template <class T>
constexpr DType dtype_of() {
  using U = std::remove_const_t<T>;
  if constexpr (std::is_same_v<U, float>) return DType::float32;
  if constexpr (std::is_same_v<U, double>) return DType::float64;
  if constexpr (std::is_same_v<U, int16_t>) return DType::int16;
  if constexpr (std::is_same_v<U, int32_t>) return DType::int32;
  if constexpr (std::is_same_v<U, int64_t>) return DType::int64;
  if constexpr (std::is_same_v<U, uint8_t>) return DType::uint8;
}

// Raises ValueError unless the condition holds.
void require(bool condition, const char* name, const char* expectation);

// A NumPy array, a torch tensor or None (a null `data` and no axes). Strides count elements.
struct Array {
  void* data = nullptr;
  DType dtype = DType::float32;
  std::vector<int64_t> shape, strides;
  bool given = false;

  static Array from(py::handle object);
  int64_t size() const;
  bool is_contiguous() const;
  bool is_channels_last() const;

  // The memory of a contiguous array of `count` elements.
  template <class T>
  T* dense(const char* name, int64_t count) const {
    require(given && dtype == dtype_of<T>(), name, "is missing or has the wrong dtype");
    require(size() == count && is_contiguous(), name, "has the wrong size or is not contiguous");
    return static_cast<T*>(data);
  }

  template <class T>
  T* dense_or_null(const char* name, int64_t count) const {
    return given ? dense<T>(name, count) : nullptr;
  }

  // The memory of a channels-last map whose shape is (batch, channels, height, width).
  void* map(const char* name, DType type, const std::vector<int64_t>& expected) const;
};

// Counts the launch under `name`, releases the GIL and runs `kernel`.
// `queue` is None on the CPU, or (device, stream, allocate) as dcasefast.ops.backend makes it.
void launch_kernel(const char* name, py::handle queue, const std::function<void(const Queue&)>& kernel);

// A binding file registers itself with a static instance.
struct Binding {
  explicit Binding(void (*bind)(py::module_&));
};

}  // namespace dcf

template <>
struct pybind11::detail::type_caster<dcf::Array> {
  PYBIND11_TYPE_CASTER(dcf::Array, const_name("Array"));
  bool load(handle source, bool) {
    value = dcf::Array::from(source);
    return true;
  }
};
