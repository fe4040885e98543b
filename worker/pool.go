package worker

import (
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/worker/internal/batch"
)

// resolvePooling checks the method against the model, and turns off what has no meaning
// for it.
func (s *settings) resolvePooling() error {
	cfg, name, encoder := &s.cfg, s.model.Architecture, len(s.model.Mixers) == 0
	switch cfg.Pooling {
	case "":
		if encoder {
			return fmt.Errorf("%s is an encoder, and cannot generate text; use --runner pooling", name)
		}
		return nil
	case plugin.Embed:
		if cfg.Pooling = plugin.PoolLast; encoder {
			cfg.Pooling = plugin.PoolFirst
		}
	case plugin.PoolFirst, plugin.PoolMean:
		if !encoder {
			return fmt.Errorf("%s has causal attention, and is pooled only by its last token, not by %s", name, cfg.Pooling)
		}
	case plugin.PoolLast, plugin.Classify:
	default:
		return fmt.Errorf("the pooling method %q is unknown", cfg.Pooling)
	}
	if cfg.NumSpeculativeTokens > 0 {
		return fmt.Errorf("--speculative-config has no meaning when %s embeds or scores; leave it out", name)
	}
	// Only decoding has graphs, and an encoder has no cache to resume from.
	cfg.EnforceEager = true
	cfg.ChunkedPrefill, cfg.PrefixCaching = cfg.ChunkedPrefill && !encoder, cfg.PrefixCaching && !encoder
	return nil
}

// vectorSize is [plugin.Model.VectorSize].
func (s *settings) vectorSize() int {
	switch s.cfg.Pooling {
	case "":
		return 0
	case plugin.Classify:
		return s.model.Labels
	default:
		return s.model.HiddenSize
	}
}

// pool takes the place of picking tokens. The step's result has a row for each token of an
// encoder, and otherwise one for each request: its last hidden state, or its logits.
func (r *runner) pool() error {
	if !r.samples {
		return r.dev.Sync()
	}
	result := r.forward.results.hidden
	if r.states.bounds.needsLabels {
		result = r.forward.results.logits
	}
	values, err := r.dev.Read(result)
	if err != nil {
		return err
	}
	starts := r.inputs.Attention.QueryStartLoc
	for i, req := range r.states.batch.Rows() {
		if !req.Yields() {
			continue
		}
		first, end := i, i+1
		if len(r.parts.groups) == 0 {
			first, end = int(starts[i]), int(starts[i+1])
		}
		out := &r.output.Requests[i]
		out.Vector = r.poolRows(req, values[first*result.Cols:end*result.Cols], result.Cols)
		if slices.ContainsFunc(out.Vector, func(v float32) bool { return !(math.Abs(float64(v)) <= math.MaxFloat32) }) {
			out.Vector, out.Failure = nil, "its vector has a value that is not a finite number"
		}
	}
	return nil
}

func (r *runner) poolRows(req *batch.Request, rows []float32, width int) []float32 {
	switch method := r.cfg.Pooling; {
	case len(req.Labels) > 0:
		logits := make([]float32, len(req.Labels))
		for i, label := range req.Labels {
			logits[i] = rows[label]
		}
		return logits
	case method == plugin.Classify:
		return r.model.Classify(rows[:width])
	case method == plugin.PoolFirst:
		return slices.Clone(rows[:width])
	case method == plugin.PoolLast:
		return slices.Clone(rows[len(rows)-width:])
	}
	mean := make([]float32, width)
	for row := range slices.Chunk(rows, width) {
		for i, v := range row {
			mean[i] += v
		}
	}
	for i := range mean {
		mean[i] /= float32(len(rows) / width)
	}
	return mean
}
