"""The driver API, as a native launcher finds it with dlopen and dlsym."""

import ctypes
import struct
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_char_p, c_size_t, c_void_p

import pytest
import torch

FILL_PTX = b"""
.visible .entry fill(.param .u32 fill_param_0, .param .u64 .ptr .global .align 1 fill_param_1)
.reqntid 32
{
    ld.param.b32 %r1, [fill_param_0];
    ld.param.b64 %rd1, [fill_param_1];
    mov.u32 %r2, %tid.x;
    mad.wide.u32 %rd2, %r2, 4, %rd1;
    st.global.b32 [%rd2], %r1;
    ret;
}
"""
STORE_CONSTANT_PTX = b"""
.const .align 4 .b8 table[8] = {0, 0, 0, 0, 2, 1};
.visible .entry store_constant(.param .align 8 .b8 job[16])
{
    ld.param.s32 %r1, [job];
    ld.param.u64 %rd1, [job+8];
    ld.const.u32 %r2, [table+4];
    mad.wide.s32 %rd2, %r1, 4, %rd1;
    st.global.u32 [%rd2], %r2;
    ret;
}
"""


@pytest.fixture
def cuda(driver):
    """The library, with the primary context current."""
    library, context = ctypes.CDLL("libcuda.so.1"), c_void_p()
    assert library._handle == driver._handle
    assert library.cuDevicePrimaryCtxRetain(byref(context), 0) == library.cuCtxPushCurrent_v2(context) == 0
    yield library
    assert library.cuCtxPopCurrent_v2(None) == 0


@pytest.fixture
def fill_kernel(cuda):
    module, function = c_void_p(), c_void_p()
    assert cuda.cuModuleLoadData(byref(module), FILL_PTX) == 0
    assert cuda.cuModuleGetFunction(byref(function), module, b"fill") == 0
    yield function
    cuda.cuModuleUnload(module)


def get_error_message(cuda, status):
    assert status != 0
    cuda.cuGetErrorString(status, byref(message := c_char_p()))
    return message.value.decode()


def get_current_context(cuda):
    context = c_void_p()
    assert cuda.cuCtxGetCurrent(byref(context)) == 0
    return context.value


def launch_fill(cuda, kernel, value, target, thread_count=32):
    arguments = ctypes.c_int(value), c_void_p(target.data_ptr())
    parameters = (c_void_p * 2)(*map(ctypes.addressof, arguments))
    return cuda.cuLaunchKernel(kernel, 1, 1, 1, thread_count, 1, 1, 0, None, parameters, None)


def test_launch_with_parameter_pointers(cuda, fill_kernel):
    target = torch.zeros(33, dtype=torch.int32)
    assert launch_fill(cuda, fill_kernel, 7, target) == 0
    assert target.tolist() == [7] * 32 + [0]
    assert "invalid block size 64" in get_error_message(cuda, launch_fill(cuda, fill_kernel, 7, target, 64))


def test_extended_launch_with_a_parameter_buffer(cuda, fill_kernel):
    target = torch.zeros(32, dtype=torch.int32)
    buffer, size = ctypes.create_string_buffer(struct.pack("iP", 9, target.data_ptr())), c_size_t(16)
    extra = (c_void_p * 5)(1, ctypes.addressof(buffer), 2, ctypes.addressof(size), 0)
    config = struct.pack("7IPPI", 1, 1, 1, 32, 1, 1, 0, 0, 0, 0)
    assert cuda.cuLaunchKernelEx(config, fill_kernel, None, extra) == 0
    assert target.tolist() == [9] * 32


def test_parameter_info(cuda, fill_kernel):
    offset, size, layout = c_size_t(), c_size_t(), []
    while cuda.cuFuncGetParamInfo(fill_kernel, c_size_t(len(layout)), byref(offset), byref(size)) == 0:
        layout.append((offset.value, size.value))
    assert layout == [(0, 4), (8, 8)]


def test_a_new_thread_needs_a_current_context(cuda, fill_kernel):
    context, target = get_current_context(cuda), torch.zeros(32, dtype=torch.int32)

    def launch_in_thread():
        assert "no current context" in get_error_message(cuda, launch_fill(cuda, fill_kernel, 1, target))
        assert cuda.cuCtxPushCurrent_v2(c_void_p(context)) == launch_fill(cuda, fill_kernel, 2, target) == 0
        assert cuda.cuCtxPopCurrent_v2(byref(popped := c_void_p())) == 0
        assert (popped.value, get_current_context(cuda)) == (context, None)
        assert cuda.cuCtxSetCurrent(popped) == 0
        assert get_current_context(cuda) == context

    with ThreadPoolExecutor(1) as pool:
        pool.submit(launch_in_thread).result()
    assert target.tolist() == [2] * 32


def test_memset_is_checked_against_the_allocation(cuda):
    target = torch.zeros(8, dtype=torch.int32)
    address = c_void_p(target[5:].data_ptr())
    assert cuda.cuMemsetD32Async(address, 3, c_size_t(3), None) == 0
    assert target.tolist() == [0] * 5 + [3] * 3
    assert "out-of-bounds" in get_error_message(cuda, cuda.cuMemsetD32Async(address, 3, c_size_t(4), None))


@pytest.mark.parametrize(("pointer_index", "index"), [(0, 7), (11, -4), (0, 8), (11, -3), (0, -1)])
def test_a_pointer_in_a_struct_is_checked_against_its_allocation(cuda, pointer_index, index):
    module, kernel, target = c_void_p(), c_void_p(), torch.zeros(8, dtype=torch.int32)
    assert cuda.cuModuleLoadData(byref(module), STORE_CONSTANT_PTX) == 0
    assert cuda.cuModuleGetFunction(byref(kernel), module, b"store_constant") == 0
    job = ctypes.create_string_buffer(struct.pack("iP", index, target.data_ptr() + 4 * pointer_index))
    status = cuda.cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, None, (c_void_p * 1)(ctypes.addressof(job)), None)
    cuda.cuModuleUnload(module)
    if pointer_index + index == 7:
        assert (status, target.tolist()) == (0, [0] * 7 + [258])
    else:
        assert "out-of-bounds" in get_error_message(cuda, status)
