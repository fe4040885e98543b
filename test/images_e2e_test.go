//go:build e2e && linux && cgo

package test

import (
	"encoding/json"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
)

func TestRealSmolVLMInFloat32EqualsTransformers(t *testing.T) {
	const dir = "../testdata/smolvlm/"
	var want struct {
		Model string
		Cases []struct {
			realCase
			Picture, Question string
			Kwargs            json.RawMessage
		}
	}
	data, err := os.ReadFile(dir + "expected.json")
	require.NoError(t, err)
	require.NoError(t, json.Unmarshal(data, &want))
	require.Len(t, want.Cases, 4)

	engines := map[string]*host.Engine{}
	for _, c := range want.Cases {
		kwargs := string(c.Kwargs)
		if engines[kwargs] == nil {
			engines[kwargs] = startFromHub(t, host.Config{
				Model: want.Model, Device: "cpu", DType: "float32", MaxModelLen: 512, MaxNumSeqs: 1, Images: host.ImageConfig{ProcessorKwargs: kwargs},
			})
		}
		outputs, err := engines[kwargs].Generate(t.Context(), host.Request{
			Prompt: host.Chat{Messages: []host.Message{{Role: "user", Parts: []host.ContentPart{{Image: imageFile(t, dir+c.Picture)}, {Text: c.Question}}}}},
			Params: host.Params{Temperature: new(0.0), MaxTokens: len(c.Tokens), Logprobs: new(0)},
		})
		require.NoError(t, err)
		assert.Equal(t, c.PromptTokens, outputs[0].PromptTokens, c.Picture)
		require.Equal(t, c.Tokens, outputs[0].Tokens, "%s: %q", c.Picture, outputs[0].Text)
		var d deviation
		d.add(t, c.Logprobs, outputs[0].Logprobs)
		t.Logf("%s: %d prompt tokens, %q; logprobs differ by %.2g at worst", c.Picture, len(c.PromptTokens), outputs[0].Text, d.worst)
		bound := float32Tolerance.worst
		if c.Picture == "house.jpg" {
			bound = 0.02 // A JPEG's pixels differ a little from Pillow's.
		}
		assert.Less(t, d.worst, bound, c.Picture)
	}
}
