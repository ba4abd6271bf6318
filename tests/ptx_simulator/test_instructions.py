"""Simulated instructions give torch's results."""

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


@triton.jit
def softmax_kernel(source, target, column_count, BLOCK: tl.constexpr):
    gdc_wait()
    columns = tl.arange(0, BLOCK)
    offsets = tl.program_id(0) * column_count + columns
    values = tl.load(source + offsets, columns < column_count, float("-inf")).to(tl.float32)
    powers = tl.exp(values - tl.max(values, 0))
    gdc_launch_dependents()
    tl.store(target + offsets, powers / tl.sum(powers, 0), columns < column_count)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("column_count", [700, 1024])
def test_softmax(dtype, column_count):
    x = torch.randn(5, column_count).to(dtype)
    softmax_kernel[(5,)](x, y := torch.empty_like(x), column_count, 1024, launch_pdl=True)
    torch.testing.assert_close(y, x.float().softmax(1).to(dtype))


@triton.jit
def atomics_kernel(source, results, previous, ORDER: tl.constexpr):
    offsets = tl.program_id(0) * 128 + tl.arange(0, 128)
    values = tl.load(source + offsets, volatile=True)
    tl.atomic_add(results + offsets % 4, values, sem=ORDER)
    tl.atomic_max(results + 4 + offsets % 4, values, sem=ORDER)
    tl.atomic_min(results + 8 + offsets % 4, values, sem=ORDER)
    tl.store(previous + offsets, tl.atomic_xchg(results + 12 + offsets * 0, values, sem=ORDER))


@pytest.mark.parametrize("order", ["relaxed", "acq_rel"])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_integer_atomics(dtype, order):
    source = torch.randint(-1000, 1000, (96, 4), dtype=dtype) * (torch.iinfo(dtype).max >> 20)
    results, previous = torch.zeros(13, dtype=dtype), torch.empty(384, dtype=dtype)
    atomics_kernel[(3,)](source, results, previous, order)
    assert results[:12].view(3, 4).tolist() == [
        source.sum(0).tolist(),
        source.amax(0).tolist(),
        source.amin(0).tolist(),
    ]
    assert sorted([*previous.tolist(), results[12].item()]) == sorted([0, *source.flatten().tolist()])


@triton.jit
def gather_scan_histogram_kernel(source, indices, gathered, sums, counts, BLOCK: tl.constexpr, BIN_COUNT: tl.constexpr):
    offsets = tl.arange(0, BLOCK)
    values, positions = tl.load(source + offsets), tl.load(indices + offsets)
    tl.store(gathered + offsets, tl.gather(values, positions, 0))
    tl.store(sums + offsets, tl.cumsum(positions, 0))
    tl.store(counts + tl.arange(0, BIN_COUNT), tl.histogram(positions % BIN_COUNT, BIN_COUNT, offsets % 3 > 0))


@pytest.mark.parametrize(("size", "bin_count", "warp_count"), [(32, 8, 1), (1024, 256, 4), (2048, 2048, 8)])
def test_gather_scan_and_histogram(size, bin_count, warp_count):
    source, indices = torch.randn(size).bfloat16(), torch.randint(size, (size,), dtype=torch.int32)
    gathered, sums, counts = torch.empty_like(source), torch.empty_like(indices), indices.new_empty(bin_count)
    gather_scan_histogram_kernel[(1,)](source, indices, gathered, sums, counts, size, bin_count, num_warps=warp_count)
    assert torch.equal(gathered, source[indices])
    assert torch.equal(sums, indices.cumsum(0))
    assert torch.equal(counts, (indices % bin_count)[torch.arange(size) % 3 > 0].bincount(minlength=bin_count))


@triton.jit
def assembly_kernel(source, target, ASSEMBLY: tl.constexpr):
    offsets = tl.arange(0, 128)
    values = tl.load(source + offsets)
    tl.store(target + offsets, tl.inline_asm_elementwise(ASSEMBLY, "=r,r", [values], values.dtype, True, 1))


@pytest.mark.parametrize(
    ("opcode", "function"),
    [("ex2", torch.exp2), ("lg2", torch.log2), ("rcp", torch.reciprocal), ("sin", torch.sin), ("cos", torch.cos)],
)
def test_approximate_functions(opcode, function):
    x = 0.1 + 3 * torch.rand(128)
    assembly_kernel[(1,)](x, y := torch.empty_like(x), f"{opcode}.approx.ftz.f32 $0, $1;")
    torch.testing.assert_close(y, function(x))


@pytest.mark.parametrize(
    ("assembly", "function"),
    [
        ("prmt.b32 $0, $1, 0, 0x0123;", lambda word: int.from_bytes(word.to_bytes(4), "little")),
        ("prmt.b32 $0, $1, 0, 0x4480;", lambda word: word & 0xFF | (0xFF00 if word & 0x80 else 0)),
        ("brev.b32 $0, $1;", lambda word: int(f"{word:032b}"[::-1], 2)),
        ("bfind.u32 $0, $1;", lambda word: word.bit_length() - 1),
        ("lop3.b32 $0, $1, 0xff00, 0x1234, 0x6a;", lambda word: word & 0xFF00 ^ 0x1234),
        ("mul.hi.u32 $0, $1, 0xd2511f53;", lambda word: word * 0xD2511F53 >> 32),
    ],
    ids=["reverse-bytes", "replicate-sign", "brev", "bfind", "lop3", "mul.hi"],
)
def test_bit_instructions(assembly, function):
    words = torch.randint(1, 2**32, (128,)).to(torch.uint32)
    assembly_kernel[(1,)](words, results := torch.empty_like(words), assembly)
    assert results.tolist() == [function(word) for word in words.tolist()]


def test_an_unknown_instruction_is_named():
    with pytest.raises(RuntimeError, match=r"unsupported PTX: .* sad\.u32"):
        assembly_kernel[(1,)](torch.ones(128), torch.ones(128), "sad.u32 $0, $1, 1, 2;")


@triton.jit
def half_arithmetic_kernel(source, rounded, results):
    offsets = tl.arange(0, 1024)
    values = tl.load(source + offsets).to(rounded.dtype.element_ty)
    tl.store(rounded + offsets, values)
    tl.store(results + offsets, tl.where(values > 0.5, values * values, -values).to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_packed_half_conversion_and_arithmetic(dtype):
    x = torch.randn(1024)
    x[:6] = torch.tensor([torch.inf, torch.nan, 1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-11, 1e-7])  # ties and a subnormal
    half_arithmetic_kernel[(1,)](x, rounded := torch.empty(1024, dtype=dtype), results := torch.empty(1024))
    expected = x.to(dtype), torch.where(rounded > 0.5, rounded * rounded, -rounded).float()
    torch.testing.assert_close((rounded, results), expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def sine_kernel(source, target):
    offsets = tl.arange(0, 128)
    tl.store(target + offsets, libdevice.sin(tl.load(source + offsets)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_sine_of_large_arguments_uses_local_memory_and_calls(dtype):
    x = torch.logspace(0, 30, 128, dtype=dtype)
    compiled = sine_kernel[(1,)](x, y := torch.empty_like(x))
    assert "st.local" in compiled.asm["ptx"]
    assert dtype == torch.float32 or "call.uni" in compiled.asm["ptx"]
    torch.testing.assert_close(y, x.sin(), rtol=4 * torch.finfo(dtype).eps, atol=0)
