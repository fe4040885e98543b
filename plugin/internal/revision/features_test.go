package revision_test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/internal/revision"
)

// This file has the fields of pooling, images and LoRA. The transcripts lack them, and so
// show that a conversation without these features has none of their bytes.

const (
	hash      = "0123456789abcdefghijklmnopqrstuv"
	wireImage = `start: 1  len: 2  hash: "` + hash + `"  width: 4  height: 3  mean: [5, 6, 7]  std: [8, 9, 10]`
)

// featureTurns returns a step with controls alone, and one with a request that has every field.
func featureTurns() []turn {
	return []turn{{
		step: plugin.Step{ID: 1, Controls: plugin.Controls{
			UnloadAdapters: []plugin.AdapterID{3, 4},
			LoadAdapters:   []plugin.Adapter{{ID: 1<<64 - 1, Config: []byte("{}"), Weights: []byte{0, 255}}},
			Pixels:         []plugin.Pixels{{Hash: [32]byte([]byte(hash)), RGB: []byte{0, 128, 255}}},
		}},
		output: plugin.Output{StepID: 1},
	}, {
		step: plugin.Step{ID: 2, New: []plugin.NewRequest{{
			ID: 10, Work: work(0, 3), Prompt: []int32{1, 2, 3}, Blocks: [][]int32{{1}},
			Adapter: 1<<64 - 1, TokenTypes: []int32{0, 0, 1}, Labels: []int32{9, 8},
			Images: []plugin.Image{{
				Start: 1, Len: 2, Hash: [32]byte([]byte(hash)), Width: 4, Height: 3,
				Mean: [3]float32{5, 6, 7}, Std: [3]float32{8, 9, 10},
			}},
		}}},
		output: plugin.Output{StepID: 2, Requests: []plugin.RequestOutput{{ID: 10, Vector: []float32{0.5, -2}}}},
	}}
}

// execute wraps the fields of a step as a revision has them.
func execute(revision int, fields string) string {
	if revision >= 3 {
		return "execute {" + fields + "}"
	}
	return fields
}

// featureExchanges is featureTurns on the wire.
func featureExchanges(t *testing.T, revision int) []exchange {
	const controls = `controls { unload_adapters: [3, 4]  load_adapters { id: 18446744073709551615  config: "{}"  weights: "\x00\xff" }
		pixels { hash: "` + hash + `"  rgb: "\x00\x80\xff" } }`
	const request = `request {
		id: 10  prompt: [1, 2, 3]  num_scheduled: 3  sampling {}
		adapter_id: 18446744073709551615  token_types: [0, 0, 1]  labels: [9, 8]  images {` + wireImage + `} }`
	blocks, sample := "blocks { groups { ids: 1 } }", ""
	switch revision {
	case 1:
		blocks = "block_ids: 1"
	case 3:
		sample = "sample {}"
	}
	return []exchange{
		stepExchange(t, revision, "step_id: 1 "+execute(revision, controls), "step_id: 1"),
		stepExchange(t, revision, "step_id: 2 "+execute(revision, "new_requests {"+request+blocks+"}")+sample,
			"step_id: 2  output { requests { id: 10  vector: [0.5, -2] } }"),
	}
}

func TestHostSideCarriesTheFeatures(t *testing.T) {
	eachRevision(t, func(t *testing.T, r revision.Revision) {
		_, host := playPlugin(t, r, featureExchanges(t, r.Number)...)
		for _, turn := range featureTurns() {
			await, err := host.Submit(&turn.step, nil)
			require.NoError(t, err)
			out, err := await()
			require.NoError(t, err)
			assert.Equal(t, &turn.output, out)
		}
	})
}

func TestPluginSideCarriesTheFeatures(t *testing.T) {
	eachRevision(t, func(t *testing.T, r revision.Revision) {
		worker, want := newRecorder(), featureTurns()
		worker.turns = featureTurns()
		head, _ := before(readTranscript(t, r.Number), "Execute", "Step")
		host := playHost(t, r, worker)
		require.NoError(t, host.send(head...))
		worker.calls = nil

		const refusal = `error { message: "an image needs a hash of 32 bytes, and three each of mean and std" refused: true }`
		for good, bad := range map[string]string{"uv": "u", "[5, 6, 7]": "[5, 6]", "[8, 9, 10]": "[8, 9, 10, 11]"} {
			request := fmt.Sprintf("new_requests { request { sampling {} images {%s} } }", strings.Replace(wireImage, good, bad, 1))
			require.NoError(t, host.send(stepExchange(t, r.Number, execute(r.Number, request), refusal)))
		}
		require.NoError(t, host.send(featureExchanges(t, r.Number)...))
		assert.Equal(t, []any{want[0].step, want[1].step, want[1].masks}, worker.calls)
	})
}

// featured is a platform that takes any settings, and has every feature.
type featured struct{ *recorder }

func (featured) Configure(cfg plugin.Config) (plugin.Setup, error) {
	return plugin.Setup{Config: cfg, Model: plugin.Model{VectorSize: 5, TokenTypes: 6, ImageTokenSide: 7}}, nil
}

func TestBothSidesCarryTheSettingsOfTheFeatures(t *testing.T) {
	const wire = `config { scheduler {}  cache {}  pooling: "mean"  max_image_pixels: 2  max_loras: 3  max_lora_rank: 4 }`
	cfg := plugin.Config{Pooling: plugin.PoolMean, MaxImagePixels: 2, MaxLoRAs: 3, MaxLoRARank: 4}
	want, _ := featured{}.Configure(cfg)
	eachRevision(t, func(t *testing.T, r revision.Revision) {
		configure := newExchange(t, r.Number, "Configure", wire, wire+" vector_size: 5  token_types: 6  image_token_side: 7")
		require.NoError(t, playHost(t, r, featured{newRecorder()}).send(configure))
		platform, _ := playPlugin(t, r, configure)
		got, err := platform.Configure(t.Context(), cfg)
		require.NoError(t, err)
		assert.Equal(t, want, got)
	})
}
