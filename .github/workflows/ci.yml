name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true
jobs:
  checks:
    runs-on: ubuntu-latest
    # Root in a Debian container can install the programs that some tests need, and with
    # --privileged the tests of workers can create their network namespaces.
    container:
      image: python:3.11-bookworm
      options: --privileged
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run
