//go:build e2e && linux && cgo

package test

import (
	"encoding/binary"
	"encoding/json"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host"
)

// realPooling is what sentence-transformers makes of a real model in float32.
type realPooling struct {
	Model string
	// Limit is the number of tokens to which it truncates.
	Limit int
	Cases []struct {
		Query, Text string
		// Tokens counts those of the whole input.
		Tokens int
		Vector []byte
		Logit  float32
	}
}

// onBothDevices runs a model with its defaults, and compares the results of its cases:
// by element on the CPU, and by cosine on the stand-in.
func onBothDevices(t *testing.T, name string, run func(*testing.T, *host.Engine, realPooling) (want, got [][]float32)) {
	useStandIn(t)
	data, err := os.ReadFile("../testdata/real-pooling/" + name + ".json")
	require.NoError(t, err)
	var m realPooling
	require.NoError(t, json.Unmarshal(data, &m))
	for _, device := range []string{"cpu", "ascend"} {
		t.Run(name+"/"+device, func(t *testing.T) {
			engine := startFromHub(t, host.Config{Model: m.Model, Device: device})
			require.Equal(t, m.Limit, engine.Info().Config.MaxModelLen)
			want, got := run(t, engine, m)
			worst, leastCosine := 0.0, 1.0
			for i := range want {
				require.Len(t, got[i], len(want[i]))
				a, b, cosine := unit(want[i], len(want[i])), unit(got[i], len(got[i])), 0.0
				for j := range a {
					worst, cosine = max(worst, math.Abs(float64(want[i][j]-got[i][j]))), cosine+a[j]*b[j]
				}
				leastCosine = min(leastCosine, cosine)
			}
			t.Logf("in %s, the worst element is off by %.2g, and the least cosine is %.7f", engine.Info().Config.DType, worst, leastCosine)
			assert.GreaterOrEqual(t, leastCosine, 0.999)
			if device == "cpu" {
				assert.Less(t, worst, 1e-3)
			}
		})
	}
}

func TestRealEmbeddersMatchSentenceTransformers(t *testing.T) {
	for _, name := range []string{"all-MiniLM-L6-v2", "paraphrase-multilingual-MiniLM-L12-v2"} {
		onBothDevices(t, name, func(t *testing.T, engine *host.Engine, m realPooling) (want, got [][]float32) {
			var texts []host.Prompt
			for _, c := range m.Cases {
				texts = append(texts, host.Text(c.Text))
			}
			_, err := engine.Embed(t.Context(), host.PoolParams{}, texts...)
			require.ErrorContains(t, err, "input 10 of 10: prompt is too long")
			embeddings, err := engine.Embed(t.Context(), host.PoolParams{Truncate: -1}, texts...)
			require.NoError(t, err)
			for i, c := range m.Cases {
				want = append(want, make([]float32, len(c.Vector)/4))
				_, err := binary.Decode(c.Vector, binary.LittleEndian, want[i])
				require.NoError(t, err)
				assert.Equal(t, min(c.Tokens, m.Limit), embeddings[i].PromptTokens)
			}
			return want, vectorsOf(embeddings)
		})
	}
}

// The logits of all the pairs count as one vector.
func TestRealRerankerMatchesSentenceTransformers(t *testing.T) {
	onBothDevices(t, "ms-marco-MiniLM-L6-v2", func(t *testing.T, engine *host.Engine, m realPooling) (_, _ [][]float32) {
		var pairs []host.Pair
		for _, c := range m.Cases {
			pairs = append(pairs, host.Pair{Query: c.Query, Document: c.Text})
		}
		scores, err := engine.Score(t.Context(), host.PoolParams{Truncate: -1}, pairs...)
		require.NoError(t, err)
		var want, got []float32
		for i, c := range m.Cases {
			want, got = append(want, c.Logit), append(got, scores[i].Score)
			assert.Equal(t, min(c.Tokens, m.Limit), scores[i].PromptTokens)
		}
		return [][]float32{want}, [][]float32{got}
	})
}
