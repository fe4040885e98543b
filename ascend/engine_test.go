//go:build linux && cgo

package ascend_test

import (
	"cmp"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/ascend"
	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/simtest"
	"github.com/belay-engine/belay/plugin/server"
)

const asPlugin = "BELAY_TEST_AS_PLUGIN"

func TestMain(m *testing.M) {
	if os.Getenv(asPlugin) != "" {
		server.Main(ascend.New("test"))
	}
	slog.SetDefault(slog.New(slog.DiscardHandler))
	m.Run()
}

// generate runs requests on an engine whose plugin is the test binary. The model is Llama by default.
func generate(t testing.TB, cfg host.Config, requests []host.Request) ([][]int32, host.Stats) {
	self, err := os.Executable()
	require.NoError(t, err)
	dir := t.TempDir()
	require.NoError(t, os.Symlink(self, filepath.Join(dir, "belay-platform-ascend")))
	t.Setenv(asPlugin, "1")
	t.Setenv("GORACE", "atexit_sleep_ms=0")
	t.Setenv("ASCEND_HOME_PATH", simtest.Build(t))
	cfg.Model, cfg.Device, cfg.Plugins.Dirs, cfg.MaxModelLen = cmp.Or(cfg.Model, fixture.Load(t, "llama").Dir), "ascend", []string{dir}, 512
	engine, err := host.New(t.Context(), cfg)
	require.NoError(t, err)
	defer func() { assert.NoError(t, engine.Close()) }()
	outputs, err := engine.Generate(t.Context(), requests...)
	require.NoError(t, err)
	var tokens [][]int32
	for i, out := range outputs {
		assert.Len(t, out.Tokens, requests[i].Params.MaxTokens)
		tokens = append(tokens, out.Tokens)
	}
	return tokens, engine.Stats()
}

func requests(n, maxTokens int, prefix host.Tokens) (all []host.Request) {
	for i := range n {
		all = append(all, host.Request{
			Prompt: slices.Concat(prefix, host.Tokens{int32(10 + i), 7}),
			Params: host.Params{MaxTokens: maxTokens, IgnoreEOS: true, Seed: new(int64(i)), Temperature: new(float64(i % 2))},
		})
	}
	return all
}

// surviveFaults checks that each fault costs one restart and no token, and returns
// the statistics of those runs.
func surviveFaults(t *testing.T, cfg host.Config, faults ...string) (all []host.Stats) {
	if testing.Short() {
		faults = faults[:1]
	}
	work := requests(3, 60, nil)
	want, _ := generate(t, cfg, work)
	for _, fault := range faults {
		t.Run(fault, func(t *testing.T) {
			t.Setenv("BELAY_SIM_FAULT", fault)
			t.Setenv("BELAY_SIM_FAULT_ONCE", filepath.Join(t.TempDir(), "happened"))
			got, stats := generate(t, cfg, work)
			assert.Equal(t, want, got)
			assert.EqualValues(t, 1, stats.PluginRestarts)
			all = append(all, stats)
		})
	}
	return all
}

func TestADeviceFaultMidStreamCostsNoRequest(t *testing.T) {
	// Start-up takes some 25 waits and 190 launches.
	for _, stats := range surviveFaults(t, host.Config{MaxNumSeqs: 4, NumBlocks: 8}, "sync:45", "launch:330") {
		assert.Positive(t, stats.Counters["graph_replays"])
	}
}

func TestOneRanksFaultCostsNoRequest(t *testing.T) {
	// The counts are over all devices, so the fault strikes whichever gets there.
	surviveFaults(t, host.Config{MaxNumSeqs: 4, NumBlocks: 8, TensorParallelSize: 4}, "sync:181", "launch:1401")
}

func TestASharedPrefixMakesRoomForMoreRequestsWhereCANNAllows(t *testing.T) {
	// Each request reads two shared blocks and one of its own. With the shared ones
	// counted for each, five requests fill the pool; otherwise all fourteen fit.
	const maxTokens = 20
	run := func(release string) ([][]int32, host.Stats) {
		t.Setenv("BELAY_SIM_VERSION", release)
		return generate(t, host.Config{MaxNumSeqs: 20, NumBlocks: 16}, requests(14, maxTokens, slices.Repeat(host.Tokens{5, 9}, 128)))
	}
	want, counted := run("8.5.0")
	got, shared := run("9.1.0")
	assert.Equal(t, want, got)
	assert.Greater(t, counted.Steps["DecodeOnly"], uint64(2*maxTokens))
	assert.Less(t, shared.Steps["DecodeOnly"], uint64(2*maxTokens))
	for _, stats := range []host.Stats{counted, shared} {
		assert.Positive(t, stats.PrefixHits)
		assert.Equal(t, stats.Steps["DecodeOnly"], stats.Counters["graph_replays"])
		assert.Contains(t, stats.Counters, "graph_fallbacks")
	}
}
