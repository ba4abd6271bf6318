// Gives a module the entry point that Python looks for, such as PyInit_norm_avx2. setup.py compiles this for each
// module, so that the bindings, which are slow to compile, serve every instruction set.

#if defined(_WIN32)
#define FD_EXPORT __declspec(dllexport)
#else
#define FD_EXPORT __attribute__((visibility("default")))
#endif

extern "C" {
void* PyInit_kernels();
FD_EXPORT void* FD_ENTRY_POINT() { return PyInit_kernels(); }
}
