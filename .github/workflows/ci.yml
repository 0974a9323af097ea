# Runs .ci/run. actionlint checks this file in `make lint`, but it has not yet run on GitHub.
name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    container:
      # Debian 12 has the compiler and the linters that the Makefile expects.
      image: python:3.11-bookworm
      # The test hosts are namespaces, and the tests of lost ranks need an init that reaps orphans.
      options: --privileged --init
    steps:
      - uses: actions/checkout@v5
        with:
          # Some tests build programs against the headers of the last release.
          fetch-depth: 0
          persist-credentials: false
      - uses: mamba-org/setup-micromamba@v2
      - name: Give the checkout to the container's user
        run: chown -R root:root .
      - run: .ci/run
