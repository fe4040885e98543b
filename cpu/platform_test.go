package cpu

import (
	"testing"
	"testing/fstest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/cpu/internal/machine"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker"
)

// container returns the platform on 16 visible cores, under a cpu.max file.
func container(cpuMax string) platform {
	root := fstest.MapFS{"sys/fs/cgroup/cpu.max": {Data: []byte(cpuMax)}}
	return platform{probe: func() machine.Machine { return machine.Linux(root, 16) }}
}

func TestThreadsFollowTheContainersQuota(t *testing.T) {
	for _, c := range []struct {
		name, cpuMax string
		flag, want   int
		changes      []plugin.Change
	}{
		{name: "quota", cpuMax: "250000 100000\n", want: 2, changes: []plugin.Change{{
			Setting: "threads", Old: "16", New: "2",
			Reason: "the cgroup's quota is 2.5 of the 16 cores; --threads overrides this",
		}}},
		{name: "flag", cpuMax: "250000 100000\n", flag: 8, want: 8},
		{name: "no quota", cpuMax: "max 100000\n", want: 16},
	} {
		t.Run(c.name, func(t *testing.T) {
			cfg := plugin.Config{Threads: c.flag, DType: plugin.Float32}
			changes, err := container(c.cpuMax).Configure(&cfg, worker.ModelShape{})
			require.NoError(t, err)
			assert.Equal(t, plugin.Config{Threads: c.want, DType: plugin.Float32, BlockSize: 16}, cfg)
			assert.Equal(t, c.changes, changes)
		})
	}
}

func TestUnknownOptionsAreReportedOnce(t *testing.T) {
	cfg := plugin.Config{Threads: 1, DType: plugin.Float32, BlockSize: 7, AdditionalConfig: `{"b":1,"a":{}}`, CompilationConfig: `{"mode":3}`}
	changes, err := platform{}.Configure(&cfg, worker.ModelShape{})
	require.NoError(t, err)
	assert.Equal(t, []plugin.Change{
		{Setting: "additional-config", Old: `{"b":1,"a":{}}`, New: "{}", Reason: "the cpu platform has no option a or b"},
		{Setting: "compilation-config", Old: `{"mode":3}`, New: "{}", Reason: "the cpu platform has no option mode"},
	}, changes)

	changes, err = platform{}.Configure(&cfg, worker.ModelShape{})
	require.NoError(t, err)
	assert.Empty(t, changes)
	assert.Equal(t, plugin.Config{Threads: 1, DType: plugin.Float32, BlockSize: 7, AdditionalConfig: "{}", CompilationConfig: "{}"}, cfg)
}

func TestBadSettingsAreRefusedByName(t *testing.T) {
	for want, cfg := range map[string]plugin.Config{
		"--threads is -1":                           {Threads: -1},
		"--threads is 5000":                         {Threads: 5000},
		"--quantization is awq":                     {Quantization: "awq"},
		"--additional-config is not a JSON object":  {AdditionalConfig: "[1]"},
		"--compilation-config is not a JSON object": {CompilationConfig: "{"},
	} {
		_, err := platform{}.Configure(&cfg, worker.ModelShape{})
		assert.ErrorContains(t, err, want)
	}
}

func TestStateTypeMattersOnlyToAModelWithStates(t *testing.T) {
	hybrid := worker.ModelShape{Delta: make([]attention.DeltaSpec, 1)}
	for given, want := range map[plugin.DType]plugin.DType{"": "float32", "float16": "float16", "bfloat16": "bfloat16", "int8": ""} {
		cfg := plugin.Config{Threads: 1, StateDType: given}
		_, err := platform{}.Configure(&cfg, worker.ModelShape{})
		require.NoError(t, err)
		assert.Equal(t, given, cfg.StateDType)

		if _, err = (platform{}).Configure(&cfg, hybrid); want == "" {
			assert.ErrorContains(t, err, "--mamba-ssm-cache-dtype is int8")
		} else if assert.NoError(t, err) {
			assert.Equal(t, want, cfg.StateDType)
		}
	}
}

func TestEnvironmentSelectsTheKernels(t *testing.T) {
	t.Setenv("BELAY_CPU_ISA", "generic")
	d := New("1.2.3").Describe()
	assert.Equal(t, "cpu", d.Name)
	assert.Equal(t, "1.2.3", d.Version)
	assert.True(t, d.Has(plugin.BatchInvariant))
	assert.True(t, d.Has(plugin.Quantizes("int8")))
	assert.True(t, d.Has(plugin.Quantizes("int16")))
	require.Len(t, d.Devices, 1)
	assert.Regexp(t, `^.+ \(generic\)$`, d.Devices[0].Name)
	assert.Positive(t, d.Devices[0].MemoryBytes)

	t.Setenv("BELAY_CPU_ISA", "mmx")
	d = New("1.2.3").Describe()
	assert.Empty(t, d.Devices)
	assert.Regexp(t, `^BELAY_CPU_ISA: this processor has no "mmx" kernels; it can run .*generic$`, d.Unavailable)
}
