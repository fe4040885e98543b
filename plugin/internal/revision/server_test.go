package revision_test

import (
	"errors"
	"fmt"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/types/dynamicpb"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/revision"
	"github.com/belay-engine/belay/plugin/internal/session"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// recorder is a platform and its worker. It gives the scenario's results, and
// records the arguments of each call.
type recorder struct {
	groups    []plugin.CacheGroup
	turns     []turn
	draftsErr error
	current   turn
	calls     []any
}

func newRecorder() *recorder { return &recorder{groups: []plugin.CacheGroup{group(2)}, turns: turns()} }

func (r *recorder) record(call any)              { r.calls = append(r.calls, call) }
func (r *recorder) Describe() plugin.Description { return description() }
func (r *recorder) WarmUp() error                { r.record("WarmUp"); return nil }
func (r *recorder) Close() error                 { r.record("Close"); return nil }

func (r *recorder) Configure(cfg plugin.Config) (plugin.Setup, error) {
	r.record(cfg)
	return setup(), nil
}

func (r *recorder) NewWorker(cfg plugin.Config) (plugin.Worker, error) {
	r.record(cfg)
	return r, nil
}

func (r *recorder) LoadModel() ([]plugin.CacheGroup, error) { return r.groups, nil }
func (r *recorder) AvailableMemory() (int64, error)         { return availableMemory, nil }

func (r *recorder) InitCache(cfg plugin.CacheConfig) (plugin.Limits, error) {
	r.record(cfg)
	return limits(), nil
}

func (r *recorder) Execute(step *plugin.Step) error {
	r.record(*step)
	r.current, r.turns = r.turns[0], r.turns[1:]
	if r.current.refusal != "" {
		return plugin.Refuse("%s", r.current.refusal)
	}
	return nil
}

func (r *recorder) Sample(masks []plugin.Mask) (*plugin.Output, error) {
	r.record(masks)
	out := r.current.output
	out.Drafts = nil
	return &out, nil
}

func (r *recorder) TakeDrafts() ([]plugin.Draft, error) { return r.current.output.Drafts, r.draftsErr }

// rawHost sends a plugin's shim exactly the messages that it is given.
type rawHost struct {
	t      *testing.T
	conn   *grpc.ClientConn
	stream grpc.ClientStream
}

func playHost(t *testing.T, r revision.Revision, p plugin.Platform) *rawHost {
	s, server := session.New(p), grpc.NewServer()
	shim.RegisterPlatform(server, s)
	r.Register(server, s)
	go func() { _ = s.Run(t.Context()) }()
	return &rawHost{t: t, conn: connect(t, server)}
}

// send checks the answers against the transcript's, up to the first status that
// is an error.
func (h *rawHost) send(transcript ...exchange) error {
	h.t.Helper()
	for _, e := range transcript {
		got := dynamicpb.NewMessage(e.method.Output())
		var err error
		if e.method.IsStreamingClient() {
			if h.stream == nil {
				h.stream, err = h.conn.NewStream(h.t.Context(), &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, e.path())
				require.NoError(h.t, err)
			}
			require.NoError(h.t, h.stream.SendMsg(e.request))
			err = h.stream.RecvMsg(got)
		} else {
			if e.method.Name() == "CloseWorker" {
				require.NoError(h.t, h.stream.CloseSend())
				require.ErrorIs(h.t, h.stream.RecvMsg(got), io.EOF)
			}
			err = h.conn.Invoke(h.t.Context(), e.path(), e.request, got)
		}
		if err != nil {
			return err
		}
		assertMessage(h.t, e.response, got)
	}
	return nil
}

// before splits a transcript before its first call of one of the methods.
func before(transcript []exchange, methods ...string) (head, rest []exchange) {
	i := slices.IndexFunc(transcript, func(e exchange) bool { return slices.Contains(methods, string(e.method.Name())) })
	return transcript[:i], transcript[i:]
}

// wantCalls lists what the worker must be given in the whole scenario.
func wantCalls(revision int) []any {
	carried := carriedBy(revision)
	calls := []any{userConfig(), setup().Config, carried.cache, "WarmUp"}
	for _, turn := range turns() {
		for i := range turn.step.Cached {
			r, known := &turn.step.Cached[i], carried.known[0]
			r.NumOutput, r.TokenStart, r.Tokens = known.numOutput, known.tokenStart, known.tokens
			carried.known = carried.known[1:]
		}
		calls = append(calls, turn.step)
		if turn.refusal == "" && !turn.step.Empty() {
			calls = append(calls, turn.masks)
		}
	}
	return append(calls, "Close")
}

func TestPluginSideFollowsTheTranscript(t *testing.T) {
	eachRevision(t, func(t *testing.T, r revision.Revision) {
		worker := newRecorder()
		require.NoError(t, playHost(t, r, worker).send(readTranscript(t, r.Number)...))
		assert.Equal(t, wantCalls(r.Number), worker.calls)
	})
}

func TestMalformedStepsAreRefusedAndChangeNothing(t *testing.T) {
	const rev2 = "ids: 1 num_computed: 1 num_scheduled: 1 "
	const rev3 = rev2 + "num_output: 0 "
	for _, c := range []struct {
		revision      int
		request, want string
	}{
		{1, "new_requests {}", "an entry of new_requests has no request"},
		{1, "new_requests { request { id: 4 } }", "new request 4 has no sampling"},
		{1, "masks {}", "step 0 has masks but schedules no request"},
		{2, "new_requests {}", "an entry of new_requests has no request"},
		{2, "cached { ids: 1 }", "the cached requests have 1 ids, but num_computed has 0 entries"},
		{2, "cached { num_scheduled: 1 }", "the cached requests have 0 ids, but num_scheduled has 1 entries"},
		{2, "cached {" + rev2 + "}", "the cached requests have 1 ids, but resumed has 0 entries"},
		{2, "cached {" + rev2 + "resumed: true }", "the cached requests have 1 ids, but new_blocks has 0 entries"},
		{2, "cached {" + rev2 + "resumed: true new_blocks {} }", "the cached requests have 1 ids, but drafts has 0 entries"},
		{3, "", "the request for step 0 holds no call"},
		{3, "sample {}", "Sample is out of order: step 0 does not wait to be sampled"},
		{3, "take_drafts {}", "TakeDrafts is out of order: step 0 was not just sampled"},
		{3, "execute { new_requests {} } sample {}", "an entry of new_requests has no request"},
		{3, "execute { cached { ids: 1 } }", "the cached requests have 1 ids, but num_computed has 0 entries"},
		{3, "execute { cached { num_scheduled: 1 } }", "the cached requests have 0 ids, but num_scheduled has 1 entries"},
		{3, "execute { cached {" + rev2 + "} }", "the cached requests have 1 ids, but num_output has 0 entries"},
		{3, "execute { cached {" + rev2 + "num_output: -1 } }", "request 1 has num_output -1"},
		{3, "execute { cached {" + rev3 + "resumed_ids: 1 } }", "resumed request 1 is missing from all_tokens"},
		{3, "execute { cached {" + rev3 + "resumed_ids: 2 } }", "resumed_ids names request 2, which is not among the cached requests"},
		{3, "execute { cached { new_blocks { key: 2 } } }", "new_blocks names request 2, which is not among the cached requests"},
		{3, "execute { cached { drafts { key: 2 } } }", "drafts names request 2, which is not among the cached requests"},
		{3, "execute { cached { all_tokens { key: 2 } } }", "all_tokens names request 2, which is not among the cached requests"},
		{4, "", "the request for step 0 has no execute"},
		{4, "execute { cached { ids: 1 } }", "the cached requests have 1 ids, but num_computed has 0 entries"},
		{4, "execute {} masks {}", "step 0 has masks but schedules no request"},
		{4, "execute {} ahead: 0", "step 0: the cached requests have 0 ids, but ahead has 1 entries"},
		{4, "execute { cached {" + rev3 + "} } ahead: 0", "step 0: request 1 is ahead, but no step has just given it a token"},
	} {
		t.Run(fmt.Sprint(c.revision, " ", c.want), func(t *testing.T) {
			worker := newRecorder()
			head, rest := before(readTranscript(t, c.revision), "Execute", "Step")
			bad := stepExchange(t, c.revision, c.request, fmt.Sprintf("error { message: %q refused: true }", c.want))
			require.NoError(t, playHost(t, numbered(c.revision), worker).send(slices.Concat(head, []exchange{bad}, rest)...))
			assert.Equal(t, wantCalls(c.revision), worker.calls)
		})
	}
}

func requireRefusal(t *testing.T, err error, want string) {
	t.Helper()
	require.Equal(t, codes.FailedPrecondition, status.Code(err), err)
	require.Equal(t, want, status.Convert(err).Message())
}

func TestMalformedLifeCycleCallsAreRefusedAndChangeNothing(t *testing.T) {
	for _, c := range []struct {
		revision              int
		method, request, want string
	}{
		{1, "Configure", "", "the message has no config"},
		{1, "InitWorker", "batch {}", "the message has no config"},
		{1, "InitWorker", "config {}", "InitWorker has no batch set-up"},
		{1, "InitWorker", "config { cache { block_size: 4 } } batch { max_model_len: 9 max_num_blocks_per_req: 2 }",
			"2 blocks of 4 tokens cannot hold a request of 9"},
		{2, "InitWorker", "", "the message has no config"},
		{2, "InitCache", "", "InitCache has no batch set-up"},
		{3, "InitWorker", "", "the message has no config"},
		{3, "InitCache", "", "InitCache has no batch set-up"},
		{3, "InitCache", "batch { block_sizes: [4, 4] kernel_block_sizes: 2 }", "2 block_sizes have 1 kernel_block_sizes"},
	} {
		t.Run(fmt.Sprint(c.revision, " ", c.want), func(t *testing.T) {
			worker := newRecorder()
			host := playHost(t, numbered(c.revision), worker)
			head, rest := before(readTranscript(t, c.revision), c.method)
			require.NoError(t, host.send(head...))
			requireRefusal(t, host.send(newExchange(t, c.revision, c.method, c.request, "")), c.want)
			require.NoError(t, host.send(rest...))
			assert.Equal(t, wantCalls(c.revision), worker.calls)
		})
	}
}

func TestRevision1PluginRefusesSeveralCacheGroups(t *testing.T) {
	const want = "the model has 2 KV cache groups, but host API revision 1 carries one: use a later revision"
	worker := newRecorder()
	worker.groups = append(worker.groups, group(0))
	host := playHost(t, numbered(1), worker)
	head, rest := before(readTranscript(t, 1), "LoadModel")
	require.NoError(t, host.send(head...))
	requireRefusal(t, host.send(rest[0]), want)
	requireRefusal(t, host.send(rest[1:]...), want) // at InitCache
}

func TestAWorkersBadResultIsAFailure(t *testing.T) {
	for want, spoil := range map[string]func(*recorder){
		"the worker sampled step 1 and returned the output of step 8": func(r *recorder) { r.turns[0].output.StepID = 8 },
		"no draft model": func(r *recorder) { r.draftsErr = plugin.Refuse("no draft model") },
	} {
		eachRevision(t, func(t *testing.T, r revision.Revision) {
			worker := newRecorder()
			spoil(worker)
			raw := playHost(t, r, worker)
			host, err := r.Connect(t.Context(), raw.conn)
			require.NoError(t, err)
			head, rest := before(readTranscript(t, r.Number), "InitWorker")
			middle, _ := before(rest[1:], "Execute", "Step")
			require.NoError(t, errors.Join(raw.send(head...), host.InitWorker(t.Context(), setup().Config), raw.send(middle...)))

			await, err := host.Submit(&turns()[0].step, nil)
			require.NoError(t, err)
			_, err = await()
			require.EqualError(t, err, want)
			require.NotErrorIs(t, err, plugin.ErrRefused)
		})
	}
}
