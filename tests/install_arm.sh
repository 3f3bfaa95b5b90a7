#!/usr/bin/env bash
# install_arm.sh FOLDER PIP: unpacks Debian's Python for Arm into FOLDER, with the packages that the
# kernels' tests import. It needs no root, and changes nothing outside FOLDER.
set -euo pipefail
folder=$(realpath --canonicalize-missing "$1") pip=$2

rm -rf "$folder"
mkdir -p "$folder"/apt/{lists,archives}/partial
apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
    -o "APT::Sandbox::User=$(id -un)" -o "Dir::State=$folder/apt" -o "Dir::Cache=$folder/apt"
    -o Dir::State::status=/dev/null)
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libpython3-dev libstdc++6
for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$folder"; done
rm -r "$folder/apt"
[ -e "$folder/lib" ] || ln -s usr/lib "$folder/lib" # from Debian 13 on, packages have only /usr

version=$(readlink "$folder/usr/bin/python3")
"$pip" install --quiet --target "$folder/usr/lib/python3/dist-packages" --no-compile \
    --python-version "${version#python}" --only-binary :all: \
    --platform={manylinux2014,manylinux_2_{24,28,31,34}}_aarch64 --constraint requirements-dev.txt \
    gguf hypothesis jinja2 llguidance ml_dtypes psutil pydantic pytest-{timeout,xdist} safetensors \
    setuptools tokenizers
