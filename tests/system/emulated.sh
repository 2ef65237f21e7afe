#!/usr/bin/env bash
# Runs the systems' tests and the doctor on Windows's Python under Wine, or on Arm's under qemu.
# Any further arguments are those of one more snugfit command. It needs Debian and micromamba.
# usage: emulated.sh windows|arm [ARGUMENT...]
set -euo pipefail
cd "$(dirname "$0")/../.."
kind=$1 home=$PWD/build/$1
shift

need() {
    dpkg -s "$@" > /dev/null 2>&1 && return
    [ "$(id -u)" = 0 ] || local as_root=sudo
    ${as_root:-} apt-get update -qq
    ${as_root:-} apt-get install -y -qq --no-install-recommends "$@"
}

# Takes conda's and uv's names for the platform.
install() {
    if [ ! -e "$home/installed" ]; then
        micromamba create -q -y -p "$home" --platform "$1" -c conda-forge python=3.11
        .venv/bin/pip install --quiet uv
        .venv/bin/uv pip install --quiet --python-platform "$2" --python-version 3.11 \
            --target "$packages" "${TORCH:-torch==2.13.0}" -r pyproject.toml pytest hypothesis
        .venv/bin/python -m compileall -qq -j0 "$packages" || true
        touch "$home/installed"
    fi
    rm -rf "$packages/snugfit"
    cp -r src/snugfit "$packages"
    find "$packages/snugfit" -name '*.so' -delete
    .venv/bin/python -m compileall -q "$packages/snugfit"
}

# Takes the ending of a module's name, and the compiler with its options.
compile() {
    local ending=$1 flags=(-O3 -shared -fno-math-errno -fno-strict-aliasing)
    shift
    local twister=$home/twister$ending compiled=$home/compiled$ending
    if [ ! -e "$compiled" ] || [ -n "$(find src -name '*.[ch]' -newer "$compiled")" ]; then
        "$1" "${flags[@]}" src/snugfit/kernels/twister.c "${@:2}" -o "$twister"
        "$1" "${flags[@]}" src/snugfit/native/*.c "${@:2}" -o "$compiled"
    fi
    cp "$twister" "$packages/snugfit/kernels"
    cp "$compiled" "$packages/snugfit/native"
}

if [ "$kind" = windows ]; then
    need wine wine64 gcc-mingw-w64-x86-64
    packages=$home/Lib/site-packages
    install win-64 x86_64-pc-windows-msvc
    compile .pyd x86_64-w64-mingw32-gcc -I"$home/include" "$home/python3.dll" -static \
        -DMS_WIN64 -DUNALIGNED_MOVES -Wa,-muse-unaligned-vector-move
    # Wine 8 lacks this call, which Rust's programs make, and some of Microsoft's C library.
    echo 'char SystemFunction036(void *, unsigned long);
        int ProcessPrng(void *bytes, long long count) { return SystemFunction036(bytes, count); }' |
        x86_64-w64-mingw32-gcc -shared -xc - -ladvapi32 -o "$home/bcryptprimitives.dll"
    export WINEPREFIX=$home/wine WINEDEBUG=-all WINEDLLOVERRIDES='ucrtbase=n,b;mscoree,mshtml,winedbg.exe='
    # It also lacks the calls by which OpenMP places its threads.
    export WINEPATH=$home/Library/bin KMP_AFFINITY=disabled
    /usr/lib/wine/wine64 winecfg -v win10
    python=(/usr/lib/wine/wine64 "$home/python.exe")
else
    need qemu-user gcc-aarch64-linux-gnu libc6-dev-arm64-cross libstdc++6-arm64-cross
    packages=$home/lib/python3.11/site-packages
    install linux-aarch64 aarch64-manylinux_2_28
    compile .abi3.so aarch64-linux-gnu-gcc -fPIC -I"$home/include/python3.11" -lm
    # qemu looks here first for each file. PyTorch crashes if these describe a PC's CPU.
    cpu=$home/root/sys/devices/system/cpu/cpu0/regs/identification
    mkdir -p "$cpu" "$home/root/proc"
    for ((core = 0; core < $(nproc --all); core++)); do
        printf '%s\t: %s\n' processor "$core" Features 'fp asimd' 'CPU implementer' 0x41 \
            'CPU architecture' 8 'CPU variant' 0x3 'CPU part' 0xd0c 'CPU revision' 1
        echo
    done > "$home/root/proc/cpuinfo"
    echo 0x00000000413fd0c1 > "$cpu/midr_el1"
    ln -sfn /usr/aarch64-linux-gnu/lib "$home/root/lib"
    # Python takes this script for itself, so its child processes are emulated too.
    python=("$home/bin/emulated")
    # shellcheck disable=SC2016
    printf '#!/bin/sh\nexec qemu-aarch64 -cpu neoverse-n1 -L "%s" -0 "$0" "%s" "$@"\n' \
        "$home/root" "$home/bin/python3.11" > "${python[0]}"
    chmod +x "${python[0]}"
fi

export SNUGFIT_CACHE=build/$kind/cache
"${python[@]}" -m pytest -q --tb=short -p no:cacheprovider tests/system
"${python[@]}" -m snugfit doctor
[ $# = 0 ] || "${python[@]}" -m snugfit "$@"
