package revision_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// aheadTurn is a turn of testdata/ahead.textproto.
type aheadTurn struct {
	turn
	// completed holds the cached requests as the worker must get them. If withheld, it must not get the step.
	completed []plugin.CachedRequest
	withheld  bool
}

func aheadTurns() []aheadTurn {
	type ids = []int32
	type requests = []plugin.CachedRequest
	fresh := func(id plugin.RequestID, prompt ids, scheduled int, block, state int32, stops ...int32) plugin.NewRequest {
		return plugin.NewRequest{ID: id, Work: work(0, scheduled), Prompt: prompt, Blocks: []ids{{block}, {plugin.NoBlock, state}}, Sampling: plugin.Sampling{StopTokens: stops}}
	}
	cached := func(id plugin.RequestID, w plugin.Work, output int, blocks ids, states ...int32) plugin.CachedRequest {
		return plugin.CachedRequest{ID: id, Work: w, NumOutput: output, Blocks: []ids{blocks, states}}
	}
	ahead := func(id plugin.RequestID, computed, output, maxDrafts int, blocks ids, states ...int32) plugin.CachedRequest {
		r := cached(id, work(computed, 1), output, blocks, states...)
		r.Ahead, r.MaxDrafts = true, maxDrafts
		return r
	}
	drafts := []plugin.Capability{plugin.VerifyDrafts}
	return []aheadTurn{{turn: turn{
		step: plugin.Step{ID: 1, New: []plugin.NewRequest{fresh(10, ids{1, 2, 3}, 3, 0, 0, 99), fresh(20, ids{4}, 1, 1, 1, 7), fresh(30, ids{5}, 1, 2, 2)}},
		output: plugin.Output{
			StepID:   1,
			Requests: []plugin.RequestOutput{{ID: 10, Tokens: ids{11}}, {ID: 20, Tokens: ids{21}}, {ID: 30, Tokens: ids{31}}},
			Drafts:   []plugin.Draft{{ID: 10, Tokens: ids{12, 13}}, {ID: 20, Tokens: ids{22, 23}}},
		},
	}}, {turn: turn{
		step: plugin.Step{ID: 2, Requires: drafts, Cached: requests{ahead(10, 3, 1, 2, ids{3}, 0, 3, 4), ahead(20, 1, 1, 1, nil, 1, 5), ahead(30, 1, 1, 0, nil, 2)}},
		output: plugin.Output{
			StepID:   2,
			Requests: []plugin.RequestOutput{{ID: 10, Tokens: ids{12, 40}}, {ID: 20, Tokens: ids{22, 7}}, {ID: 30, Failure: "the logits are not numbers"}},
			Drafts:   []plugin.Draft{{ID: 10, Tokens: ids{41}}},
		},
	}, completed: requests{cached(10, work(3, 3, 12, 13), 1, ids{3}, 0, 0, 3, 4), cached(20, work(1, 2, 22), 1, nil, 1, 1, 5), cached(30, work(1, 1), 1, nil, 2, 2)},
	}, {turn: turn{
		step: plugin.Step{
			ID: 3, Requires: drafts, New: []plugin.NewRequest{fresh(40, ids{6, 7, 8}, 2, 5, 6)},
			Cached: requests{ahead(10, 4, 2, 2, ids{4}, 0, 3, 4), ahead(20, 2, 2, 1, nil, 1, 5), ahead(30, 2, 2, 0, nil, 2)},
		},
		output: plugin.Output{StepID: 3, Requests: []plugin.RequestOutput{{ID: 40}, {ID: 10, Tokens: ids{41, 42}}}},
	}, completed: requests{cached(10, work(5, 2, 41), 3, ids{4}, 3, 3, 0)},
	}, {turn: turn{
		step:    plugin.Step{ID: 4, Requires: []plugin.Capability{plugin.LoRA}, Cached: requests{ahead(10, 6, 4, 0, nil, 3, 0)}},
		refusal: "unknown capability lora",
	}, completed: requests{cached(10, work(7, 1), 5, nil, 0, 0)},
	}, {turn: turn{
		step:    plugin.Step{ID: 5, Cached: requests{ahead(10, 8, 6, 0, nil, 0)}},
		refusal: "step 5: request 10 is ahead, but it starts at position 8, and its last step ended at 6",
	}, withheld: true,
	}, {turn: turn{
		step:   plugin.Step{ID: 6, Finished: []plugin.RequestID{20, 30}, Cached: requests{cached(40, work(2, 1), 0, nil, 6, 6), ahead(10, 6, 4, 0, nil, 3, 0)}},
		masks:  []plugin.Mask{{ID: 40, Words: []uint32{2, 0}}},
		output: plugin.Output{StepID: 6, Requests: []plugin.RequestOutput{{ID: 40, Tokens: ids{1}}, {ID: 10, Tokens: ids{99}}}},
	}, completed: requests{cached(40, work(2, 1), 0, nil, 6, 6), cached(10, work(7, 1), 5, nil, 0, 0)},
	}, {turn: turn{
		step:   plugin.Step{ID: 7, Finished: []plugin.RequestID{40}, Cached: requests{ahead(10, 8, 6, 0, nil, 0)}},
		output: plugin.Output{StepID: 7},
	}}}
}

func TestHostSideSendsRequestsAhead(t *testing.T) {
	_, host := playPlugin(t, numbered(4), readExchanges(t, 4, "ahead")...)
	turns := aheadTurns()
	submit := func(turn aheadTurn) shim.Await {
		await, err := host.Submit(&turn.step, func() []plugin.Mask { return turn.masks })
		require.NoError(t, err)
		return await
	}
	awaits := []shim.Await{submit(turns[0])}
	for i, turn := range turns {
		if i+1 < len(turns) {
			awaits = append(awaits, submit(turns[i+1]))
		}
		out, err := awaits[i]()
		if turn.refusal != "" {
			require.ErrorIs(t, err, plugin.ErrRefused)
			require.EqualError(t, err, turn.refusal)
			continue
		}
		require.NoError(t, err)
		assert.Equal(t, &turn.output, out)
	}
}

// assertCompletes sends the steps to a warm plugin, whose worker must get those of [aheadTurns].
func assertCompletes(t *testing.T, steps []exchange) {
	worker := &recorder{groups: []plugin.CacheGroup{group(0), {Kind: plugin.RecurrentState}}}
	var want []any
	for _, turn := range aheadTurns() {
		if turn.step.Cached = turn.completed; !turn.withheld {
			worker.turns, want = append(worker.turns, turn.turn), append(want, turn.step)
		}
		if turn.refusal == "" && !turn.step.Empty() {
			want = append(want, turn.masks)
		}
	}
	head, _ := before(readTranscript(t, 4), "Step")
	_, load := before(head, "LoadModel")
	load[0] = newExchange(t, 4, "LoadModel", "", `kernel_block_sizes: [0, 0]
		groups { kind: "full_attention"  layers: 2  block_size: 4  page_bytes: 512 }  groups { kind: "state" }`)
	host := playHost(t, numbered(4), worker)
	require.NoError(t, host.send(head...))
	worker.calls = nil
	require.NoError(t, host.send(steps...))
	// As text, an empty list equals a nil one.
	text := func(call any) string { return fmt.Sprintf("%+v", call) }
	assert.Equal(t, shim.Map(want, text), shim.Map(worker.calls, text))
}

func TestPluginSideCompletesRequestsThatAreAhead(t *testing.T) {
	assertCompletes(t, readExchanges(t, 4, "ahead"))
}

func TestMalformedRequestsAheadAreRefusedAndChangeNothing(t *testing.T) {
	const (
		otherWork = "it is resumed, or has other work than one token and a count of drafts"
		next      = "ids: 10  num_computed: 6  num_output: 4 "
	)
	for _, c := range []struct{ cached, rest, want string }{
		{"ids: 11  num_computed: 6  num_output: 4  num_scheduled: 1", "ahead: 0", "request 11 is ahead, but no step has just given it a token"},
		{"ids: 40  num_computed: 2  num_output: 1  num_scheduled: 1", "ahead: 0", "request 40 is ahead, but no step has just given it a token"},
		{"ids: 10  num_computed: 7  num_output: 5  num_scheduled: 1", "ahead: 0", "request 10 is ahead, but it starts at position 7, and its last step ended at 6"},
		{next + "num_scheduled: 1", "ahead: [0, 0]", "the cached requests have 1 ids, but ahead has 2 entries"},
		{next + "num_scheduled: 1", "ahead: -2", "request 10 is ahead, but " + otherWork},
		{next + "num_scheduled: 2", "ahead: 1", "request 10 is ahead, but " + otherWork},
		{next + "num_scheduled: 1  drafts { key: 10  value { ids: 5 } }", "ahead: 1", "request 10 is ahead, but " + otherWork},
		{next + "num_scheduled: 1  resumed_ids: 10  all_tokens { key: 10  value { ids: 5 } }", "ahead: 0", "request 10 is ahead, but " + otherWork},
		{next + "num_scheduled: 1", "ahead: 0  masks { request_id: 10 }", "request 10 is ahead, but has a mask"},
		{next + "num_scheduled: 1  new_blocks { key: 10  value { groups {}  groups { ids: 3 } } }", "ahead: 0", "request 10 is ahead, but cache group 1 has only 1 blocks for its states"},
		{next + "num_scheduled: 1  new_blocks { key: 10  value { groups {}  groups { ids: [3, 0] } } }", "ahead: 2", "request 10 is ahead, but cache group 1 has only 2 blocks for its states"},
	} {
		t.Run(c.want, func(t *testing.T) {
			bad := stepExchange(t, 4, "execute { cached {"+c.cached+"} } "+c.rest, fmt.Sprintf(`error { message: "step 0: %s"  refused: true }`, c.want))
			assertCompletes(t, slices.Insert(readExchanges(t, 4, "ahead"), 3, bad))
		})
	}
}

func TestHostSideCarriesTheTimesFromRevision4(t *testing.T) {
	_, host := playPlugin(t, numbered(4), stepExchange(t, 4, "execute {}  timed: true", "times { began: 1  executed: 2  sampled: 3  drafted: 4 }"))
	await, err := host.Submit(&plugin.Step{Timed: true}, nil)
	require.NoError(t, err)
	out, err := await()
	require.NoError(t, err)
	assert.Equal(t, &plugin.StepTimes{Began: 1, Executed: 2, Sampled: 3, Drafted: 4}, out.Times)
}

func TestPluginSideTimesAStepForAnyWorker(t *testing.T) {
	worker := newRecorder()
	raw := playHost(t, numbered(4), worker)
	head, _ := before(readTranscript(t, 4), "Step")
	require.NoError(t, raw.send(head...))
	host, err := numbered(4).Connect(t.Context(), raw.conn)
	require.NoError(t, err)

	step, sent := turns()[0].step, time.Now().UnixNano()
	step.Timed = true
	await, err := host.Submit(&step, nil)
	require.NoError(t, err)
	out, err := await()
	require.NoError(t, err)
	assert.IsNonDecreasing(t, []int64{sent, out.Times.Began, out.Times.Executed, out.Times.Sampled, out.Times.Drafted, time.Now().UnixNano()})
	assert.Contains(t, worker.calls, turns()[0].step, "the worker's step is not marked")
}
