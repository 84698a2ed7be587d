name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  advisories:
    uses: ./.github/workflows/advisories.yaml

  build:
    strategy:
      matrix:
        # The older image, so that the binary runs with an older glibc.
        runner: [ubuntu-22.04, ubuntu-22.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Check that the tag is the crate's version
        run: test "v$(cargo pkgid | sed 's/.*[#@]//')" = "$GITHUB_REF_NAME"
      - run: cargo build --release --locked --bin claimward
      - run: target/release/claimward dev --once --nats-server "$(scripts/get-nats-server any)"
      - run: docker build -t "claimward:$GITHUB_REF_NAME" .
      - name: Pack
        shell: bash
        run: |
          name="claimward-$GITHUB_REF_NAME-linux-$(uname -m)"
          mkdir dist "$name"
          cp -r target/release/claimward LICENSE ./*.md docs k8s monitoring systemd "$name"
          tar -czf "dist/$name.tar.gz" "$name"
          docker save "claimward:$GITHUB_REF_NAME" | gzip >"dist/$name.image.tar.gz"
      - uses: actions/upload-artifact@v4
        with: {name: "${{ matrix.runner }}", path: dist}

  draft:
    needs: [test, advisories, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 15
    permissions:
      contents: write
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      # The test workflow has installed from this package, and no build script should run beside a token that can write.
      - run: cargo package --locked --no-verify
      - uses: actions/download-artifact@v4
        with: {path: dist, merge-multiple: true}
      - run: |
          cp target/package/*.crate dist/
          (cd dist && sha256sum -- * >../SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag --generate-notes dist/* SHA256SUMS
        env:
          GH_TOKEN: ${{ github.token }}
