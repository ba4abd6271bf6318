#!/usr/bin/env bash
# Tests and benchmarks on a GPU host, with no network. The most valuable steps come first, and each appends to
# OUTPUT_DIRECTORY/report.txt as it runs, so a run that is cut short keeps its results.
#
#   [WHEEL=FILE] benchmarks/gpu/report.sh [OUTPUT_DIRECTORY [STEP...]]
#
# Steps: install op_tests bench resnet training_tests sanitizer avx512
#
# The host's own Python must have torch, torchvision, Triton, typer, rich, safetensors, scikit-image, and pytest with
# xdist, hypothesis and scipy; and, without WHEEL, setuptools, pybind11 and ninja. Nothing is installed into it.
set -uo pipefail
output_directory=$(realpath -m "${1:-gpu-report}")
wheel=${WHEEL:+$(realpath "$WHEEL")}
steps=("${@:2}")
[ $# -gt 1 ] || steps=(install op_tests bench resnet training_tests sanitizer avx512)
cd "$(dirname "$0")/../.."
mkdir -p "$output_directory" build
site=$PWD/build/gpu-site
export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 COLUMNS=120
# Whole processes run in parallel here, so each keeps to one core.
export OMP_NUM_THREADS=1 TORCHINDUCTOR_COMPILE_THREADS=1
# The tests of image files need the images extra and no GPU.
pytest=(python3 -m pytest --ignore tests/images -q --tb=short -p no:cacheprovider -W ignore)
parallel=(-n auto --maxprocesses 16 --dist worksteal)
training_tests=(tests/devices tests/test_examples.py)

run_install() {
    FASTDENOISE_CUDA_ARCHS=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader | tr -d . | sort -nu) \
        python3 -m pip install -q --no-index --no-deps --no-build-isolation --ignore-requires-python \
        --upgrade --target "$site" "${wheel:-.}" && python3 -m fastdenoise info
}

run_op_tests() {
    "${pytest[@]}" "${parallel[@]}" -m "gpu and not slow" "${training_tests[@]/#/--ignore=}"
}

run_bench() {
    python3 -m benchmarks.gpu.bench "$output_directory/gpu.json"
}

run_resnet() {
    python3 -m benchmarks.speed.norm_resnet --device cuda --bfloat16 --batch 32 --batch 256 --no-compiled --seconds 1
}

run_training_tests() {
    "${pytest[@]}" "${parallel[@]}" -m gpu "${training_tests[@]}" && python3 examples/train_denoiser.py
}

run_sanitizer() {
    local status=0 jobs=()
    # Without torch's allocator each tensor is an allocation of its own, so an overrun cannot hide.
    for family in tests/*/test_gpu.py; do
        PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
            "${pytest[@]}" -m "gpu and sanitize" "$(dirname "$family")" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do wait "$job" || status=1; done
    return $status
}

# Hosts with GPUs tend to have AVX-512, which many CI machines lack.
run_avx512() {
    "${pytest[@]}" "${parallel[@]}" -m "not slow" -k avx512
}

for step in "${steps[@]}"; do
    start=$SECONDS outcome=passed
    echo "== $step"
    "run_$step" 2>&1 || outcome=FAILED
    echo "== $step $outcome in $((SECONDS - start)) s"
done | tee "$output_directory/report.txt"
! grep -q '^== .* FAILED in' "$output_directory/report.txt"
