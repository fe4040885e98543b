package scheduler

import (
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/host/internal/kvcache"
	"github.com/belay-engine/belay/plugin"
)

// machine gives the time of a step: a fixed part, and for each token a part that
// attention doubles at some position.
type machine struct {
	fixed, perToken time.Duration
	doubling        float64
}

func (m machine) time(step *plugin.Step) time.Duration {
	took := m.fixed
	for _, w := range step.Scheduled() {
		middle := float64(w.NumComputed + w.NumScheduled/2)
		took += time.Duration(float64(w.NumScheduled) * float64(m.perToken) * (1 + middle/m.doubling))
	}
	return took
}

// simulation runs a scheduler against a machine's clock.
type simulation struct {
	*Scheduler
	machine
	t *testing.T
	// lengths holds each request's tokens so far.
	lengths map[plugin.RequestID]int
}

func simulate(t *testing.T, m machine, minChunk int) *simulation {
	pool := kvcache.Group{CacheGroup: plugin.CacheGroup{Kind: plugin.FullAttention, BlockSize: 16}, NumBlocks: 1 << 14}
	return &simulation{New(Config{
		MaxNumSeqs: 256, MaxNumBatchedTokens: 2048, ChunkedPrefill: true, MinPacedChunk: minChunk,
		VocabSize: testVocab, Groups: []kvcache.Group{pool}, PrefixCaching: true,
	}), m, t, map[plugin.RequestID]int{}}
}

// add queues a prompt that repeats one token.
func (s *simulation) add(token int32, prompt, maxTokens int) plugin.RequestID {
	id := plugin.RequestID(len(s.lengths) + 1)
	s.lengths[id] = prompt
	s.Add(Request{ID: id, Call: id, Prompt: slices.Repeat([]int32{token}, prompt), MaxTokens: maxTokens})
	return id
}

// step runs a step, and returns its time.
func (s *simulation) step() time.Duration {
	step := s.Schedule()
	took, out := s.time(step), &plugin.Output{StepID: step.ID}
	for id, w := range step.Scheduled() {
		result := plugin.RequestOutput{ID: id}
		if w.NumComputed+w.NumScheduled == s.lengths[id] {
			result.Tokens = []int32{1}
			s.lengths[id]++
		}
		out.Requests = append(out.Requests, result)
	}
	s.Observe(took)
	_, err := s.Update(nil, out)
	require.NoError(s.t, err)
	return took
}

// prefill runs a prompt up to its first token.
func (s *simulation) prefill(token int32, prompt int) (total, longest time.Duration, steps int) {
	for id := s.add(token, prompt, 1); s.lengths[id] == prompt; steps++ {
		took := s.step()
		total, longest = total+took, max(longest, took)
	}
	return total, longest, steps
}

var machines = map[string]machine{
	"small model":  {6 * time.Millisecond, time.Millisecond, 2300},
	"4-bit model":  {2 * time.Millisecond, 500 * time.Microsecond, 1200},
	"large model":  {time.Second, 70 * time.Millisecond, 12_000},
	"fast prefill": {20 * time.Millisecond, 50 * time.Microsecond, 12_000},
}

func TestALongPromptNeitherFreezesAStreamNorIsSlowedByIt(t *testing.T) {
	for name, m := range machines {
		t.Run(name, func(t *testing.T) {
			usual := m.fixed + m.perToken
			alone, _, steps := simulate(t, m, 32).prefill(0, 4096)
			assert.Equal(t, 2, steps, "with nobody decoding, a chunk is the whole budget")

			// The stream has had one token, so that no time is known, or many.
			for _, before := range []int{1, 20} {
				s := simulate(t, m, 32)
				s.add(1, 8, 1000)
				for range before {
					s.step()
				}
				total, longest, _ := s.prefill(0, 4096)
				assert.LessOrEqual(t, longest, 30*usual)
				assert.LessOrEqual(t, total, alone*5/4+2*usual, "two steps find the times")
			}
		})
	}
}

func TestAChunkAfterALongCachedPrefixIsSmaller(t *testing.T) {
	m := machines["large model"]
	s := simulate(t, m, 32)
	s.prefill(0, 40_000)
	s.add(1, 8, 1000)
	s.step()
	s.prefill(2, 500) // The rate is now that of early positions.
	_, longest, _ := s.prefill(0, 41_000)
	assert.LessOrEqual(t, longest, 30*(m.fixed+m.perToken))
}

func TestChunksGrowWhenDecodingGetsSlower(t *testing.T) {
	m := machines["small model"]
	s := simulate(t, m, 32)
	s.add(1, 8, 1000)
	s.step()
	s.step()
	s.fixed *= 10
	_, _, steps := s.prefill(0, 4096)
	assert.Less(t, steps, 40, "chunks of the least size would take 128 steps")
}

func TestAGivenBudgetIsNotPaced(t *testing.T) {
	s := simulate(t, machines["small model"], 0)
	s.add(1, 8, 1000)
	s.step()
	s.step()
	_, _, steps := s.prefill(0, 4096)
	assert.Equal(t, 3, steps, "4,096 tokens take three chunks of at most 2,047")
}
