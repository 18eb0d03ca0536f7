name: GPU

# Not on pull requests: a self-hosted runner must not run code from forks.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency: gpu # a second job on the device would distort the timings

jobs:
  test-and-benchmark:
    if: vars.HAS_GPU_RUNNER == 'true' # a repository variable; without a runner the job would wait for a day
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - uses: astral-sh/setup-uv@v7
      - name: Install
        run: |
          uv venv --clear
          uv pip install --torch-backend auto --requirements pyproject.toml --extra test ninja setuptools
          uv pip install --no-deps nerfacc gsplat
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - run: python -c "import torch; assert torch.cuda.is_available()"
      - run: bench/gpu.sh "$RUNNER_TEMP/gpu-results"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-results
          path: ${{ runner.temp }}/gpu-results
