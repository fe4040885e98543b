//go:build linux && cgo

// Command belay-platform-ascend is Belay's plugin for Ascend NPUs. Belay starts
// it; see docs/ascend.md.
package main

import (
	"github.com/belay-engine/belay/ascend"
	"github.com/belay-engine/belay/internal/buildinfo"
	"github.com/belay-engine/belay/plugin/server"
)

func main() {
	server.Main(ascend.New(buildinfo.Version()))
}
