package worker

import (
	"errors"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/models"
	"github.com/belay-engine/belay/worker/internal/program"
)

// scriptedRank is a scripted device in a group. Its model calls no collective.
type scriptedRank struct {
	*scripted
	device.Rank
	enqueueErr error
	aborted    chan struct{}
}

func (r *scriptedRank) NewGroup() ([]byte, error)       { return nil, nil }
func (r *scriptedRank) Join([]byte, device.Place) error { return nil }
func (r *scriptedRank) Err() error                      { return r.enqueueErr }
func (r *scriptedRank) Abort()                          { close(r.aborted) }

// pair is the [ParallelPlatform] of two scripted devices.
type pair struct {
	opener
	ranks [2]*scriptedRank
}

func (p *pair) OpenRank(_ plugin.Config, rank int) (device.Device, error) { return p.ranks[rank], nil }

func newPair() *pair {
	p := &pair{}
	for i := range p.ranks {
		s := newScripted()
		s.description.Devices = []plugin.Device{{Name: "Toy 1"}, {Name: "Toy 2"}}
		p.ranks[i] = &scriptedRank{scripted: s, aborted: make(chan struct{})}
	}
	p.opener = opener{scripted: p.ranks[0].scripted}
	return p
}

func (p *pair) newWorker(t *testing.T) plugin.Worker {
	own := func(dev device.Device) Registration[device.Device] { return dev.(*scriptedRank).registration(dev) }
	w, err := (&platform[device.Device]{
		Registration: Registration[device.Device]{
			Platform: p,
			NewAttention: func(dev device.Device, spec attention.Spec, cfg plugin.Config) (attention.Backend, error) {
				return own(dev).NewAttention(dev, spec, cfg)
			},
			NewAdapter: func(dev device.Device, b attention.Backend, shape BatchShape) (BatchAdapter, error) {
				return own(dev).NewAdapter(dev, b, shape)
			},
		},
		inspect: func(plugin.Config, program.Layout) (models.Summary, loader, error) {
			return p.checkpoint, func(dev device.Device, rank int, backends []attention.Group, l program.Limits) (program.Program, error) {
				return dev.(*scriptedRank).load(dev, rank, backends, l)
			}, nil
		},
	}).NewWorker(plugin.Config{TensorParallelSize: 2, MaxModelLen: 16, MaxNumSeqs: 1})
	require.NoError(t, err)
	t.Cleanup(func() {
		assert.NoError(t, w.Close())
		assert.Equal(t, [2]int{1, 1}, [2]int{p.ranks[0].closes, p.ranks[1].closes})
	})
	_, err = w.LoadModel()
	require.NoError(t, err)
	return w
}

func (p *pair) start(t *testing.T) plugin.Worker {
	w := p.newWorker(t)
	_, err := w.AvailableMemory()
	require.NoError(t, err)
	_, err = w.InitCache(plugin.CacheConfig{NumBlocks: 1, MaxNumSeqs: 1, MaxModelLen: 16, MaxNumBatchedTokens: 16, BlockSizes: []int{16}})
	require.NoError(t, err)
	require.NoError(t, w.WarmUp())
	return w
}

func oneToken(block int32) *plugin.Step {
	return &plugin.Step{New: []plugin.NewRequest{{Work: plugin.Work{NumScheduled: 1}, Prompt: []int32{1}, Blocks: [][]int32{{block}}}}}
}

func TestThePoolIsWhatTheFullestRankCanHold(t *testing.T) {
	p := newPair()
	p.ranks[1].activations += 100 * mib
	available, err := p.newWorker(t).AvailableMemory()
	require.NoError(t, err)
	assert.EqualValues(t, (900-100-120)*mib, available)
}

func TestARefusalByOneRankAloneIsFatal(t *testing.T) {
	p := newPair()
	p.ranks[1].activations = 900 * mib
	_, err := p.newWorker(t).AvailableMemory()
	assert.ErrorContains(t, err, "rank 1: not enough memory")
	assert.NotErrorIs(t, err, plugin.ErrRefused)
}

func TestAStepThatEveryRankRefusesLeavesThemUsable(t *testing.T) {
	w := newPair().start(t)
	require.ErrorIs(t, w.Execute(oneToken(7)), plugin.ErrRefused)
	require.NoError(t, w.Execute(oneToken(0)))
	out, err := w.Sample(nil)
	require.NoError(t, err)
	assert.Len(t, out.Requests[0].Tokens, 1)
}

func TestEveryRankGoesOnFromTheFirstRanksTokens(t *testing.T) {
	p := newPair()
	for i, r := range p.ranks {
		r.edit = func(_ uint32, row []float32) { row[5+i] = 1000 }
	}
	w := p.start(t)
	require.NoError(t, w.Execute(oneToken(0)))
	out, err := w.Sample(nil)
	require.NoError(t, err)
	assert.Equal(t, []int32{5}, out.Requests[0].Tokens)
	for _, rank := range w.(*parallelWorker).workers {
		req := rank.runner.states.batch.Rows()[0]
		assert.Equal(t, []int32{1, 5}, req.Tokens)
		assert.Equal(t, 1, req.NumComputed)
	}
}

func TestAStepThatOneRankAloneRefusesAbortsTheOthers(t *testing.T) {
	p := newPair()
	w := p.start(t)
	w.(*parallelWorker).workers[1].runner.states.bounds.numBlocks[0] = 0
	assert.ErrorContains(t, w.Execute(oneToken(0)), "rank 1: ")
	select {
	case <-p.ranks[0].aborted:
	default:
		t.Error("rank 0 was left in its collectives, where Close would wait for it")
	}
}

func TestARankThatCannotEnqueueFreesOneThatIsStuckEnqueueing(t *testing.T) {
	p := newPair()
	w := p.start(t)
	p.ranks[0].edit = func(uint32, []float32) { <-p.ranks[0].aborted }
	p.ranks[1].enqueueErr = errors.New("no kernel")
	assert.EqualError(t, w.Execute(oneToken(0)), "rank 1: no kernel")
}
