#!/usr/bin/env bash
# tools/package.sh [CMAKE_FLAG...]   Builds Lockstep, and leaves a .deb and a tarball in build/packages.
# Where there is an nvcc they hold code for every GPU, unless LOCKSTEP_CUDA_ARCHITECTURES names fewer.
set -euo pipefail
root=$(dirname "$(dirname "$(realpath "$0")")")
# shellcheck source=tools/setup.sh
source "$root/tools/setup.sh"

export LOCKSTEP_CUDA_ARCHITECTURES=${LOCKSTEP_CUDA_ARCHITECTURES:-all}
install_packages "${build_packages[@]}" dpkg-dev file
configure "$build" -DLOCKSTEP_TESTS=OFF -DLOCKSTEP_WERROR=OFF "$@"
cmake --build "$build" --parallel "$jobs" --target lockstep
cpack --config "$build/CPackConfig.cmake"
