package host_test

import (
	"io"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/host/internal/budget"
	"github.com/belay-engine/belay/internal/testing/scripted"
)

func collect(t *testing.T, stream *host.Stream) []host.Output {
	outputs := make([]host.Output, stream.Samples())
	for {
		piece, err := stream.Recv()
		if err == io.EOF {
			return outputs
		}
		require.NoError(t, err)
		outputs[piece.Index].Append(piece)
	}
}

// The test makes masks late by taking every turn in which they could be computed.
func TestALateMaskDelaysOnlyItsSampleAndIsNotThePluginsHang(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{StepTime: 5 * time.Millisecond})
	cfg.StepTimeout, cfg.MaxModelLen = time.Second, 1024
	engine := start(t, cfg)
	constrained := seeded(1, 200)
	constrained.Params.N, constrained.Params.Constraint = 3, &host.Constraint{Regex: `[0-9]+`}
	constrained.Params.IgnoreEOS = true

	ctx, account := budget.New(1 << 30).Open(t.Context())
	stream, err := engine.Stream(ctx, constrained)
	require.NoError(t, err)
	defer stream.Close()
	var turns []*budget.Turn
	for range max(1, runtime.GOMAXPROCS(0)/2) {
		turn, err := account.Turn(ctx, 0)
		require.NoError(t, err)
		turns = append(turns, turn)
	}

	assert.Len(t, generate(t, engine, seeded(2, 250))[0].Tokens, 250, "that takes longer than the step timeout")
	stats := engine.Stats()
	assert.Zero(t, stats.PluginRestarts)
	assert.Equal(t, 3, stats.Running+stats.Waiting)

	// A sample that sits out also outlives the plugin.
	require.NoError(t, syscall.Kill(stats.PluginPID, syscall.SIGKILL))
	generate(t, engine, seeded(2, 1))
	for _, turn := range turns {
		turn.End()
	}
	got := collect(t, stream)
	for i, want := range generate(t, engine, constrained) {
		assert.Equal(t, want.Tokens, got[i].Tokens)
		assert.Regexp(t, `^[0-9]{200,}$`, got[i].Text)
	}
}

func TestBadWordsHoldThroughACrash(t *testing.T) {
	t.Parallel()
	cfg := scriptedConfig(t, scripted.Script{Alphabet: byteTokens(t, "#%"), StepTime: 2 * time.Millisecond})
	cfg.MaxModelLen = 1024
	engine := start(t, cfg)
	request := seeded(1, 500)
	require.Contains(t, generate(t, engine, seeded(1, 50))[0].Text, "#%#")

	request.Params.BadWords = []string{"#%#"}
	stream, err := engine.Stream(t.Context(), request)
	require.NoError(t, err)
	defer stream.Close()
	first, err := stream.Recv()
	require.NoError(t, err)
	require.NoError(t, syscall.Kill(engine.Stats().PluginPID, syscall.SIGKILL))
	text := first.Text + collect(t, stream)[0].Text
	assert.NotContains(t, text, "#%#")
	assert.Equal(t, generate(t, engine, request)[0].Text, text)
	assert.EqualValues(t, 1, engine.Stats().PluginRestarts)
}

func TestAPromptThatEndsWithinACharacterAddsNothingToAConstrainedText(t *testing.T) {
	t.Parallel()
	prompt := byteTokens(t, "茶")[:2]
	engine := start(t, scriptedConfig(t, scripted.Script{}))
	for _, out := range generate(t, engine, host.Request{Prompt: host.Tokens(prompt), Params: host.Params{N: 2, Constraint: &host.Constraint{Choices: []string{"tea"}}}}) {
		assert.Equal(t, "tea", out.Text)
	}
}

func TestAPromptIsScoredOnceWhateverNIs(t *testing.T) {
	t.Parallel()
	record := filepath.Join(t.TempDir(), "record")
	cfg := scriptedConfig(t, scripted.Script{Record: record})
	cfg.MaxNumSeqs, cfg.MaxNumBatchedTokens = 8, 8
	engine := start(t, cfg)
	prompt := host.Tokens{5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22}
	for _, constraint := range []*host.Constraint{nil, {Regex: `[0-9]+`}} {
		for _, out := range generate(t, engine, host.Request{Prompt: prompt, Params: host.Params{N: 16, MaxTokens: 2, PromptLogprobs: new(1), Constraint: constraint}}) {
			require.Len(t, out.PromptLogprobs, len(prompt)-1)
			for i, scores := range out.PromptLogprobs {
				assert.Equal(t, prompt[i+1], scores.Token)
			}
		}
	}
	data, err := os.ReadFile(record)
	require.NoError(t, err)
	assert.Equal(t, 2, strings.Count(string(data), `"PromptLogprobs":true`))
}
