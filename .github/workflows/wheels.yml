# Builds the sdist and the wheels as artifacts, and publishes nothing. The settings are in
# pyproject.toml, under [tool.cibuildwheel].
name: Wheels

on:
  push:
    tags: ["v*"]
  pull_request:
    paths:
      - .ci/smoke-test
      - .github/workflows/wheels.yml
      - CMakeLists.txt
      - csrc/**
      - pyproject.toml
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: wheels-${{ github.ref }}
  cancel-in-progress: true

jobs:
  sdist:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz
          if-no-files-found: error

  wheels:
    name: wheels (${{ matrix.arch }})
    needs: sdist
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        include:
          - { arch: x86_64, runner: ubuntu-24.04 }
          - { arch: aarch64, runner: ubuntu-24.04-arm }
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: sdist
      # Building from the sdist shows that it is complete.
      - name: Build and test a wheel for each Python
        run: pipx run 'cibuildwheel==4.4.0' --output-dir wheelhouse ./commcheck-*.tar.gz
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.arch }}
          path: wheelhouse/*.whl
          if-no-files-found: error
