name: Test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
      - name: Let the tests give each pod a host name
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
        shell: bash -el {0}
      - name: Run the long stories, and the oldest server
        run: scripts/test --all

  install:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false, fetch-depth: 0}
      - name: Take the oldest Rust that Cargo.toml allows
        run: rustup default "$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)"
      - run: scripts/check-install --debug

  image:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: docker build -t claimward .
      - name: Run it as confined as the manifests do
        run: |
          docker run --rm --read-only --cap-drop ALL --security-opt no-new-privileges --volume /var/lib/claimward \
            --volume "$(scripts/get-nats-server any):/usr/local/bin/nats-server:ro" claimward dev --once
