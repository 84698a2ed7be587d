name: Advisories

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_call:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  advisories:
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - uses: mamba-org/setup-micromamba@v2
        with: {environment-name: deny, create-args: cargo-deny=0.19}
      - run: cargo-deny --locked check advisories
        shell: bash -el {0}
