# The image that `ashlar image` writes without Docker. For both architectures:
#   docker buildx build --platform linux/amd64,linux/arm64 --tag NAME --push .
FROM rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN cargo build --release --locked --bin ashlar-operator --bin ashlar-agent

# Both programs are linked statically and carry the public certificate authorities.
FROM scratch
COPY --from=build /source/target/release/ashlar-operator /source/target/release/ashlar-agent /
