# Needs a self-hosted runner with the label "gpu": see docs/gpu.md.
# Pull requests do not start it, because their code would run on that machine.
name: GPU

on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: gpu-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test-gpu:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 90
    strategy:
      fail-fast: false
      # Two jobs on one machine would spoil each other's timings.
      max-parallel: 1
      matrix:
        torch: [2.4.1, 2.13.0]
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Show the machine
        run: nvidia-smi && nvidia-smi topo --matrix && nvcc --version
      - name: Install
        run: |
          make install TORCH='torch==${{ matrix.torch }}'
          cuda=$(nvcc --version | sed -nE 's/.*release ([0-9]+).*/\1/p')
          .venv/bin/python -m pip install --quiet "cupy-cuda${cuda}x"
      - name: Test, sanitize and benchmark
        run: make test-gpu 2>&1 | tee test-gpu.log
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: test-gpu-torch-${{ matrix.torch }}
          path: test-gpu.log
