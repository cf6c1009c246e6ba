# From the root of the checkout:
#   docker build --file deploy/Dockerfile --tag lazaret .
#   docker build --file deploy/Dockerfile --tag lazaret:vm --target vm .    # with QEMU and a guest kernel

ARG BASE=debian:trixie-slim

FROM rust:1.95-trixie AS build
WORKDIR /src
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/src/target \
    cargo build --locked --profile dist --package lazaret \
    && cp target/dist/lazaret /usr/local/bin/lazaret

FROM ${BASE} AS base
# An agent with no image of its own sees this /usr, so name here what such agents need.
ARG PACKAGES=python3
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends ca-certificates curl ${PACKAGES} \
    && rm -rf /var/lib/apt/lists/* \
    && find /usr -xdev -type f -perm /6000 -exec chmod ug-s {} +
# State lies beside each link, and the configuration is mounted at /etc/lazaret.
RUN echo 'lazaret:x:65532:65532::/var/lib/lazaret:/usr/sbin/nologin' >>/etc/passwd \
    && echo 'lazaret:x:65532:' >>/etc/group \
    && install -d -o 65532 -g 65532 -m 700 /var/lib/lazaret/hub /var/lib/lazaret/worker \
    && ln -s /etc/lazaret/lazaret.toml /var/lib/lazaret/hub/ \
    && ln -s /etc/lazaret/lazaret.toml /var/lib/lazaret/worker/
COPY --from=build /usr/local/bin/lazaret /usr/local/bin/lazaret
WORKDIR /var/lib/lazaret/hub
EXPOSE 7420 7421
# With no init before it: to divide its cgroup, it must be alone there.
ENTRYPOINT ["lazaret"]
CMD ["serve"]

FROM build AS kernel
RUN apt-get update \
    && apt-get download "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/.*Depends: \(linux-image-.*\)/\1/p')" \
    && lazaret image kernel linux-image-*.deb --into /kernel \
    && chmod -R a+rX /kernel

FROM base AS vm
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends qemu-system-x86 \
    && rm -rf /var/lib/apt/lists/*
COPY --from=kernel /kernel /usr/local/share/lazaret/kernel
USER 65532:65532

FROM base
USER 65532:65532
