package sampler

import (
	"testing"

	"github.com/belay-engine/belay/plugin"
)

const benchmarkVocab = 49152

// benchmarkRows returns enough rows that the branch predictor cannot learn them.
func benchmarkRows() (rows [4][]float32) {
	for i := range rows {
		rows[i] = realisticLogits(uint64(i), benchmarkVocab)
	}
	return rows
}

func BenchmarkPick(b *testing.B) {
	rows, tokens := benchmarkRows(), make([]int32, 2000)
	for i := range tokens {
		tokens[i] = int32(i * 97 % 500)
	}
	for _, c := range []struct {
		name string
		s    plugin.Sampling
	}{
		{"greedy", plugin.Sampling{}},
		{"greedy with penalties", plugin.Sampling{RepetitionPenalty: 1.0001}},
		{"temperature 0.7 top-p 0.9", plugin.Sampling{Temperature: 0.7, TopP: 0.9}},
		{"temperature 1 top-k 50", plugin.Sampling{Temperature: 1, TopK: 50}},
		{"temperature 0.01", plugin.Sampling{Temperature: 0.01}},
		{"temperature 1000 top-p 0.9", plugin.Sampling{Temperature: 1000, TopP: 0.9}},
	} {
		b.Run(c.name, func(b *testing.B) {
			s, controls := New(benchmarkVocab), NewControls(&c.s, 1000, benchmarkVocab)
			b.ReportAllocs()
			for i := 0; b.Loop(); i++ {
				controls.seed = uint64(i)
				if _, err := s.Pick(rows[i%len(rows)], controls, tokens, nil); err != nil {
					b.Fatal(err)
				}
			}
		})
	}
}

func BenchmarkScore(b *testing.B) {
	rows, s, top := benchmarkRows(), New(benchmarkVocab), make([]plugin.TokenLogprob, 0, 5)
	b.ReportAllocs()
	for i := 0; b.Loop(); i++ {
		if _, err := s.Score(rows[i%len(rows)], 7, 5, top); err != nil {
			b.Fatal(err)
		}
	}
}
