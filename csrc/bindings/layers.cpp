// Reads torch.nn modules for the checks before each call of a model. In Python they outweigh its launches.
#include <unordered_map>

#include "bindings/tensor_view.h"

namespace dcf {
namespace {

// Null if `dict` lacks the name, or is no dict. Looking up a string raises nothing.
PyObject* item(py::handle dict, py::handle name) {
  return dict && PyDict_Check(dict.ptr()) ? PyDict_GetItemWithError(dict.ptr(), name.ptr()) : nullptr;
}

py::object attributes_of(py::handle layer) { return owned(PyObject_GenericGetDict(layer.ptr(), nullptr)); }

// Stands for values without keeping any tensor, layer or function alive.
class Key {
 public:
  Key() { facts_.reserve(4096); }

  // Returns whether the value is a tensor or a parameter, and no subclass.
  bool add(py::handle value) {
    PyObject* object = value.ptr();
    const TorchClasses& kinds = TorchClasses::get();
    if (!object) {
      facts_.push_back(kMissing);
    } else if (PyDict_Check(object)) {
      facts_.push_back(PyDict_GET_SIZE(object) ? kFullDict : kEmptyDict);
    } else if (Py_IS_TYPE(object, kinds.tensor) || Py_IS_TYPE(object, kinds.parameter)) {
      facts_.push_back(Py_IS_TYPE(object, kinds.tensor) ? kTensor : kParameter);
      add_tensor(value);
      return true;
    } else if (PyCallable_Check(object) || PyObject_TypeCheck(object, kinds.tensor)) {
      add_class(value);
    } else {
      facts_.push_back(kSetting);
      values_.append(value);
    }
    return false;
  }

  void add_class(py::handle value) {
    facts_.push_back(kClass);
    values_.append(py::type::handle_of(value));
  }

  py::tuple finish() {
    values_.append(py::bytes(reinterpret_cast<const char*>(facts_.data()), facts_.size()));
    return py::tuple(values_);
  }

 private:
  enum Kind : uint8_t { kMissing, kEmptyDict, kFullDict, kTensor, kParameter, kSetting, kClass };

  void add_tensor(py::handle tensor) {
    static const py::handle requires_grad = interned("requires_grad");
    add_number(py::getattr(tensor, requires_grad).ptr() == Py_True);
    const TensorView view = TensorView::of(tensor);
    for (const int fact : {view.device_kind, view.device_index, view.axes, +view.number_kind, +view.bits}) {
      add_number(fact);
    }
    for (int axis = 0; axis < view.axes; ++axis) {
      add_number(view.shape[axis]);
      add_number(view.strides[axis]);
    }
  }

  // Seven bits to a byte, since Python hashes every byte.
  void add_number(uint64_t number) {
    for (; number >= 128; number >>= 7) facts_.push_back(128 | (number & 127));
    facts_.push_back(number);
  }

  py::list values_;
  std::vector<uint8_t> facts_;
};

// A key for `inputs` and for the named attributes of each group's layers, and the tensors among those
// attributes: group by group, then name by name. Tensors count by all but their contents and address, dicts
// by whether they are empty, functions and subclasses of tensors by their class, and anything else by its
// value.
py::tuple describe(const py::tuple& inputs, const std::vector<std::pair<py::sequence, py::tuple>>& groups) {
  static const py::handle parameters = interned("_parameters"), buffers = interned("_buffers");
  struct Tables {
    py::object attributes;
    py::handle parameters, buffers;
  };
  Key key;
  py::list tensors;
  for (const py::handle input : inputs) key.add(input);
  for (const auto& [layers, names] : groups) {
    std::vector<Tables> tables;
    tables.reserve(layers.size());
    for (const py::object layer : layers) {
      const py::object attributes = attributes_of(layer);
      tables.push_back({attributes, item(attributes, parameters), item(attributes, buffers)});
      key.add_class(layer);
    }
    for (const py::handle name : names) {
      for (const Tables& own : tables) {
        py::handle value = item(own.attributes, name);
        if (!value) value = item(own.parameters, name);
        if (!value) value = item(own.buffers, name);
        if (key.add(value)) tensors.append(value);
      }
    }
  }
  return py::make_tuple(key.finish(), tensors);
}

// Whether the layer itself has any of these attributes, other than as None or an empty dict.
bool has_any(py::handle attributes, const py::tuple& names) {
  for (const py::handle name : names) {
    PyObject* value = item(attributes, name);
    if (value && value != Py_None && !(PyDict_Check(value) && PyDict_GET_SIZE(value) == 0)) return true;
  }
  return false;
}

// `root` and its descendants, breadth first, and a key for how they are put together. The key is None if a
// descendant has any of the `unwanted` attributes.
py::tuple survey(py::handle root, const py::tuple& unwanted) {
  static const py::handle children_name = interned("_modules");
  py::list modules, structure;
  modules.append(root);
  std::unordered_map<PyObject*, size_t> index_of{{root.ptr(), 0}};
  bool has_unwanted = false;
  for (size_t index = 0; index < modules.size(); ++index) {
    const py::handle module = PyList_GET_ITEM(modules.ptr(), index);
    has_unwanted = has_unwanted || (index > 0 && has_any(attributes_of(module), unwanted));
    structure.append(py::type::handle_of(module));
    for (const py::handle entry : owned(PyMapping_Items(py::getattr(module, children_name).ptr()))) {
      const auto [name, child] = entry.cast<std::pair<py::handle, py::handle>>();
      structure.append(name);
      if (child.is_none()) {
        structure.append(child);
        continue;
      }
      const auto [place, is_new] = index_of.try_emplace(child.ptr(), modules.size());
      if (is_new) modules.append(child);
      structure.append(place->second);
    }
  }
  return py::make_tuple(modules, has_unwanted ? py::object(py::none()) : py::tuple(structure));
}

const Binding binding([](py::module_& module) {
  module.def("describe_layers", describe);
  module.def("survey_modules", survey);
});

}  // namespace
}  // namespace dcf
