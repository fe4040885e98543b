package models

import (
	"cmp"
	"math"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/internal/testing/fixture"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/fallback"
	"github.com/belay-engine/belay/worker/internal/program"
)

// maxLen fits a short prompt and its continuation.
const maxLen = 80

var testLimits = program.Limits{MaxTokens: maxLen, MaxLogitsRows: 8, MaxPositions: maxLen, DType: plugin.Float32}

// session runs one sequence at a time on a naiveDevice, in one KV block.
type session struct {
	*Spec
	dev    *naiveDevice
	model  program.Program
	caches []attention.Cache
}

func inspect(dir string) (*Spec, error) { return Inspect(dir, "", program.Layout{}) }

func open(t *testing.T, m fixture.Model) *session {
	t.Helper()
	spec, err := inspect(m.Dir)
	require.NoError(t, err)
	return load(t, spec)
}

func load(t *testing.T, spec *Spec) *session {
	t.Helper()
	var err error
	s := &session{Spec: spec, dev: &naiveDevice{t: t}}
	s.model, err = spec.Load(s.dev, 0, s.backends(), testLimits)
	require.NoError(t, err)
	for _, m := range s.Mixers {
		var cache attention.Cache = true // The fallback keeps its own.
		if m.Attention != nil {
			cache = attention.NewReference(*m.Attention, 1)
		}
		s.caches = append(s.caches, cache)
	}
	return s
}

// backends returns references, of which the latent layers share one.
func (s *session) backends() (all []attention.Group) {
	plain := fallback.New(s.dev, maxLen)
	var latent attention.Group
	for _, m := range s.Mixers {
		switch {
		case m.Latent != nil:
			latent = cmp.Or[attention.Group](latent, plain.Latent(*m.Latent))
			all = append(all, latent)
		case m.Delta != nil:
			all = append(all, plain.Delta(*m.Delta))
		case m.Attention.Sinks:
			all = append(all, plain.Sinks(*m.Attention))
		default:
			all = append(all, referenceBackend{dev: s.dev})
		}
	}
	return all
}

// idle returns backends that compute nothing, for a model of ordinary attention.
func idle(s *Spec) []attention.Group {
	return slices.Repeat([]attention.Group{idleBackend{}}, len(s.Mixers))
}

// idleBatch has that many tokens, and no cache.
func idleBatch(s *Spec, tokens int) program.Batch {
	rows := indexTensor(make([]int32, tokens))
	return program.Batch{Tokens: rows, Positions: rows, Caches: make([]attention.Cache, len(s.Mixers)), Metadata: make([]attention.Metadata, len(s.Mixers))}
}

// forward computes tokens from position start on, for the rows to keep, or for all.
func (s *session) forward(start int, tokens []int32, keep ...int32) device.Tensor {
	positions := make([]int32, len(tokens))
	for i := range positions {
		positions[i] = int32(start + i)
	}
	paged := attention.CommonMetadata{
		NumActualReqs: 1, QueryStartLoc: []int32{0, int32(len(tokens))}, Positions: positions, SlotMapping: positions,
		BlockSize: maxLen, BlockTable: []int32{0}, BlockTableStride: 1,
	}
	// A state's block is named for the position of its last token.
	state := paged
	state.InitialStates = []int32{int32(start - 1)}
	state.SlotMapping = append(slices.Repeat([]int32{attention.PaddingSlot}, len(tokens)-1), positions[len(tokens)-1])
	b := program.Batch{Tokens: indexTensor(tokens), Positions: indexTensor(positions), Keep: indexTensor(keep), Caches: s.caches}
	for i, m := range s.Mixers {
		if b.Metadata = append(b.Metadata, &paged); m.Delta != nil {
			b.Metadata[i] = &state
		}
	}
	return s.model.Forward(b)
}

// logprobs scores tokens[1:], and also returns the hidden states.
func (s *session) logprobs(tokens []int32) ([]float32, device.Tensor) {
	hidden := s.forward(0, tokens)
	var scores []float32
	for from, last := 0, len(tokens)-1; from < last; from += testLimits.MaxLogitsRows {
		logits := s.model.Logits(hidden.Slice(from, min(from+testLimits.MaxLogitsRows, last)))
		for i := range logits.Rows {
			row, total := rowOf(logits, i), 0.0
			for _, logit := range row {
				total += math.Exp(float64(logit))
			}
			scores = append(scores, row[tokens[from+i+1]]-float32(math.Log(total)))
		}
	}
	return scores, hidden
}

// deviation returns the worst and the mean distance of got from want.
func deviation(want, got []float32) (worst, mean float64) {
	for i := range want {
		distance := math.Abs(float64(got[i] - want[i]))
		worst, mean = max(worst, distance), mean+distance/float64(len(want))
	}
	return worst, mean
}

func (s *session) deviation(p fixture.Prompt) (worst, mean float64) {
	got, _ := s.logprobs(p.Tokens)
	return deviation(p.Logprobs, got)
}

// requireMatch checks a checkpoint against the expected values of its first prompt.
func requireMatch(t *testing.T, m fixture.Model) *session {
	t.Helper()
	s := open(t, m)
	worst, _ := s.deviation(m.Prompts[0])
	require.Less(t, worst, 1e-3)
	return s
}
