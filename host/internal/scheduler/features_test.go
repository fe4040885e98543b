package scheduler

import (
	"math"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
)

func adapted(id int, adapter plugin.AdapterID, maxTokens int) Request {
	r := request(id, 4, maxTokens)
	r.Adapter = adapter
	return r
}

func TestOnlyTheBaseModelPassesARequestThatWaitsForItsAdapter(t *testing.T) {
	cfg := roomy()
	cfg.MaxAdapters = 2
	h := newHarness(t, cfg)
	for _, r := range []Request{adapted(1, 7, 2), adapted(2, 8, 9), adapted(3, 8, 9), adapted(4, 9, 9), adapted(5, 8, 9), adapted(6, 0, 1)} {
		h.Add(r)
	}
	h.expect(t,
		[]string{"1:0+4", "2:0+4", "3:0+4", "6:0+4"},
		[]string{"1:4+1", "2:4+1", "3:4+1"},
		[]string{"2:5+1", "3:5+1", "4:0+4", "5:0+4"})
	h.drain()
}

func TestAQueueOfAdaptersAloneIsNotSearchedForTheBaseModel(t *testing.T) {
	h := newHarness(t, roomy())
	h.Add(adapted(1, 0, 1))
	h.Add(adapted(2, 7, 1))
	h.Abort(1)
	assert.Nil(t, h.waiting.nextOfBase(func(seq *sequence) bool {
		t.Errorf("it looked at request %d", seq.ID)
		return true
	}))
}

func TestAnAdapterGetsItsTurnWhileRequestsForAnotherKeepComing(t *testing.T) {
	const maxTokens = 5
	for name, call := range map[string]plugin.RequestID{"each alone": 0, "in one call": 1} {
		cfg := roomy()
		cfg.MaxAdapters, cfg.MaxNumSeqs = 1, 24
		h, id := newHarness(t, cfg), 0
		add := func(adapter plugin.AdapterID, call plugin.RequestID) plugin.RequestID {
			id++
			r := adapted(id, adapter, maxTokens)
			r.Call = call
			h.Add(r)
			return r.ID
		}
		add(1, call)
		waiter := add(2, 0)
		// The call's share of six starts first, and then the waiter runs.
		for range 4 * maxTokens {
			add(1, call)
			base := add(0, 0)
			h.complete(h.Schedule())
			require.NotEmpty(t, h.outputs[base], name)
			h.Abort(base)
		}
		assert.Contains(t, h.finished, waiter, name)
		h.drain()
	}
}

// picture has no bytes, which the scheduler never reads.
func picture(start, tokens, pixels int) plugin.Image {
	return plugin.Image{Start: start, Len: tokens, Width: 2, Height: pixels / 2}
}

func pictured(id, promptLen int, images ...plugin.Image) Request {
	r := request(id, promptLen, 9)
	r.Images = images
	return r
}

func TestAStepTakesImagesUntilItHasItsPixels(t *testing.T) {
	const half, huge = maxStepPixels / 2, 3 * maxStepPixels
	type step struct {
		shape  []string
		pixels int
	}
	three := pictured(1, 40, picture(2, 8, half), picture(12, 8, half), picture(22, 8, half))
	for name, c := range map[string]struct {
		unchunked bool
		requests  []Request
		steps     []step
	}{
		"a chunk ends before the image that is too many": {requests: []Request{three}, steps: []step{
			{[]string{"1:0+22"}, 2 * half}, {[]string{"1:22+18"}, half}, {[]string{"1:40+1"}, 0}}},
		"a whole prompt takes them all": {unchunked: true, requests: []Request{three}, steps: []step{{[]string{"1:0+40"}, 3 * half}}},
		"an image counts only in its first chunk": {requests: []Request{pictured(1, 100, picture(60, 30, huge), picture(95, 2, 4))}, steps: []step{
			{[]string{"1:0+64"}, huge}, {[]string{"1:64+36"}, 4}}},
		"another request's image waits": {requests: []Request{pictured(1, 9, picture(0, 8, huge)), request(2, 3, 9), pictured(3, 9, picture(1, 8, 4))}, steps: []step{
			{[]string{"1:0+9", "2:0+3"}, huge}, {[]string{"1:9+1", "2:3+1", "3:0+9"}, 4}}},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := roomy()
			cfg.ChunkedPrefill = !c.unchunked
			h := newHarness(t, cfg)
			for _, r := range c.requests {
				h.Add(r)
			}
			for _, want := range c.steps {
				h.expect(t, want.shape)
				assert.Equal(t, want.pixels, h.Pixels())
			}
			h.drain()
		})
	}
}

func TestOneImageClosesAStepInWhichOthersDecode(t *testing.T) {
	cfg := roomy()
	cfg.MinPacedChunk = 64
	h := newHarness(t, cfg)
	h.Add(request(1, 4, 9))
	h.expect(t, []string{"1:0+4"})
	h.Add(pictured(2, 20, picture(1, 4, 4), picture(6, 4, 4), picture(11, 4, 4)))
	h.expect(t, []string{"1:4+1", "2:0+6"}, []string{"1:5+1", "2:6+5"}, []string{"1:6+1", "2:11+9"})
}

func TestAPrefixHitSparesTheImagesThatItCovers(t *testing.T) {
	h, r := newHarness(t, roomy()), pictured(1, 40, picture(2, 8, 100), picture(28, 8, 60))
	h.Add(r)
	h.drain()
	r.ID = 2
	h.Add(r)
	h.expect(t, []string{"2:32+8"})
	assert.Equal(t, 60, h.Pixels())
}

// pooling returns a harness, and the output of a step that has a chunk and then a whole prompt.
func pooling(t *testing.T) (*harness, *plugin.Output) {
	cfg := roomy()
	cfg.VectorSize = 3
	h := newHarness(t, cfg)
	h.Add(request(1, 4, 1))
	h.Add(request(2, 100, 1))
	return h, h.worker.run(h.Schedule())
}

func TestAVectorEndsItsRequest(t *testing.T) {
	h, out := pooling(t)
	out.Requests[1].Vector = []float32{1, -2, math.MaxFloat32}
	progress, err := h.Update(nil, out)
	require.NoError(t, err)
	assert.Equal(t, []Progress{{ID: 2}, {ID: 1, Vector: []float32{1, -2, math.MaxFloat32}, Finish: Pooled}}, progress)
	h.expect(t, []string{"2:60+40"})
	h.drain()
	assert.Equal(t, []plugin.RequestID{2}, h.finished)
}

func TestAnImpossibleVectorIsRejected(t *testing.T) {
	const chunk, whole = 0, 1
	for _, c := range []struct {
		entry  int
		vector []float32
		tokens []int32
		want   string
	}{
		{whole, nil, nil, "a vector of 0 came back where one of 3 finite numbers was due"},
		{whole, []float32{1, 2}, nil, "a vector of 2 came back"},
		{whole, []float32{1, 2, 3, 4}, nil, "a vector of 4 came back"},
		{whole, []float32{1, float32(math.NaN()), 3}, nil, "3 finite numbers"},
		{whole, []float32{1, 2, float32(math.Inf(-1))}, nil, "3 finite numbers"},
		{whole, []float32{1, 2, 3}, []int32{1}, "1 tokens came back where 0 to 0"},
		{chunk, []float32{1, 2, 3}, nil, "a vector of 3 came back where one of 0"},
	} {
		h, out := pooling(t)
		out.Requests[c.entry].Vector, out.Requests[c.entry].Tokens = c.vector, c.tokens
		progress, err := h.Update(nil, out)
		assert.ErrorContains(t, err, c.want)
		assert.Empty(t, progress)
	}
}
