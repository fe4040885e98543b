package main

import (
	"testing"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/devicetest"
)

func TestOperators(t *testing.T) {
	devicetest.Run(t, devicetest.Target{
		Device: &dev{}, DType: plugin.Float32,
		Indices: func(ids []int32) (device.Tensor, error) { return column(ids), nil },
	})
}
