package rope

import (
	"encoding/json"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func parse(config string, headSize int) (*Embedding, error) {
	c := Config{MaxPositions: 2048, Theta: 10000, PartialRotaryFactor: 1, AllowPartial: true}
	if err := json.Unmarshal([]byte(config), &c); err != nil {
		return nil, err
	}
	return New(&c, headSize)
}

func TestLateRoPEAnglesAreRoundedAsInTransformers(t *testing.T) {
	data, err := os.ReadFile("../../../testdata/rope.json")
	require.NoError(t, err)
	var cases []struct {
		Name     string
		Config   json.RawMessage
		Position int
		Row      []float32
	}
	require.NoError(t, json.Unmarshal(data, &cases))
	require.NotEmpty(t, cases)
	for _, c := range cases {
		t.Run(c.Name, func(t *testing.T) {
			row := make([]float32, len(c.Row))
			e, err := parse(string(c.Config), len(row))
			require.NoError(t, err)
			e.fillRow(row, e.frequencies, [3]int32{int32(c.Position)})
			// PyTorch's vectorised pow is at times one bit off its scalar one.
			// That may move one pair, by the last bits of its angle.
			half, moved := len(row)/2, 0
			for i, frequency := range e.frequencies {
				distance := math.Hypot(float64(row[i]-c.Row[i]), float64(row[half+i]-c.Row[half+i]))
				if distance > 1e-6 {
					moved++
					assert.Less(t, distance, float64(c.Position)*float64(frequency)*0x1p-22, "pair %d", i)
				}
			}
			assert.LessOrEqual(t, moved, 1)
		})
	}
}

func TestYarnAttnFactorMultipliesTheMagnitude(t *testing.T) {
	const derived = 1.1386294 // 0.1 ln 4 + 1
	for members, want := range map[string]float64{
		`"attn_factor":null`:                     derived,
		`"attn_factor":2`:                        2 * derived,
		`"attn_factor":0.8782488562869419`:       1, // DeepSeek-R1-0528-Qwen3-8B
		`"attn_factor":2,"attention_factor":0.5`: 0.5,
	} {
		e, err := parse(`{"rope_scaling":{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768,`+members+`}}`, 128)
		require.NoError(t, err, members)
		assert.InDelta(t, want, e.Table(1, 128).Float32s()[0], 1e-6, members)
	}
}

const longRoPE = `{"max_position_embeddings":64,"partial_rotary_factor":0.5,
	"rope_scaling":{"type":"longrope","original_max_position_embeddings":4,"short_factor":[2],"long_factor":[8]}}`

func TestLongRoPEChoosesItsFactorsByTheContext(t *testing.T) {
	e, err := parse(longRoPE, 4)
	require.NoError(t, err)
	magnitude := math.Sqrt(3) // The root of 1 + ln 16 / ln 4.
	for context, angle := range map[int]float64{4: 3.0 / 2, 5: 3.0 / 8} {
		// The second pair is not rotated, and the third is padding.
		want := []float64{magnitude * math.Cos(angle), 1, 1, magnitude * math.Sin(angle), 0, 0}
		assert.InDeltaSlice(t, want, e.Table(context, 6).Slice(3, 4).Float32s(), 1e-6)
	}
}

func FuzzAnAcceptedEmbeddingIsFinite(f *testing.F) {
	f.Add(longRoPE)
	f.Add(`{"rope_scaling":{"type":"yarn","factor":4,"beta_fast":8,"mscale":1,"mscale_all_dim":2}}`)
	f.Add(`{"rope_scaling":{"type":"llama3","factor":8,"low_freq_factor":1,"high_freq_factor":4}}`)
	f.Fuzz(func(t *testing.T, config string) {
		e, err := parse(config, 4)
		if err != nil {
			return
		}
		row := make([]float32, 4)
		for _, frequencies := range [][]float32{e.frequencies, e.longFrequencies} {
			e.fillRow(row, frequencies, [3]int32{int32(e.MaxPositions - 1)})
			for _, x := range row {
				require.True(t, isFinite(x))
			}
		}
	})
}

func BenchmarkTable(b *testing.B) {
	e, err := parse(`{"rope_theta": 1e6}`, 128)
	require.NoError(b, err)
	for b.Loop() {
		e.Table(131072, 128)
	}
}
