//go:build !(linux && cgo)

// Command belay-platform-ascend is Belay's plugin for Ascend NPUs. This build
// of it can only say that it needs Linux and cgo.
package main

import (
	"fmt"
	"os"
)

func main() {
	fmt.Fprintln(os.Stderr, "belay-platform-ascend was built without cgo or not for Linux, so it cannot load CANN; "+
		"build it on Linux with a C compiler and CGO_ENABLED=1")
	os.Exit(1)
}
