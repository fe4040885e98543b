//go:build linux && cgo

// Command belay-platform-ascend is Belay's plugin for Ascend NPUs. Belay starts
// it; run by hand with the argument selftest, it checks the device. See
// docs/ascend.md.
package main

import (
	"fmt"
	"os"

	"github.com/belay-engine/belay/ascend"
	"github.com/belay-engine/belay/internal/buildinfo"
	"github.com/belay-engine/belay/plugin/server"
)

func main() {
	if len(os.Args) < 2 || os.Args[1] != "selftest" {
		server.Main(ascend.New(buildinfo.Version()))
	}
	if err := ascend.SelfTest(os.Stdout, buildinfo.Version()); err != nil {
		fmt.Fprintln(os.Stderr, "belay-platform-ascend: selftest:", err)
		os.Exit(1)
	}
}
