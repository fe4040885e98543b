package cpu

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cpu/internal/machine"
	"github.com/belay-engine/belay/cpu/internal/numa"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/devicetest"
)

func TestOperatorsMatchTheirDefinitions(t *testing.T) {
	p := platform{probe: machine.Probe, system: numa.OS()}
	for _, dtype := range p.Describe().DTypes {
		t.Run(string(dtype), func(t *testing.T) {
			d, err := p.Open(plugin.Config{DType: dtype, Threads: 2, Quantization: noScheme})
			require.NoError(t, err)
			defer func() { assert.NoError(t, d.Close()) }()
			devicetest.Run(t, devicetest.Target{
				Device: d, DType: dtype,
				Indices: func(values []int32) (device.Tensor, error) { return indexTensor(&values), nil },
			})
		})
	}
}
