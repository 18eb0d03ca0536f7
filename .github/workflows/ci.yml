name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    env:
      UV_TORCH_BACKEND: cpu # the runner has no GPU
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - uses: actions/cache@v4 # Triton keys its cache by each kernel's source, so only changed kernels compile
        with:
          path: ~/.triton/cache
          key: triton-${{ hashFiles('kernels/**') }}
          restore-keys: triton-
      - run: .ci/run
