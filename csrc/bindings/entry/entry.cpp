// The only binding code that knows the module's name; it avoids pybind11, which is slow to compile.
#include <Python.h>

#define DCF_JOIN(a, b) a##b
#define DCF_INIT(name) DCF_JOIN(PyInit_, name)
#define DCF_QUOTE(name) #name
#define DCF_NAME(name) DCF_QUOTE(name)

namespace dcf {
int fill_module(PyObject* module);
}

PyMODINIT_FUNC DCF_INIT(DCF_MODULE)() {
  static PyModuleDef_Slot slots[] = {{Py_mod_exec, reinterpret_cast<void*>(dcf::fill_module)}, {0, nullptr}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, DCF_NAME(DCF_MODULE), nullptr, 0, nullptr, slots};
  return PyModuleDef_Init(&definition);
}
