"""Builds the native kernels with ninja. Needs neither torch, nor its headers, nor OpenMP. See docs/install.md.

Each op family in csrc/ becomes one module per instruction set, such as `_native.norm_avx2`. Separate
modules keep the linker from handing an AVX-512 copy of an inline function to an older CPU.
"""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import ninja
import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")
ENTRY_POINT, PYTHON_MODULE = CSRC / "common" / "entry_point.cpp", CSRC / "common" / "module.cpp"
PYTHON_HEADERS = Path(sysconfig.get_path("include"))
PLATFORM = sysconfig.get_platform()
WINDOWS, MACOS = PLATFORM.startswith("win"), PLATFORM.startswith("macosx")

CXX = shlex.split(os.environ.get("CXX") or "c++")
COMMON_FLAGS = ["-std=c++20", f"-I{CSRC.resolve()}"]
CXX_FLAGS = ["-fPIC", "-fvisibility=hidden", "-fopenmp-simd", "-fno-math-errno", "-Wall", "-Wextra", "-Wno-psabi"]
LINK_FLAGS = ["-shared"]
USER_FLAGS = shlex.split(os.environ.get("CXXFLAGS", ""))
INSTRUCTION_SETS: dict[str, list[str]] = {"baseline": []}
TOOLCHAIN_HELP = (
    "The kernels need GCC 12 or newer, or Clang, and Python's headers: `apt install g++ python3-dev`, or "
    "`dnf install gcc-c++ python3-devel`. CXX names another compiler."
)
if WINDOWS:
    # MSVC has no vector types, and GCC misaligns them on Windows' stack. Zig is a Clang that pip can install, with a
    # C++ library that it links statically. It has its own names for CPUs, and takes -mtune for -march.
    CXX = [sys.executable, "-m", "ziglang", "c++", "-target", "x86_64-windows-gnu"]
    LINK_FLAGS += ["-s", str(Path(sys.base_prefix, "libs", f"python{sysconfig.get_config_var('VERSION')}.lib"))]
    INSTRUCTION_SETS["avx2"] = ["-march=x86_64_v3"]
    INSTRUCTION_SETS["avx512"] = ["-march=x86_64_v4", "-mprefer-vector-width=512"]
    TOOLCHAIN_HELP = "The kernels need Python's headers and the ziglang package: `pip install ziglang`."
elif MACOS:
    LINK_FLAGS += ["-undefined", "dynamic_lookup"]  # the interpreter supplies Python's symbols
    TOOLCHAIN_HELP = "The kernels need Apple's command line tools: `xcode-select --install`."
elif PLATFORM.endswith("x86_64"):
    # Generic tuning splits unaligned 32-byte accesses and never emits gathers.
    INSTRUCTION_SETS["avx2"] = ["-march=x86-64-v3", "-mtune=skylake"]
    INSTRUCTION_SETS["avx512"] = ["-march=x86-64-v4", "-mtune=icelake-server", "-mprefer-vector-width=512"]

if only_variant := os.environ.get("FASTDENOISE_BUILD_ISA"):  # for .ci/sanitize; such a build runs on no other CPU
    INSTRUCTION_SETS = {only_variant: INSTRUCTION_SETS[only_variant]}

# A cubin also serves the later minor versions of its architecture; newer GPUs compile the PTX.
CUDA_ARCHITECTURES = os.environ.get("FASTDENOISE_CUDA_ARCHS", "75 80 90 100").split()
NVCC = shutil.which("nvcc") if CUDA_ARCHITECTURES and PLATFORM.startswith("linux") else None


class NativeModule(Extension):
    """One op family, compiled for one instruction set or for CUDA."""

    def __init__(self, directory: Path, family: str, variant: str) -> None:
        sources = sorted(path.as_posix() for path in directory.iterdir() if path.suffix in (".cpp", ".cu"))
        if family != "launch":  # which defines its own module
            sources.append(PYTHON_MODULE.as_posix())
        super().__init__(f"fastdenoise._native.{family}_{variant}", sources, optional=variant == "cuda")
        self.variant = variant


def find_native_modules() -> list[NativeModule]:
    if os.environ.get("FASTDENOISE_SKIP_CPP") == "1":
        return []
    modules = []
    for bindings in sorted(CSRC.glob("*/bindings.cpp")):
        directory = bindings.parent
        if directory.name != "launch":
            modules += [NativeModule(directory, directory.name, variant) for variant in INSTRUCTION_SETS]
        elif PLATFORM.startswith("linux"):  # host code for NVIDIA's driver, with no SIMD
            modules.append(NativeModule(directory, directory.name, "baseline"))
        if NVCC and (directory / "cuda").is_dir():
            modules.append(NativeModule(directory / "cuda", directory.name, "cuda"))
    return modules


def create_cxx_command(*flags: str) -> list[str]:
    return [*CXX, *COMMON_FLAGS, *CXX_FLAGS, *flags, *USER_FLAGS]


def create_cuda_command() -> list[str]:
    targets = [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in CUDA_ARCHITECTURES]
    targets.append("-gencode=arch=compute_{0},code=compute_{0}".format(CUDA_ARCHITECTURES[-1]))
    host = "-Xcompiler=-fPIC,-fvisibility=hidden"
    return [str(NVCC), *COMMON_FLAGS, "-O3", "--expt-relaxed-constexpr", "--threads=0", host, *targets]


def list_objects(module: NativeModule) -> dict[str, tuple[Path, list[str]]]:
    """Each object file's source and compiler command. The bindings are shared by the instruction sets."""
    name = module.name.rpartition(".")[2]
    objects = {f"{name}.o": (ENTRY_POINT, create_cxx_command("-O2", f"-DFD_ENTRY_POINT=PyInit_{name}"))}
    for source in map(Path, module.sources):
        if source.name in ("bindings.cpp", PYTHON_MODULE.name):
            command = create_cxx_command("-O2", "-isystem", pybind11.get_include(), "-isystem", str(PYTHON_HEADERS))
            objects[f"{source}.o"] = source, command
        else:
            command = (
                create_cuda_command()
                if source.suffix == ".cu"
                else create_cxx_command("-O3", *INSTRUCTION_SETS[module.variant])
            )
            objects[f"{source}.{module.variant}.o"] = source, command
    return objects


def create_link_command(module: NativeModule) -> list[str]:
    if module.variant == "cuda":
        return [str(NVCC), "-shared", "--cudart=static"]
    # Before glibc 2.34, dlopen is in a library of its own.
    libraries = ["-Wl,--no-as-needed", "-ldl"] if module.name.endswith("launch_baseline") else []
    return [*CXX, *LINK_FLAGS, *libraries, *USER_FLAGS]


def create_ninja_variables(command: list[str]) -> dict[str, str]:
    return {"tool": ninja.escape(subprocess.list2cmdline(command) if WINDOWS else shlex.join(command))}


def exit_with_error(cause: str) -> None:
    sys.exit(
        f"fastdenoise: {cause}. {TOOLCHAIN_HELP}\n"
        "To install without them, with Triton on a GPU and slow, plain PyTorch on the CPU, set FASTDENOISE_SKIP_CPP=1."
    )


class NinjaBuild(build_ext):
    def run(self) -> None:
        if self.extensions and not shutil.which(CXX[0]):
            exit_with_error(f"there is no C++ compiler called {CXX[0]!r}")
        if self.extensions and not (PYTHON_HEADERS / "Python.h").exists():
            exit_with_error(f"there is no Python.h in {PYTHON_HEADERS}")
        super().run()

    def build_extensions(self) -> None:
        directory = Path(self.build_temp).resolve()
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / "build.ninja").open("w", encoding="utf-8") as file:
            self.write_rules(ninja.Writer(file, width=sys.maxsize))
        # What an earlier build left must neither reach the wheel nor pass for a success.
        for library in self.get_library_path(self.extensions[0]).parent.glob(self.get_ext_filename("*")):
            library.unlink()
        jobs = ["-j", os.environ["MAX_JOBS"]] if os.environ.get("MAX_JOBS") else []
        # An nvcc that is too old, or that rejects the host compiler, must not stop the install: Triton serves then.
        subprocess.run([os.path.join(ninja.BIN_DIR, "ninja"), "-C", directory, "-k", "0", *jobs])
        if not all(module.optional or self.get_library_path(module).exists() for module in self.extensions):
            exit_with_error("the C++ compiler failed, as shown above")

    def get_library_path(self, module: NativeModule) -> Path:
        return Path(self.get_ext_fullpath(module.name)).resolve()

    def write_rules(self, rules: ninja.Writer) -> None:
        rules.rule("compile", "$tool -MD -MF $out.d -c $in -o $out", "compile $out", "$out.d", deps="gcc")
        rules.rule("link", "$tool $in -o $out", "link $out")
        objects: dict[str, tuple[Path, list[str]]] = {}
        for module in self.extensions:
            objects |= (own := list_objects(module))
            rules.build(
                str(self.get_library_path(module)),
                "link",
                list(own),
                variables=create_ninja_variables(create_link_command(module)),
            )
        for name, (source, command) in objects.items():
            rules.build(name, "compile", str(source.resolve()), variables=create_ninja_variables(command))


setup(
    # Triton ships a top-level package called triton_kernels, so ours installs inside fastdenoise.
    packages=[
        *find_packages(include=["fastdenoise*"]),
        *(f"fastdenoise.{name}" for name in find_packages(include=["triton_kernels*"])),
    ],
    package_dir={"fastdenoise": "fastdenoise", "fastdenoise.triton_kernels": "triton_kernels"},
    package_data={"fastdenoise": ["py.typed", "images/report.html", "models/*.safetensors"]},
    include_package_data=False,
    ext_modules=find_native_modules(),
    cmdclass={"build_ext": NinjaBuild},
)
