#!/usr/bin/env bash
# tools/aarch64_cuda.sh FOLDER   Makes FOLDER/nvidia/cu13 a CUDA toolkit that runs here and compiles for a DGX Spark.
#
# The compiler and the runtime are NVIDIA's own packages on PyPI: the first for this machine, the second for aarch64.
set -euo pipefail
folder=$(realpath -m "$1")
toolkit=$folder/nvidia/cu13
packages=(nvidia-cuda-nvcc==13.0.88 nvidia-nvvm==13.0.88 nvidia-cuda-crt==13.0.88 nvidia-cuda-cccl==13.0.85)
runtime=nvidia-cuda-runtime==13.0.96
[[ $(cat "$folder/installed" 2>/dev/null) != "${packages[*]} $runtime" ]] || exit 0

rm -rf "$folder/nvidia" "$folder/runtime"
pip=(python3 -m pip install --quiet --no-deps --no-compile --upgrade --only-binary :all:)
"${pip[@]}" --target "$folder" "${packages[@]}"
"${pip[@]}" --target "$folder/runtime" --platform manylinux2014_aarch64 "$runtime"
cp -r "$folder/runtime/nvidia/cu13/." "$toolkit"
# The names that nvcc and CMake look for.
ln -s lib "$toolkit/lib64"
ln -s libcudart.so.13 "$toolkit/lib/libcudart.so"
echo "${packages[*]} $runtime" >"$folder/installed"
