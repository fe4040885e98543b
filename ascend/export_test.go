//go:build linux && cgo

package ascend

// WithLayers is for the tests that run the plugin in its own process.
var WithLayers = withLayers
