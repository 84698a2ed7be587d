FROM rust:1-trixie AS build
WORKDIR /build
COPY . .
RUN cargo build --release --locked --bin claimward && install -d -m 700 /empty/claimward

# Not scratch: getting a backup out of a pod takes cat or tar.
FROM debian:trixie-slim
# The roots, for OIDC issuers and for servers with public certificates.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /build/target/release/claimward /usr/local/bin/
COPY --from=build /build/LICENSE /usr/share/doc/claimward/
COPY --from=build --chown=65532:65532 /empty/ /var/lib/
# A number, since Kubernetes cannot tell of a name that it is not root.
USER 65532:65532
WORKDIR /var/lib/claimward
EXPOSE 4291 4292
ENTRYPOINT ["claimward"]
CMD ["serve", "--config", "/etc/claimward/claimward.toml"]
