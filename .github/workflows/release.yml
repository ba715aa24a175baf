# Builds and tries the wheel for a tag, and keeps it as an artifact. It publishes nothing.
name: Release wheel

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  linux:
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 120
    defaults:
      run:
        shell: bash -leo pipefail {0}
    steps:
      - name: Install the compiler and Python
        run: |
          apt-get update -qq
          apt-get install -qq --no-install-recommends bzip2 ca-certificates g++ git python3-venv
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
      - name: Install nvcc
        run: .ci/cuda 13.0 /opt/cuda
      - name: Build the wheel
        run: .ci/wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-linux
          path: dist/*.whl
          if-no-files-found: error
