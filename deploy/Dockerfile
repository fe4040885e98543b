# Belay on the CPU. From the repository's root:
#   docker build -f deploy/Dockerfile -t belay .
FROM golang:1.27-bookworm AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN make host && mkdir /cache

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/bin/belay /usr/local/bin/
# The plugin's socket goes in /tmp, and models in /cache.
COPY --from=build --chown=65532:65532 /cache /tmp
COPY --from=build --chown=65532:65532 /cache /cache
ENV HF_HOME=/cache
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["/usr/local/bin/belay"]
CMD ["serve", "HuggingFaceTB/SmolLM2-135M-Instruct", "--host", "0.0.0.0"]
