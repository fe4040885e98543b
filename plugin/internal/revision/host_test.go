package revision_test

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/types/dynamicpb"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/revision"
	"github.com/belay-engine/belay/plugin/internal/shim"
)

// playPlugin returns a host's shims, connected to a plugin that expects exactly
// the transcript's messages and gives its answers.
func playPlugin(t *testing.T, r revision.Revision, transcript ...exchange) (shim.Platform, shim.Host) {
	rest := make(chan exchange, len(transcript))
	for _, e := range transcript {
		rest <- e
	}
	close(rest)
	t.Cleanup(func() { assert.Empty(t, rest, "the host left messages unsent") })

	conn := connect(t, grpc.NewServer(grpc.UnknownServiceHandler(func(_ any, stream grpc.ServerStream) error {
		path, _ := grpc.MethodFromServerStream(stream)
		for {
			var raw emptypb.Empty // keeps every field as unknown bytes
			if stream.RecvMsg(&raw) != nil {
				return nil
			}
			e, ok := <-rest
			if !assert.True(t, ok, "one message too many, to %s", path) || !assert.Equal(t, e.path(), path) {
				return nil
			}
			got := dynamicpb.NewMessage(e.method.Input())
			assert.NoError(t, proto.Unmarshal(raw.ProtoReflect().GetUnknown(), got))
			assertMessage(t, e.request, got)
			if err := stream.SendMsg(e.response); err != nil {
				return err
			}
		}
	})))
	host, err := r.Connect(t.Context(), conn)
	require.NoError(t, err)
	return shim.NewPlatform(conn), host
}

func TestHostSideFollowsTheTranscript(t *testing.T) {
	eachRevision(t, func(t *testing.T, r revision.Revision) {
		platform, host := playPlugin(t, r, readTranscript(t, r.Number)...)
		ctx := t.Context()
		expect := func(want any) func(any, error) {
			return func(got any, err error) {
				t.Helper()
				require.NoError(t, err)
				assert.Equal(t, want, got)
			}
		}
		expect(description())(platform.Describe(ctx))
		expect(setup())(platform.Configure(ctx, userConfig()))
		require.NoError(t, host.InitWorker(ctx, setup().Config))
		expect([]plugin.CacheGroup{carriedBy(r.Number).group})(host.LoadModel(ctx))
		expect(availableMemory)(platform.AvailableMemory(ctx))
		expect(limits())(host.InitCache(ctx, cacheConfig(2)))
		require.NoError(t, platform.WarmUp(ctx))

		for _, turn := range turns() {
			var masks func() []plugin.Mask
			if turn.masks != nil {
				masks = func() []plugin.Mask { return turn.masks }
			}
			await, err := host.Submit(&turn.step, masks)
			require.NoError(t, err)
			if turn.refusal == "" {
				expect(&turn.output)(await())
				continue
			}
			_, err = await()
			require.ErrorIs(t, err, plugin.ErrRefused)
			require.EqualError(t, err, turn.refusal)
		}
		require.NoError(t, platform.CloseWorker(ctx))
	})
}

func TestMalformedAnswersAreErrors(t *testing.T) {
	step := plugin.Step{New: make([]plugin.NewRequest, 1)}
	for answer, want := range map[string]string{
		"step_id: 9 output {}": "it is for step 9, not step 0",
		"":                     "step 0 has no output",
		"output { requests { logprobs { top_tokens: [1, 2] top_logprobs: -1 } } }": "2 top_tokens have 1 top_logprobs",
		"output { requests { prompt_logprobs { top_logprobs: -1 } } }":             "0 top_tokens have 1 top_logprobs",
	} {
		eachRevision(t, func(t *testing.T, r revision.Revision) {
			_, host := playPlugin(t, r, stepExchange(t, r.Number, map[int]string{
				1: "new_requests { request { sampling {} } }",
				2: "new_requests { request { sampling {} } blocks {} }",
				3: "execute { new_requests { request { sampling {} } blocks {} } } sample {}",
				4: "execute { new_requests { request { sampling {} } blocks {} } }",
			}[r.Number], answer))
			await, err := host.Submit(&step, nil)
			require.NoError(t, err)
			_, err = await()
			require.EqualError(t, err, "malformed answer from the plugin: "+want)
			require.NotErrorIs(t, err, plugin.ErrRefused)
		})
	}
}

func TestMalformedLifeCycleAnswersAreErrors(t *testing.T) {
	platform, host := playPlugin(t, numbered(1),
		newExchange(t, 1, "Configure", "config { scheduler {} cache {} }", ""),
		newExchange(t, 1, "LoadModel", "", ""))
	_, err := platform.Configure(t.Context(), plugin.Config{})
	require.EqualError(t, err, "malformed answer from the plugin: Configure returned no config")
	_, err = host.LoadModel(t.Context())
	require.EqualError(t, err, "malformed answer from the plugin: LoadModel returned no cache")

	_, host = playPlugin(t, numbered(3), newExchange(t, 3, "LoadModel", "", "groups {} kernel_block_sizes: [1, 2]"))
	_, err = host.LoadModel(t.Context())
	require.EqualError(t, err, "malformed answer from the plugin: 1 groups have 2 kernel_block_sizes")
}

func TestRevision1HostRefusesWhatItCannotCarry(t *testing.T) {
	_, host := playPlugin(t, numbered(1), readTranscript(t, 1)[2])
	require.NoError(t, host.InitWorker(t.Context(), setup().Config))

	larger := cacheConfig()
	larger.MaxNumBatchedTokens++
	_, err := host.InitCache(t.Context(), larger)
	require.ErrorIs(t, err, plugin.ErrRefused)
	require.ErrorContains(t, err, "6 a step cannot grow to 3, 30 and 7")

	_, err = host.Submit(&plugin.Step{New: []plugin.NewRequest{{ID: 5, Blocks: [][]int32{{1}, {2}}}}}, nil)
	require.ErrorIs(t, err, plugin.ErrRefused)
	require.EqualError(t, err, "request 5 has blocks in 2 cache groups, but host API revision 1 carries one")
}

func TestRevision1EchoesOnlyTokensThatTheHostHas(t *testing.T) {
	_, host := playPlugin(t, numbered(1), stepExchange(t, 1, `
		cached_requests { num_computed: 1  num_scheduled: 4  new_token_ids: 6 }
		cached_requests { num_computed: 2  num_scheduled: 1 }
		cached_requests { num_computed: -1  num_scheduled: 2 }
		cached_requests { num_scheduled: -1 }`, "output {}"))
	var step plugin.Step
	for _, w := range []plugin.Work{work(1, 4), work(2, 1), work(-1, 2), work(0, -1)} {
		step.Cached = append(step.Cached, plugin.CachedRequest{Work: w, Tokens: []int32{5, 6}})
	}
	await, err := host.Submit(&step, nil)
	require.NoError(t, err)
	_, err = await()
	require.NoError(t, err)
}
