package model

import (
	"encoding/json"
	"math"
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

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
			s, err := parseConfig(c.Config)
			require.NoError(t, err)
			row := make([]float32, s.HeadSize)
			s.rope.fillRow(row, c.Position)
			// PyTorch's vectorised pow is at times one bit off its scalar one.
			// That may move one pair, by the last bits of its angle.
			half, moved := s.HeadSize/2, 0
			for i, frequency := range s.rope.frequencies {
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

func BenchmarkRoPETable(b *testing.B) {
	s, err := parseConfig([]byte(`{"model_type": "qwen3", "rope_theta": 1e6}`))
	require.NoError(b, err)
	for b.Loop() {
		s.rope.table(131072)
	}
}
