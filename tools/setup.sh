# shellcheck shell=bash disable=SC2034
# What ./run and ./check share: system packages and the CMake build. Sourced; `root` is the repository.

# Of names that are joined by |, any one will do.
build_packages=(
  g++ cmake ninja-build ca-certificates 'libboost1.81-dev|libboost-dev' libcli11-dev
  'libcurl4-openssl-dev|libcurl4-gnutls-dev' libedit-dev libfmt-dev libgif-dev libhwy-dev libjpeg-dev libjs-marked
  libpcre2-dev libpng-dev libsimdjson-dev libssl-dev libutf8proc-dev libwebp-dev nlohmann-json3-dev
)
build=$(realpath -m "${LOCKSTEP_BUILD:-$root/build}")
jobs=${LOCKSTEP_JOBS:-$(nproc)}
cmake_flags=()
# Lets build folders share what ccache holds.
export CCACHE_BASEDIR=${CCACHE_BASEDIR:-$root}

say() { printf '%s\n' "$*" >&2; }

is_installed() { dpkg-query -W -f '${Status}\n' "$1" 2>/dev/null | grep 'ok installed' >/dev/null; }
is_offered() { LC_ALL=C apt-cache -o APT::Cmd::Pattern-Only=true policy "$1" | grep 'Candidate: [^(]' >/dev/null; }

# first_package TEST NAME[|NAME...]: prints the first name that passes TEST.
first_package() {
  local name
  for name in ${2//|/ }; do
    "$1" "$name" && echo "$name" && return
  done
  return 1
}

# install_packages NAME...: installs those that are missing. Where that cannot be done it names them and goes on,
# since the same libraries may be there under other names.
install_packages() {
  if ! command -v dpkg-query >/dev/null || ! command -v apt-get >/dev/null; then
    say "This is not Debian or Ubuntu. Lockstep needs your system's equivalents of these packages: $*"
    return
  fi
  local name missing=() sudo=()
  for name in "$@"; do
    first_package is_installed "$name" >/dev/null || missing+=("$name")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)

  "${sudo[@]}" apt-get update -qq || true
  local choice offered=() absent=()
  for name in "${missing[@]}"; do
    if choice=$(first_package is_offered "$name"); then
      offered+=("$choice")
    else
      absent+=("$name")
    fi
  done
  ((${#offered[@]} == 0)) || say "Installing ${offered[*]}"
  if ((${#offered[@]})) && ! "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${offered[@]}" >/dev/null; then
    absent=("${missing[@]}")
  fi
  ((${#absent[@]} == 0)) || say "Could not install ${absent[*]}. If the build fails, install them or their equivalents."
}

# configure FOLDER [CMAKE_FLAG...]: each layer is one translation unit, so its heavy headers are parsed once.
configure() {
  local folder=$1 flags=(-DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0)
  shift
  flags+=("-DLOCKSTEP_CUDA_ARCHITECTURES=${LOCKSTEP_CUDA_ARCHITECTURES:-}")
  flags+=("-DLOCKSTEP_CUDA=${LOCKSTEP_CUDA:-ON}" "${cmake_flags[@]}")
  [[ -f $folder/CMakeCache.txt ]] || flags+=(-G Ninja)
  if command -v ccache >/dev/null; then
    flags+=(-DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_CUDA_COMPILER_LAUNCHER=ccache)
  fi
  cmake -S "$root" -B "$folder" --log-level=WARNING --no-warn-unused-cli "${flags[@]}" "$@" >/dev/null
}
