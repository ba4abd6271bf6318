// What the stand-in CUDA runtime needs of the stand-in driver.
#pragma once

struct Kernel;
struct LoadedModule;

#pragma GCC visibility push(default)
extern "C" {

int cuDevicePrimaryCtxRetain(void** context, int device);
int cuCtxSetCurrent(void* context);
int cuModuleLoadData(LoadedModule** module, const char* ptx);
int cuModuleGetFunction(Kernel** function, LoadedModule* module, const char* name);
int cuLaunchKernel(Kernel* kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared_bytes, void* stream, void** parameters,
                   void** extra);
// Describes this thread's last error, whatever `status` is.
int cuGetErrorString(int status, const char** text);
}
#pragma GCC visibility pop
