//go:build linux && cgo

package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/internal/testing/schematest"
)

func constrained(c host.Constraint, n int) host.Request {
	return host.Request{Prompt: host.Text("answer: 12 12 12"), Params: host.Params{Constraint: &c, N: n, Seed: new(int64(1)), MaxTokens: 200}}
}

func TestConstraintsHoldOnEveryDeviceAndRevision(t *testing.T) {
	useStandIn(t)
	requests := map[string]host.Request{
		`^(茶|🍵){3}-[12 ]{5,9}$`:   constrained(host.Constraint{Regex: `(茶|🍵){3}-[12 ]{5,9}`}, 3),
		`^(yes|yes, but|no)$`:     constrained(host.Constraint{Choices: []string{"yes", "yes, but", "no"}}, 3),
		`^\s*\[\s*[7-9]\s*\]\s*$`: constrained(host.Constraint{JSONSchema: []byte(`{"type": "array", "minItems": 1, "maxItems": 1, "items": {"type": "integer", "minimum": 7, "maximum": 9}}`)}, 3),
		`^(\(x\)|\(\(y\)\))!$`:    constrained(host.Constraint{Grammar: "root ::= \"(\" inner \")!\"\ninner ::= \"x\" | \"(y)\""}, 3),
		`^<f>n=[7-9]</f>$`:        constrained(host.Constraint{Parts: []host.Part{{Tag: "<f>"}, {Text: "n="}, {JSONSchema: []byte(`{"enum": [7, 8, 9]}`)}, {Text: "</f>"}}}, 3),
	}
	for _, device := range []string{"cpu", "ascend"} {
		for revision := 1; revision <= 4; revision++ {
			t.Run(fmt.Sprint(device, revision), func(t *testing.T) {
				cfg := host.Config{Model: fixture.Load(t, "llama").Dir, Device: device, MaxNumSeqs: 4, MaxNumBatchedTokens: 8, MaxModelLen: 256}
				cfg.Plugins.Revision = revision
				engine := start(t, cfg)
				for pattern, request := range requests {
					free := host.Request{Prompt: request.Prompt, Params: host.Params{MaxTokens: 9, IgnoreEOS: true}}
					outputs, err := engine.Generate(t.Context(), free, request)
					require.NoError(t, err)
					assert.Len(t, outputs[0].Tokens, 9)
					for _, out := range outputs[1:] {
						assert.Equal(t, host.FinishStop, out.FinishReason)
						assert.Regexp(t, pattern, out.Text)
					}
				}
				assert.Zero(t, engine.Stats().PluginRestarts)
			})
		}
	}
}

func TestAConstraintStartsAfterItsMarker(t *testing.T) {
	engine := start(t, host.Config{Model: fixture.Load(t, "llama").Dir, Device: "cpu"})
	marker, err := engine.Tokenize(host.RawText("~"))
	require.NoError(t, err)
	request := constrained(host.Constraint{Regex: `[0-9]{4}`, After: "~~"}, 8)
	request.Params.LogitBias = map[int32]float64{marker[0]: 6, fixture.EOS: 100}
	outputs, err := engine.Generate(t.Context(), request)
	require.NoError(t, err)
	thought := 0
	for _, out := range outputs {
		thinking, answer, _ := strings.Cut(out.Text, "~~")
		thought += len(thinking)
		assert.Regexp(t, `^[0-9]{4}$`, answer, "the sample cannot end while it thinks")
	}
	assert.Positive(t, thought)
}

func TestATagIsItsSpecialToken(t *testing.T) {
	engine := start(t, host.Config{Model: fixture.Load(t, "llama").Dir, Device: "cpu"})
	const special = 1 // <|im_start|>
	tag, err := engine.Detokenize([]int32{special})
	require.NoError(t, err)
	request := constrained(host.Constraint{Parts: []host.Part{{Text: "a"}, {Tag: tag}, {Text: "b"}, {Until: tag}}}, 1)
	request.Params.KeepSpecialTokens, request.Params.LogitBias = true, map[int32]float64{special: 100}
	outputs, err := engine.Generate(t.Context(), request)
	require.NoError(t, err)
	assert.Equal(t, "a"+tag+"b"+tag, outputs[0].Text)
	assert.Contains(t, outputs[0].Tokens, int32(special))
}

func TestAKeywordThatCannotBeEnforcedIsNamed(t *testing.T) {
	engine := start(t, host.Config{Model: fixture.Load(t, "llama").Dir, Device: "cpu"})
	_, err := engine.Generate(t.Context(), constrained(host.Constraint{JSONSchema: []byte(`{"type": "array", "$dynamicRef": "#a"}`)}, 1))
	require.ErrorAs(t, err, new(*host.RequestError))
	assert.ErrorContains(t, err, "$dynamicRef")
}

func TestEveryStoppedOutputValidatesUnderItsSchema(t *testing.T) {
	schemas := schematest.Schemas(200)
	requests := make([]host.Request, len(schemas))
	for i, schema := range schemas {
		requests[i] = constrained(host.Constraint{JSONSchema: schema}, 1)
		requests[i].Params.Seed, requests[i].Params.MaxTokens = new(int64(i)), 300
	}
	engine := start(t, host.Config{Model: fixture.Load(t, "llama").Dir, Device: "cpu", SpeculativeConfig: fourDrafts})
	// Left to itself, a random model seldom ends a string.
	quote, err := engine.Tokenize(host.RawText(`"`))
	require.NoError(t, err)
	for i := range requests {
		requests[i].Params.LogitBias = map[int32]float64{quote[0]: 4}
	}
	outputs, err := engine.Generate(t.Context(), requests...)
	require.NoError(t, err)

	stopped := 0
	for i, out := range outputs {
		if out.FinishReason == host.FinishStop {
			stopped++
			assert.NoError(t, schematest.Validate(schemas[i], []byte(out.Text)), "%s\n%s", schemas[i], out.Text)
		}
	}
	t.Logf("%d of %d outputs ended with stop", stopped, len(outputs))
	assert.Greater(t, stopped, 150)
}
