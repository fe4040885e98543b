package worker

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
)

// scriptedDelta keeps a state of 3 MiB.
type scriptedDelta struct{ attention.DeltaBackend }

func (scriptedDelta) Layout() attention.Layout                          { return attention.Layout{PageBytes: 3 * mib} }
func (scriptedDelta) NewCache(int) (attention.Cache, error)             { return true, nil }
func (scriptedDelta) Plan(*attention.CommonMetadata) attention.Metadata { return nil }

// layered returns a platform whose model has a layer for each letter: full attention,
// a window of 8, or a state.
func layered(s *scripted, letters string, features ...attention.Feature) *platform[device.Device] {
	s.checkpoint.Mixers = nil
	for _, letter := range letters {
		s.checkpoint.Mixers = append(s.checkpoint.Mixers, map[rune]program.Mixer{
			'f': {Attention: &attention.Spec{}}, 'w': {Attention: &attention.Spec{Window: 8}}, 's': {Delta: &attention.DeltaSpec{}},
		}[letter])
	}
	p := s.platform().(*platform[device.Device])
	p.AttentionFeatures = features
	p.NewDelta = func(device.Device, attention.DeltaSpec, plugin.Config) (attention.DeltaBackend, error) {
		return scriptedDelta{}, nil
	}
	return p
}

func withGroups(cfg plugin.Config) plugin.Config {
	cfg.HostCapabilities = []plugin.Capability{plugin.CacheGroups}
	return cfg
}

func TestAWindowSlidesOnlyIfTheHostAndThePlatformCan(t *testing.T) {
	plain := plugin.Config{ChunkedPrefill: true}
	for reason, c := range map[string]struct {
		cfg      plugin.Config
		features []attention.Feature
	}{
		"the host does not schedule cache groups": {plain, []attention.Feature{attention.SlidingWindow}},
		"the toy platform does not slide it":      {withGroups(plain), nil},
	} {
		p := layered(newScripted(), "wfw", c.features...)
		setup, err := p.Configure(c.cfg)
		require.NoError(t, err)
		assert.Equal(t, 8, setup.Config.MaxModelLen)
		require.Len(t, setup.Changes, 1)
		assert.Contains(t, setup.Changes[0].Reason, reason)
		w, err := p.NewWorker(setup.Config)
		require.NoError(t, err)
		groups, err := w.LoadModel()
		require.NoError(t, err)
		assert.Equal(t, []plugin.CacheGroup{{Kind: plugin.FullAttention, Layers: 3, BlockSize: 16, KernelBlockSize: 16, PageBytes: mib / 2}}, groups)
	}
}

func TestAStateIsRefusedByNameWithoutTheHostOrTheBackend(t *testing.T) {
	p := layered(newScripted(), "sf")
	_, err := p.Configure(smallConfig())
	require.ErrorContains(t, err, "Toy has layers that need a cache of their own kind, but the host does not schedule cache groups")
	p.NewDelta = nil
	_, err = p.Configure(withGroups(smallConfig()))
	assert.ErrorContains(t, err, "the toy platform cannot run Toy: it has neither the gated delta rule nor a device.Writer")
}

// startGroups returns a worker with 8 full blocks, 6 of a window and 4 states.
func startGroups(t *testing.T) plugin.Worker {
	p, cfg := layered(newScripted(), "fwsws", attention.SlidingWindow), withGroups(smallConfig())
	setup, err := p.Configure(cfg)
	require.NoError(t, err)
	assert.True(t, setup.Config.EnforceEager, "the executor takes one group")
	w, err := p.NewWorker(setup.Config)
	require.NoError(t, err)
	groups, err := w.LoadModel()
	require.NoError(t, err)
	assert.Equal(t, []plugin.CacheGroup{
		{Kind: plugin.FullAttention, Layers: 1, BlockSize: 4, KernelBlockSize: 4, PageBytes: mib / 2},
		{Kind: plugin.SlidingWindow, Layers: 2, BlockSize: 4, KernelBlockSize: 4, PageBytes: mib / 2, Window: 8},
		{Kind: plugin.RecurrentState, Layers: 2, BlockSize: 4, KernelBlockSize: 4, PageBytes: 3 * mib},
	}, groups)
	room, err := w.AvailableMemory()
	require.NoError(t, err)
	assert.EqualValues(t, 880*mib, room, "all that the weights and activations leave")

	cache := cacheConfig(cfg)
	cache.BlockSizes = []int{4, 4, 4}
	require.ErrorContains(t, errorOf(w.InitCache(cache)), "it sizes 1 pools, but the model has 3 cache groups")
	cache.GroupBlocks = []int{8, 6, 146}
	require.ErrorContains(t, errorOf(w.InitCache(cache)), "takes from 1 to 145 in cache group 2") // (880 - 4 - 6) / 6.
	cache.GroupBlocks[2] = 4
	require.NoError(t, errorOf(w.InitCache(cache)))
	return w
}

func TestEachGroupsBlocksAreCheckedByItsKind(t *testing.T) {
	const none = plugin.NoBlock
	w := startGroups(t)
	for want, c := range map[string]struct {
		computed            int
		full, window, state []int32
	}{
		"cache group 0: block -1 is outside":           {12, []int32{none, 1, 2, 3}, []int32{0, 1, 2, 3}, []int32{0, 1}},
		"cache group 1: block -1 is outside":           {12, []int32{0, 1, 2, 3}, []int32{none, none, 2, 3}, []int32{0, 1}},
		"cache group 1: block 6 is outside the pool":   {12, []int32{0, 1, 2, 6}, []int32{none, 1, 2, 6}, []int32{0, 1}},
		"cache group 2: it has 1 blocks, but needs":    {12, []int32{0, 1, 2, 3}, []int32{none, 1, 2, 3}, []int32{0}},
		"cache group 2: block -1 is outside":           {12, []int32{0, 1, 2, 3}, []int32{none, 1, 2, 3}, []int32{none, 1}},
		"reads a state from block 3, but has none at ": {0, []int32{0}, []int32{0}, []int32{3, 1}},
	} {
		n := fresh(1, sequence(0, 13), plugin.Sampling{})
		n.NumComputed, n.NumScheduled, n.Blocks = c.computed, 1, [][]int32{c.full, c.window, c.state}
		assert.ErrorContains(t, w.Execute(stepOf(n)), want)
	}
}
