//go:build !linux || !cgo

package conformance_test

import "github.com/belay-engine/belay/plugin"

func ascendNamed(string) plugin.Platform { return nil }
