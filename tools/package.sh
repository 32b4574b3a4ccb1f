#!/usr/bin/env bash
# tools/package.sh [CMAKE_FLAG...]   Builds Lockstep, and leaves a .deb and a tarball in build/packages.
set -euo pipefail
root=$(dirname "$(dirname "$(realpath "$0")")")
# shellcheck source=tools/setup.sh
source "$root/tools/setup.sh"

install_packages "${build_packages[@]}" dpkg-dev file
configure "$build" -DLOCKSTEP_TESTS=OFF "$@"
cmake --build "$build" --parallel "$jobs" --target lockstep
cpack --config "$build/CPackConfig.cmake"
