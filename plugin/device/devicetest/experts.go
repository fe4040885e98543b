package devicetest

import (
	"errors"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

const (
	numExperts, hiddenSize, expertSize = 16, 128, 96
	maxTokens                          = 19

	// margin is how far any one logit of a token can move without changing its
	// experts. Devices round differently, so a nearer tie could go either way.
	margin = 0.125
	// int8Slack widens the bound for quantized experts. The second matmul's input is
	// computed, so a device's rounding moves some of it to the next int8.
	int8Slack = 0.04
)

// mixture is a layer of experts to check.
type mixture struct {
	routing device.Routing
	// held, if set, is the number of experts that each share of the layer holds.
	held int
	// bits is 8 or 4 for Int8 experts, and coding is set for Quantized ones.
	bits   int
	coding coding
	// tied gives all the experts the same logit.
	tied     bool
	biased   bool
	clipping device.Clipping
}

// refusable reports whether the layer has a part that only a few families need.
func (m mixture) refusable() bool {
	return m.biased || m.clipping != device.Clipping{} || m.routing.Scoring == device.Softmax && m.routing.Groups > 1
}

func softmaxRouting(normalize bool, scale float32) device.Routing {
	return device.Routing{Experts: numExperts, TopK: 3, Scoring: device.Softmax, Groups: 1, TopGroups: 1, Normalize: normalize, Scale: scale}
}

// sigmoidRouting keeps half of the groups. Its layer has a correction bias.
func sigmoidRouting(groups int, normalize bool, scale float32) device.Routing {
	r := softmaxRouting(normalize, scale)
	r.Scoring, r.Groups, r.TopGroups = device.Sigmoid, groups, (groups+1)/2
	return r
}

func expertChecks() []check {
	// Many values reach this limit.
	clipping, softmaxGroups := device.Clipping{Alpha: 1.702, Limit: 1}, softmaxRouting(false, 1.5)
	softmaxGroups.Groups, softmaxGroups.TopGroups = 8, 2
	return []check{
		{"Experts, softmax", 8, mixture{routing: softmaxRouting(false, 1.5)}.check},
		{"Experts, normalized softmax", 8, mixture{routing: softmaxRouting(true, 1)}.check},
		{"Experts, sigmoid with a bias", 8, mixture{routing: sigmoidRouting(1, false, 0.5)}.check},
		{"Experts, normalized sigmoid in groups", 12, mixture{routing: sigmoidRouting(4, true, 1.5)}.check},
		{"Experts, first of equals", 8, mixture{routing: softmaxRouting(true, 1), tied: true}.check},
		{"Experts, in shares", 8, mixture{routing: softmaxRouting(true, 1), held: 6}.check},
		{"Experts, softmax in groups", 8, mixture{routing: softmaxGroups}.check},
		{"Experts, biased", 8, mixture{routing: softmaxRouting(true, 1), biased: true}.check},
		{"Experts, clipped", 8, mixture{routing: softmaxRouting(true, 1), clipping: clipping}.check},
		{"Experts, biased and clipped shares", 8, mixture{routing: softmaxRouting(true, 1), biased: true, clipping: clipping, held: 8}.check},
	}
}

func int8ExpertChecks() []check {
	return []check{
		{"Experts, W8A8", 8, mixture{routing: softmaxRouting(true, 1), bits: 8}.check},
		{"Experts, W8A8 in shares", 8, mixture{routing: sigmoidRouting(4, true, 1), bits: 8, held: 8}.check},
		{"Experts, W4A8", 8, mixture{routing: softmaxRouting(true, 1), bits: 4}.check},
		{"Experts, W4A8 in shares", 8, mixture{routing: sigmoidRouting(4, true, 1), bits: 4, held: 8}.check},
	}
}

// layer is a mixture with its weights.
type layer struct {
	mixture
	routerWeight, routerBias, bias []float32
	router                         *portable.Router
	// experts are for the device, and gateUp and down hold the same as float32.
	experts      []device.Expert
	gateUp, down []matrix
}

// matrix is a linear layer. Its bias may be nil.
type matrix struct{ weight, bias []float32 }

// check runs each share on a batch, and then on fewer tokens with the same output,
// as the worker does from step to step.
func (m mixture) check(t *trial) {
	if m.bits > 0 || m.coding.bits > 0 {
		t.result.Bound += int8Slack
	}
	if m.held == 0 {
		m.held = numExperts
	}
	ops, l := optional[device.MoE](t), m.newLayer(t)
	if m.coding.bits > 0 && !t.takesExperts(l.experts[0]) {
		return
	}
	tokens := l.tokens(t)
	out, x := t.empty(maxTokens, hiddenSize), t.upload(hiddenSize, tokens)
	for first := 0; first < numExperts; first += m.held {
		spec := l.share(first, min(m.held, numExperts-first))
		e, err := ops.NewExperts(spec)
		if m.refusable() && errors.Is(err, plugin.ErrRefused) {
			err = errSkipped
		}
		if !t.ok(err) {
			return
		}
		want := l.compute(tokens, spec.ExpertsShape)
		for _, from := range []int{0, maxTokens - 4, maxTokens - 1} {
			result := out.Slice(0, maxTokens-from)
			t.enqueue(func() { ops.Experts(result, x.Slice(from, maxTokens), e) })
			t.expect(want[from*hiddenSize:], result)
		}
	}
}

func (m mixture) newLayer(t *trial) *layer {
	l := &layer{mixture: m, routerWeight: t.normal(numExperts*hiddenSize, 1.5/math.Sqrt(hiddenSize))}
	if m.tied {
		clear(l.routerWeight)
	}
	if m.routing.Scoring == device.Sigmoid {
		l.bias = t.normal(numExperts, 0.25)
	}
	l.router = portable.NewRouter(m.routing, l.bias)
	if m.biased {
		l.routerBias = t.random(numExperts)
	}
	for range numExperts {
		gatePart, gate := m.newMatrix(t, expertSize, hiddenSize)
		upPart, up := m.newMatrix(t, expertSize, hiddenSize)
		downPart, down := m.newMatrix(t, hiddenSize, expertSize)
		l.experts = append(l.experts, device.Expert{Gate: gatePart, Up: upPart, Down: downPart})
		l.gateUp = append(l.gateUp, matrix{slices.Concat(gate.weight, up.weight), slices.Concat(gate.bias, up.bias)})
		l.down = append(l.down, down)
	}
	return l
}

func (m mixture) newMatrix(t *trial, rows, cols int) (part device.LinearPart, values matrix) {
	if m.bits > 0 {
		part.Int8, values.weight = t.int8Weight(rows, cols, m.bits, 1/math.Sqrt(float64(cols)))
		return part, values
	}
	part, values.weight = t.coded(rows, cols, m.coding)
	if m.biased {
		values.bias = t.normal(rows, 0.5)
		part.Bias = array(rows, values.bias)
	}
	return part, values
}

func (l *layer) share(first, count int) device.ExpertsSpec {
	spec := device.ExpertsSpec{
		ExpertsShape: device.ExpertsShape{Routing: l.routing, First: first, Count: count, HiddenSize: hiddenSize, Size: expertSize},
		Name:         "experts", MaxTokens: maxTokens, Router: array(hiddenSize, l.routerWeight),
		Expert: func(i int) (device.Expert, error) { return l.experts[first+i], nil },
	}
	spec.Biased, spec.Clipping = l.biased, l.clipping
	if l.biased {
		spec.RouterBias = array(numExperts, l.routerBias)
	}
	if l.bias != nil {
		spec.CorrectionBias = array(numExperts, l.bias)
	}
	return spec
}

func (l *layer) logits(token []float32) []float32 {
	return project(token, l.routerWeight, l.routerBias, hiddenSize)
}

// route returns the weight of each expert, which is zero unless it is chosen.
func (l *layer) route(logits []float32) (weights [numExperts]float32) {
	choices := make([]portable.Choice, l.routing.TopK)
	l.router.Route(choices, logits)
	for _, c := range choices {
		weights[c.Expert] = c.Weight
	}
	return weights
}

// tokens draws a batch that keeps clear of near ties.
func (l *layer) tokens(t *trial) (tokens []float32) {
	for len(tokens) < maxTokens*hiddenSize {
		if token := t.random(hiddenSize); l.tied || !l.nearTie(l.logits(token)) {
			tokens = append(tokens, token...)
		}
	}
	return tokens
}

func (l *layer) nearTie(logits []float32) bool {
	weights := l.route(logits)
	for i := range logits {
		for _, shift := range []float32{-margin, margin} {
			moved := slices.Clone(logits)
			moved[i] += shift
			for e, weight := range l.route(moved) {
				if (weight == 0) != (weights[e] == 0) {
					return true
				}
			}
		}
	}
	return false
}

// compute returns what a share of the layer makes of the tokens.
func (l *layer) compute(tokens []float32, share device.ExpertsShape) (out []float32) {
	matmul := func(x []float32, m matrix) []float32 {
		if l.bits > 0 {
			x = roundedToInt8(x)
		}
		return project(x, m.weight, m.bias, len(x))
	}
	for token := range slices.Chunk(tokens, hiddenSize) {
		sum := make([]float32, hiddenSize)
		for e, weight := range l.route(l.logits(token)) {
			if weight != 0 && e >= share.First && e < share.First+share.Count {
				for j, v := range matmul(l.activate(matmul(token, l.gateUp[e])), l.down[e]) {
					sum[j] += weight * v
				}
			}
		}
		out = append(out, sum...)
	}
	return out
}

func (l *layer) activate(gateUp []float32) []float32 {
	c := l.clipping
	if c == (device.Clipping{}) {
		return swiGLU(gateUp, expertSize)
	}
	return glu(gateUp, expertSize, func(gate, up float32) float32 {
		gate = min(gate, c.Limit)
		return gate * sigmoid(c.Alpha*gate) * (min(max(up, -c.Limit), c.Limit) + 1)
	})
}
