// The Python module of every op family. It is compiled once and named `kernels`; entry_point.cpp renames it.
#include <pybind11/pybind11.h>

#include <algorithm>
#include <cstring>

#include "common/binding.h"
#include "common/parallel.h"
#include "common/patches.h"

namespace fastdenoise {
namespace {

namespace py = pybind11;

std::string format(py::handle value) { return py::str(value); }

Patches::Kind get_patch_kind(Field::Kind kind) {
  if (kind == Field::kBool) throw py::type_error("a bool field cannot take a spec");
  if (kind == Field::kPointer) return Patches::kPointer;
  if (kind == Field::kFloat64) return Patches::kFloat64;
  return kind == Field::kInt32 ? Patches::kInt32 : Patches::kInt64;
}

// A kernel's filled argument struct, with a patch for each field that was given a spec.
class PlannedCall {
 public:
  PlannedCall(const Kernel& kernel, py::handle fields) : run_(kernel.run), bytes_(kernel.argument_bytes) {
    parse(fields, kernel.arguments);
  }

  // Patches a copy of the struct, so that several threads can call at once, and runs without the GIL.
  bool operator()(const py::tuple& values) const {
    alignas(std::max_align_t) unsigned char arguments[Kernel::kMaxArgumentBytes];
    std::memcpy(arguments, bytes_.data(), bytes_.size());
    patches_.apply(values, arguments);
    const py::gil_scoped_release unlocked;
    return run_(arguments);
  }

 private:
  void parse(py::handle value, const Field& field) {
    const auto write = [&](auto number) { std::memcpy(bytes_.data() + field.offset, &number, sizeof number); };
    if (field.kind == Field::kStruct) {
      parse_struct(value, field);
    } else if (field.kind == Field::kArray) {
      const auto items = value.cast<py::sequence>();
      if (items.size() != field.members.size()) {
        throw py::type_error("expected " + std::to_string(field.members.size()) + " items, got " + format(value));
      }
      for (size_t index = 0; index < items.size(); ++index) parse(py::object(items[index]), field.members[index]);
    } else if (field.kind == Field::kEnum) {
      const auto found = std::find(field.variants.begin(), field.variants.end(), format(value));
      if (found == field.variants.end()) throw py::value_error("the kernel has no variant " + format(value));
      write(int(found - field.variants.begin()));
    } else if (is_spec(value)) {
      patches_.add(field.offset, get_patch_kind(field.kind), value);
    } else {
      if (field.kind == Field::kBool) write(value.cast<bool>());
      if (field.kind == Field::kInt32) write(value.cast<int32_t>());
      if (field.kind == Field::kInt64) write(value.cast<int64_t>());
      if (field.kind == Field::kUInt64) write(value.cast<uint64_t>());
      if (field.kind == Field::kFloat64) write(value.cast<double>());
      if (field.kind == Field::kPointer && !value.is_none()) {
        throw py::type_error("expected a TensorSpec or None, got " + format(value));
      }
    }
  }

  // From a dict with exactly the struct's fields, or from an object's attributes.
  void parse_struct(py::handle value, const Field& field) {
    const bool is_dict = PyDict_Check(value.ptr());
    std::string_view names = field.member_names;
    if (is_dict && py::len(value) != field.members.size()) {
      throw py::type_error("expected the fields " + std::string(names) + ", got " + format(value));
    }
    for (const Field& member : field.members) {
      const size_t length = std::min(names.find(','), names.size());
      const py::str name(names.data(), length);
      names.remove_prefix(std::min(names.find_first_not_of(", ", length), names.size()));
      parse(is_dict ? py::object(value[name]) : py::object(value.attr(name)), member);
    }
  }

  bool (*run_)(const void*);
  std::vector<unsigned char> bytes_;
  Patches patches_;
};

}  // namespace
}  // namespace fastdenoise

// module.KERNEL(**fields) returns launch(values).
PYBIND11_MODULE(kernels, module) {
  using namespace fastdenoise;
  const Family family = describe_family();
  for (const Kernel& kernel : family.kernels) {
    module.def(kernel.name,
               [kernel](const py::kwargs& fields) { return py::cpp_function(PlannedCall(kernel, fields)); });
  }
  module.def("use_thread_pool", [](uintptr_t address) { thread_pool = reinterpret_cast<ThreadPool>(address); });
  if (family.get_unavailability_reason) module.def("get_unavailability_reason", family.get_unavailability_reason);
}
