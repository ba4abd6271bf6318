// Launches a recorded sequence of GPU kernels in one call. The driver is found with dlopen, so this needs no nvcc.
#include <dlfcn.h>
#include <pybind11/stl.h>

#include <array>
#include <stdexcept>
#include <string>
#include <vector>

#include "common/patches.h"
#include "noise/core/philox.h"

namespace fastdenoise::launch {
namespace {

namespace py = pybind11;

class Driver {
 public:
  static const Driver& get_instance() {
    static const Driver driver;
    return driver;
  }

  void check(int status) const {
    if (status == 0) return;
    const char* message = nullptr;
    get_error_string(status, &message);
    throw std::runtime_error("CUDA error " + std::to_string(status) + ": " + (message ? message : "unknown"));
  }

  int (*launch_kernel)(void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**,
                       void**);
  int (*get_parameter_info)(void*, size_t, size_t*, size_t*);
  int (*get_context)(void**);
  int (*push_context)(void*);
  int (*pop_context)(void**);
  int (*get_error_string)(int, const char**);

 private:
  Driver() {
    void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
    const auto load = [&]<class Function>(Function& function, const char* name) {
      function = library ? reinterpret_cast<Function>(dlsym(library, name)) : nullptr;
      if (!function) throw std::runtime_error(std::string("libcuda.so.1 is missing or has no ") + name);
    };
    load(launch_kernel, "cuLaunchKernel");
    load(get_parameter_info, "cuFuncGetParamInfo");
    load(get_context, "cuCtxGetCurrent");
    load(push_context, "cuCtxPushCurrent_v2");
    load(pop_context, "cuCtxPopCurrent_v2");
    load(get_error_string, "cuGetErrorString");
  }
};

// Autograd's threads may have no current context, or that of another device.
class ContextGuard {
 public:
  ContextGuard(const Driver& driver, void* context) : driver_(driver) {
    void* current = nullptr;
    driver.check(driver.get_context(&current));
    if ((is_pushed_ = current != context)) driver.check(driver.push_context(context));
  }
  ~ContextGuard() {
    void* popped;
    if (is_pushed_) driver_.pop_context(&popped);
  }

 private:
  const Driver& driver_;
  bool is_pushed_ = false;
};

class LaunchSequence {
 public:
  // Records the calling thread's context, in which the kernels were loaded.
  LaunchSequence(py::handle stream, uint64_t misaligned_slots) : misaligned_slots_(misaligned_slots) {
    driver_.check(driver_.get_context(&context_));
    if (!context_) throw std::runtime_error("the calling thread has no current CUDA context");
    add_parameter("q", stream);
  }

  // Each parameter is a format character of Python's struct module, and a number or a spec.
  void add_kernel(uintptr_t function, std::array<unsigned, 3> grid, unsigned thread_count, unsigned shared_bytes,
                  const std::vector<std::pair<std::string, py::object>>& parameters) {
    const Kernel kernel{reinterpret_cast<void*>(function), grid, thread_count, shared_bytes, parameters_.size()};
    size_t index = 0, offset = 0, size = 0;
    for (const auto& [format, value] : parameters) {
      driver_.check(driver_.get_parameter_info(kernel.function, index++, &offset, &size));
      if (add_parameter(format, value) != size) {
        throw std::runtime_error("parameter " + std::to_string(index - 1) + " has " + std::to_string(size) +
                                 " bytes, which does not match the format " + format);
      }
    }
    if (driver_.get_parameter_info(kernel.function, index, &offset, &size) == 0) {
      throw std::runtime_error("the kernel has more than the " + std::to_string(index) + " recorded parameters");
    }
    kernels_.push_back(kernel);
  }

  // Returns false, and launches nothing, if the kernels were compiled for another alignment of the tensors.
  bool launch(const py::tuple& values) const {
    uint64_t parameters[kMaxParameters];
    void* pointers[kMaxParameters];
    for (size_t index = 0; index < parameters_.size(); ++index) {
      parameters[index] = parameters_[index];
      pointers[index] = parameters + index;
    }
    if (patches_.apply(values, parameters) != misaligned_slots_) return false;
    void* const stream = reinterpret_cast<void*>(parameters[0]);
    const py::gil_scoped_release unlocked;  // a launch blocks while the device's queue is full
    const ContextGuard guard(driver_, context_);
    for (const Kernel& kernel : kernels_) {
      const auto [x, y, z] = kernel.grid;
      driver_.check(driver_.launch_kernel(kernel.function, x, y, z, kernel.thread_count, 1, 1, kernel.shared_bytes,
                                          stream, pointers + kernel.first_parameter, nullptr));
    }
    return true;
  }

 private:
  static constexpr size_t kMaxParameters = 512;

  struct Kernel {
    void* function;
    std::array<unsigned, 3> grid;
    unsigned thread_count, shared_bytes;
    size_t first_parameter;
  };

  // Returns the parameter's size in bytes. Each takes the low bytes of one 64-bit word.
  size_t add_parameter(const std::string& format, py::handle value) {
    const size_t index = std::string("Pfdiq").find(format);  // in the order of Patches::Kind
    if (index == std::string::npos) throw std::runtime_error("unsupported parameter format " + format);
    if (parameters_.size() == kMaxParameters) throw std::runtime_error("the sequence has too many parameters");
    const auto kind = Patches::Kind(index);
    uint64_t& word = parameters_.emplace_back();
    const auto write = [&](auto number) { std::memcpy(&word, &number, sizeof number); };
    if (is_spec(value)) {
      patches_.add((parameters_.size() - 1) * sizeof word, kind, value);
    } else if (kind == Patches::kFloat32) {
      write(value.cast<float>());
    } else if (kind == Patches::kFloat64) {
      write(value.cast<double>());
    } else {
      write(value.cast<int64_t>());
    }
    return kind == Patches::kFloat32 || kind == Patches::kInt32 ? 4 : 8;
  }

  const Driver& driver_ = Driver::get_instance();
  void* context_ = nullptr;
  uint64_t misaligned_slots_;
  std::vector<uint64_t> parameters_;  // the stream, then each kernel's
  std::vector<Kernel> kernels_;
  Patches patches_;
};

struct HostLanes {
  using Wide = uint32_t;
  static noise::Product<Wide> multiply(Wide word, uint32_t factor) {
    return {Wide(uint64_t{word} * factor >> 32), word * factor};
  }
};

// The first 64 bits that a CUDA generator with this seed gives at this offset, which counts 32-bit words.
uint64_t compute_random_bits(uint64_t seed, uint64_t offset) {
  noise::Block<HostLanes> blocks[] = {noise::make_counter<HostLanes>(offset / 4, 0, 0)};
  noise::philox(blocks, seed);
  return uint64_t{blocks[0].words[0]} << 32 | blocks[0].words[1];
}

}  // namespace
}  // namespace fastdenoise::launch

PYBIND11_MODULE(kernels, module) {
  using namespace fastdenoise::launch;
  pybind11::class_<LaunchSequence>(module, "LaunchSequence", pybind11::module_local())
      .def(pybind11::init<pybind11::handle, uint64_t>())
      .def("add_kernel", &LaunchSequence::add_kernel)
      .def("launch", &LaunchSequence::launch);
  module.def("compute_random_bits", compute_random_bits);
}
