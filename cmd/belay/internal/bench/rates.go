// Package bench measures an engine's prefill and decode rates.
package bench

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	mathrand "math/rand/v2"
	"slices"
	"time"

	"github.com/belay-engine/belay/host"
	"github.com/belay-engine/belay/plugin"
)

// Workload is a batch of equal requests that start together.
type Workload struct {
	Streams  int `json:"concurrency"`
	InputLen int `json:"input_len"`
	// OutputLen counts a stream's decode steps, which follow the token that
	// its prefill gives.
	OutputLen int `json:"output_len"`
}

// Check returns an error unless the engine can run all the streams at once.
func (w Workload) Check(info host.Info) error {
	cfg, length := info.Config, w.InputLen+1+w.OutputLen
	switch {
	case length > cfg.MaxModelLen:
		return fmt.Errorf("--input-len %d and --output-len %d need a context of %d tokens, but --max-model-len is %d",
			w.InputLen, w.OutputLen, length, cfg.MaxModelLen)
	case w.Streams > cfg.MaxNumSeqs:
		return fmt.Errorf("--concurrency is %d, but --max-num-seqs is %d", w.Streams, cfg.MaxNumSeqs)
	}
	for i, g := range info.Groups {
		// One stream is in its prefill, and the others decode.
		decoding := g.PeakBlocks(length, 1)
		if g.Kind == plugin.RecurrentState {
			decoding = 1
		}
		if blocks := g.PeakBlocks(length, cfg.MaxNumBatchedTokens) + (w.Streams-1)*decoding; blocks > info.GroupBlocks[i] {
			return fmt.Errorf("%d streams of %d tokens need %d KV blocks, but the %s pool has %d; lower --concurrency, or raise --kv-cache-memory-bytes",
				w.Streams, length, blocks, g.Kind, info.GroupBlocks[i])
		}
	}
	return nil
}

// Requests returns greedy requests for random prompts, which neither end early
// nor hit the prefix cache.
func (w Workload) Requests(vocabSize int) []host.Request {
	requests := make([]host.Request, w.Streams)
	for i := range requests {
		prompt := make(host.Tokens, w.InputLen)
		for j := range prompt {
			prompt[j] = mathrand.Int32N(int32(vocabSize))
		}
		requests[i] = host.Request{Prompt: prompt, Params: host.Params{
			Temperature: new(0.0), MaxTokens: 1 + w.OutputLen, IgnoreEOS: true, CacheSalt: rand.Text(),
		}}
	}
	return requests
}

// Rates are in tokens a second, summed over the streams. Prefill lasts from the
// call until every stream has a token, and decode from then to the last token.
type Rates struct {
	Prefill, Decode float64
}

// Time runs the requests together, and returns their rates.
func Time(ctx context.Context, engine *host.Engine, requests ...host.Request) (Rates, error) {
	stream, err := engine.Stream(ctx, requests...)
	if err != nil {
		return Rates{}, err
	}
	defer stream.Close()
	var pieces []host.Output
	for {
		piece, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return ratesOf(pieces)
		}
		if err = cmp.Or(err, piece.Err); err != nil {
			return Rates{}, err
		}
		pieces = append(pieces, piece)
	}
}

// ratesOf takes a stream's pieces in the order of their steps.
func ratesOf(pieces []host.Output) (Rates, error) {
	var prefilled, ended time.Time
	prompts := map[int]int{}
	for _, piece := range pieces {
		if _, seen := prompts[piece.Index]; !seen {
			prompts[piece.Index], prefilled = len(piece.PromptTokens), piece.Timing.FirstToken
		}
	}
	prompted, decoded := 0, 0
	for _, length := range prompts {
		prompted += length
	}
	for _, piece := range pieces {
		if piece.Timing.LastToken.After(prefilled) {
			decoded, ended = decoded+len(piece.Tokens), piece.Timing.LastToken
		}
	}
	if decoded == 0 {
		return Rates{}, errors.New("no token followed the first, so there is no decode rate")
	}
	return Rates{
		Prefill: float64(prompted) / prefilled.Sub(pieces[0].Timing.Arrived).Seconds(),
		Decode:  float64(decoded) / ended.Sub(prefilled).Seconds(),
	}, nil
}

// Summary describes repeated measurements.
type Summary struct {
	Median float64 `json:"median"`
	Min    float64 `json:"min"`
	Max    float64 `json:"max"`
}

// Summarize returns the summary of values, which is zero if there are none.
func Summarize(values []float64) Summary {
	sorted, n := slices.Sorted(slices.Values(values)), len(values)
	if n == 0 {
		return Summary{}
	}
	return Summary{Median: (sorted[(n-1)/2] + sorted[n/2]) / 2, Min: sorted[0], Max: sorted[n-1]}
}

// String gives the median, and the range in parentheses.
func (s Summary) String() string { return fmt.Sprintf("%.1f (%.1f-%.1f)", s.Median, s.Min, s.Max) }
