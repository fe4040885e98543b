package main

import (
	"encoding/json"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/cmd/belay/internal/bench"
	"github.com/belay-engine/belay/internal/testing/fixture"
)

func TestBenchReportsEachWorkloadAndProfilesBothProcesses(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "profiles")
	r := belay(t, "bench", fixture.Load(t, "llama").Dir, "--device", "cpu", "--json", "--profile", dir,
		"--input-len", "8", "--output-len", "2", "--concurrency", "1,3", "--rounds", "2")
	require.Zero(t, r.status, r.stderr)

	var report bench.Report
	require.NoError(t, json.Unmarshal([]byte(r.stdout), &report))
	require.Len(t, report.Results, 2)
	assert.Equal(t, bench.Workload{Streams: 3, InputLen: 8, OutputLen: 2}, report.Results[1].Workload)
	assert.Positive(t, report.Results[1].Prefill.Min)
	assert.Positive(t, report.Results[1].Decode.Min)

	for _, pattern := range []string{"host.cpu", "host.heap", "plugin-*.cpu", "plugin-*.heap"} {
		files, err := filepath.Glob(filepath.Join(dir, pattern+".pprof"))
		require.NoError(t, err)
		require.Len(t, files, 1, pattern)
		data, err := os.ReadFile(files[0])
		require.NoError(t, err)
		assert.NotEmpty(t, data, pattern)
	}
}

func TestBenchRefusesAnEmptyPlan(t *testing.T) {
	t.Parallel()
	for _, flag := range []string{"--rounds=auto", "--input-len=", "--concurrency=1,auto"} {
		r := belay(t, "bench", flag)
		assert.NotZero(t, r.status, flag)
		assert.Contains(t, r.stderr, "above 0", flag)
	}
}
