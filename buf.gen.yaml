version: v2
plugins:
  - local: [go, tool, -modfile=tools/protoc-gen/go.mod, protoc-gen-go]
    out: .
    opt: module=github.com/belay-engine/belay
  - local: [go, tool, -modfile=tools/protoc-gen/go.mod, protoc-gen-go-grpc]
    out: .
    opt: module=github.com/belay-engine/belay
