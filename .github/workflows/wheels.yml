# Builds the sdist, and from it a wheel for each processor. It publishes nothing: the files are the run's artifacts.
name: wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [pyproject.toml, hatch_build.py, "src/**.[ch]", "tests/install/**", .github/workflows/wheels.yml]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - name: Install it without a compiler
        run: |
          python3 -m venv "$RUNNER_TEMP/portable"
          CC=false "$RUNNER_TEMP/portable/bin/pip" install dist/*.tar.gz
          "$RUNNER_TEMP/portable/bin/python" tests/install/smoke.py --portable
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheel:
    needs: sdist
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: sdist
      - run: tar -xzf samebits-*.tar.gz --strip-components=1
      # Its settings are in pyproject.toml. It tries the wheel on Python 3.10 without torch.
      - run: pipx run --spec 'cibuildwheel~=4.4' cibuildwheel --output-dir wheelhouse
      - name: Run the demo on another Python, with torch
        run: |
          python3 -m venv "$RUNNER_TEMP/demo"
          "$RUNNER_TEMP/demo/bin/pip" install torch --index-url https://download.pytorch.org/whl/cpu
          "$RUNNER_TEMP/demo/bin/pip" install wheelhouse/*.whl
          "$RUNNER_TEMP/demo/bin/python" tests/install/smoke.py
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error
