name: Tests and wheels

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

env:
  TORCH: torch==2.13.0
  CPU_BUILDS: https://download.pytorch.org/whl/cpu
  # Microsoft's compiler does not take GNU C. GCC needs these options for AVX on Windows.
  MINGW: gcc -static -DMS_WIN64 -DUNALIGNED_MOVES -Wa,-muse-unaligned-vector-move

jobs:
  tests:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: python -m venv .venv && .venv/bin/pip install "$TORCH" --index-url "$CPU_BUILDS"
      - run: .ci/run

  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, windows-latest, macos-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # With MinGW, setuptools would link to one version of Python, and not to the stable interface.
      - if: runner.os == 'Windows'
        env:
          STABLE: ${{ env.pythonLocation }}/python3.dll
        run: |
          printf '[build_ext]\ncompiler = mingw32\nlink_objects = %s\n' "$STABLE" > setup.cfg
          CC="$MINGW" pip wheel --no-deps --wheel-dir dist .
      - if: runner.os != 'Windows'
        run: pipx run cibuildwheel --output-dir dist
        env:
          CIBW_BUILD: cp311-*
          CIBW_SKIP: "*-musllinux_*"
          CIBW_ARCHS: auto64
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - name: Install it for a later Python
        run: |
          pip install "$TORCH" --index-url "$CPU_BUILDS"
          pip install dist/*.whl pytest hypothesis
      - name: It has the compiled kernels
        run: python -c "from snugfit import native; assert native.instruction_sets()"
      - run: python -m pytest -q tests/system
        env:
          MallocSpaceEfficient: "1"
      - run: snugfit doctor
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.os }}
          path: dist/*.whl
