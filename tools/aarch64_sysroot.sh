#!/usr/bin/env bash
# tools/aarch64_sysroot.sh FOLDER PACKAGE...   Unpacks Debian's arm64 packages, and what they depend on, into FOLDER.
#
# apt reads this system's sources but keeps its state in FOLDER, so it needs no root and installs nothing.
set -euo pipefail
sysroot=$(realpath -m "$1")
shift
state=$sysroot/.apt
[[ $(cat "$state/unpacked" 2>/dev/null) != "$*" ]] || exit 0

mkdir -p "$state/lists/partial" "$state/archives/partial"
: >"$state/status"
apt=(
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o "APT::Sandbox::User=$(id -un)"
  -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state" -o Debug::NoLocking=true
)
"${apt[@]}" update
"${apt[@]}" install --download-only --yes --no-install-recommends "$@" >/dev/null
for archive in "$state"/archives/*.deb; do
  dpkg-deb --extract "$archive" "$sysroot"
done

# A link to an absolute path would lead to this system's own files.
find "$sysroot" -type l -lname '/*' -print0 | while IFS= read -r -d '' link; do
  ln -sfnr "$sysroot$(readlink "$link")" "$link"
done
echo "$*" >"$state/unpacked"
