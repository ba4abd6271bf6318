// The arguments that change from call to call: each is copied from a slot of the call's values into a field of an
// argument buffer that was filled at planning time. fastdenoise/_runtime/specs.py describes the slots.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <cstring>
#include <vector>

namespace fastdenoise {

inline bool is_spec(pybind11::handle value) { return pybind11::hasattr(value, "slot"); }

inline uintptr_t get_data_pointer(PyObject* tensor) {
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  const auto address = pybind11::reinterpret_steal<pybind11::object>(PyObject_CallMethodNoArgs(tensor, method));
  if (!address) throw pybind11::error_already_set();
  return reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(address.ptr()));
}

class Patches {
 public:
  enum Kind { kPointer, kFloat32, kFloat64, kInt32, kInt64 };

  // `spec` is a TensorSpec for kPointer, and a ScalarSpec otherwise.
  void add(size_t field_offset, Kind kind, pybind11::handle spec) {
    const auto offset = spec.attr(kind == kPointer ? "byte_offset" : "item").cast<int64_t>();
    patches_.push_back({field_offset, kind, spec.attr("slot").cast<size_t>(), offset});
  }

  // Returns a mask with bit `slot` set for each tensor whose address is not a multiple of 16.
  uint64_t apply(const pybind11::tuple& values, void* arguments) const {
    uintptr_t addresses[kMaxSlots] = {};
    uint64_t misaligned_slots = 0;
    for (const Patch& patch : patches_) {
      if (patch.slot >= std::min(values.size(), kMaxSlots)) throw pybind11::index_error("slot is out of range");
      PyObject* value = PyTuple_GET_ITEM(values.ptr(), patch.slot);
      const auto write = [&](auto field) {
        std::memcpy(static_cast<char*>(arguments) + patch.field_offset, &field, sizeof field);
      };
      if (patch.kind == kPointer) {
        uintptr_t& address = addresses[patch.slot];
        if (!address && !(address = get_data_pointer(value))) {
          throw pybind11::value_error("a tensor has elements but no memory: its storage was freed or resized");
        }
        misaligned_slots |= uint64_t{address % 16 != 0} << patch.slot;
        write(address + patch.offset);
        continue;
      }
      if (patch.offset >= 0 && !(value = PyList_GetItem(value, patch.offset))) throw pybind11::error_already_set();
      if (patch.kind == kFloat32) write(float(PyFloat_AsDouble(value)));
      if (patch.kind == kFloat64) write(PyFloat_AsDouble(value));
      if (patch.kind == kInt32) write(int32_t(PyLong_AsLong(value)));
      if (patch.kind == kInt64) write(PyLong_AsUnsignedLongLongMask(value));
      if (PyErr_Occurred()) throw pybind11::error_already_set();
    }
    return misaligned_slots;
  }

 private:
  static constexpr size_t kMaxSlots = 32;

  struct Patch {
    size_t field_offset;
    Kind kind;
    size_t slot;
    int64_t offset;  // bytes for a pointer; for a scalar, its index in a list, or -1
  };
  std::vector<Patch> patches_;
};

}  // namespace fastdenoise
