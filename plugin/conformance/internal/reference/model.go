package reference

import (
	"cmp"
	"math"
	"slices"
)

// Model is a decoder in float64, one token at a time. It remembers every sequence
// that it has seen, and is for one goroutine.
type Model struct {
	Config
	// stored is as in the checkpoint, and weights is what unpack makes of it.
	stored  map[string]Tensor
	weights map[string][]float64
	root    prefix
}

// New returns the model with the given weights, named as in a checkpoint.
func New(c Config, weights map[string]Tensor) *Model {
	return &Model{Config: c, stored: weights, weights: c.unpack(weights), root: prefix{position: -1}}
}

// Prediction is a model's view of the token after a sequence. It is read-only.
type Prediction struct {
	// Logits and Logprobs are indexed by token.
	Logits, Logprobs []float64
	// Ranked lists every token, the likeliest first.
	Ranked []int32
}

// prefix is a node in the tree of the sequences seen, and stands for its last token.
type prefix struct {
	parent   *prefix
	children map[int32]*prefix
	position int
	// keys and values are by layer.
	keys, values [][]float64
	// hidden enters the last layer. No later token needs that layer's output,
	// so it is left until a prediction does.
	hidden     []float64
	prediction *Prediction
	// routerLogits is by the name of a mixture of experts.
	routerLogits map[string][]float64
}

// Predict returns what follows tokens, of which there is at least one.
func (m *Model) Predict(tokens []int32) *Prediction {
	p := m.find(tokens)
	if p.prediction == nil {
		head := "lm_head"
		if m.Tied {
			head = "model.embed_tokens"
		}
		logits := m.linear(head, m.norm("model.norm", m.layer(m.Layers-1, p)))
		p.prediction = newPrediction(scaled(1/cmp.Or(m.LogitsDivisor, 1), logits))
	}
	return p.prediction
}

// find returns the node of a sequence, and adds those that are missing.
func (m *Model) find(tokens []int32) *prefix {
	p := &m.root
	for _, token := range tokens {
		if p.children == nil {
			p.children = map[int32]*prefix{}
		}
		if p.children[token] == nil {
			p.children[token] = m.extend(p, token)
		}
		p = p.children[token]
	}
	return p
}

func newPrediction(logits []float64) *Prediction {
	p := &Prediction{Logits: logits, Logprobs: LogSoftmax(logits), Ranked: make([]int32, len(logits))}
	for i := range p.Ranked {
		p.Ranked[i] = int32(i)
	}
	slices.SortFunc(p.Ranked, func(a, b int32) int { return cmp.Compare(logits[b], logits[a]) })
	return p
}

// LogSoftmax returns the log of each value's share of the sum of exponentials.
func LogSoftmax(x []float64) []float64 {
	highest, total := slices.Max(x), 0.0
	for _, v := range x {
		total += math.Exp(v - highest)
	}
	out, logTotal := make([]float64, len(x)), highest+math.Log(total)
	for i, v := range x {
		out[i] = v - logTotal
	}
	return out
}

func (m *Model) extend(parent *prefix, token int32) *prefix {
	p := &prefix{parent: parent, position: parent.position + 1, routerLogits: map[string][]float64{}}
	p.hidden = scaled(cmp.Or(m.Embedding, 1), m.weights["model.embed_tokens.weight"][int(token)*m.HiddenSize:][:m.HiddenSize])
	for i := range m.Layers {
		if i > 0 {
			p.hidden = m.layer(i-1, p)
		}
		name := layerName(i)
		x := m.norm(name+"input_layernorm", p.hidden)
		p.keys = append(p.keys, m.rotated(name+"self_attn.k", x, p.position))
		p.values = append(p.values, m.linear(name+"self_attn.v_proj", x))
	}
	return p
}

// layer returns the output of layer i, whose input is p.hidden.
func (m *Model) layer(i int, p *prefix) []float64 {
	name := layerName(i)
	q := m.rotated(name+"self_attn.q", m.norm(name+"input_layernorm", p.hidden), p.position)
	hidden, residual := slices.Clone(p.hidden), cmp.Or(m.Residual, 1)
	addScaled(hidden, residual, m.linear(name+"self_attn.o_proj", m.attend(i, p, q)))

	x := m.norm(name+"post_attention_layernorm", hidden)
	if m.weights[name+"mlp.gate.weight"] != nil {
		addScaled(hidden, residual, m.mixture(name+"mlp.", p, x))
	} else {
		addScaled(hidden, residual, m.mlp(name+"mlp.", x))
	}
	return hidden
}

func (m *Model) mlp(name string, x []float64) []float64 {
	gate, up := m.linear(name+"gate_proj", x), m.linear(name+"up_proj", x)
	for j, g := range gate {
		up[j] *= g * sigmoid(g)
	}
	return m.linear(name+"down_proj", up)
}

func (m *Model) attend(layer int, last *prefix, q []float64) []float64 {
	size, out := m.HeadSize, make([]float64, len(q))
	scale := cmp.Or(m.Scores, 1/math.Sqrt(float64(size)))
	for h := range m.Heads {
		kv, total := h/(m.Heads/m.KVHeads)*size, 0.0
		head := out[h*size:][:size]
		// In float64 these scores cannot overflow, so the highest is not subtracted.
		for p := last; p.position >= 0; p = p.parent {
			weight := math.Exp(dot(q[h*size:][:size], p.keys[layer][kv:]) * scale)
			addScaled(head, weight, p.values[layer][kv:])
			total += weight
		}
		for j := range head {
			head[j] /= total
		}
	}
	return out
}

// rotated returns the queries or the keys of x at a position.
func (m *Model) rotated(name string, x []float64, position int) []float64 {
	heads, half := m.linear(name+"_proj", x), int(float64(m.HeadSize)*cmp.Or(m.Rotary, 1))/2
	// A norm is as wide as one head, or in MiniMax-M2 as all of them.
	if gain := m.weights[name+"_norm.weight"]; gain != nil {
		for part := range slices.Chunk(heads, len(gain)) {
			copy(part, m.norm(name+"_norm", part))
		}
	}
	for j := range half {
		sin, cos := math.Sincos(float64(position) * math.Pow(m.RoPETheta, -float64(j)/float64(half)))
		for head := range slices.Chunk(heads, m.HeadSize) {
			head[j], head[j+half] = head[j]*cos-head[j+half]*sin, head[j+half]*cos+head[j]*sin
		}
	}
	return heads
}

func (m *Model) norm(name string, x []float64) []float64 {
	out := slices.Clone(m.weights[name+".weight"])
	rms := math.Sqrt(dot(x, x)/float64(len(x)) + m.NormEps)
	for j, v := range x {
		out[j] *= v / rms
	}
	return out
}

func (m *Model) linear(name string, x []float64) []float64 {
	weight := m.weights[name+".weight"]
	out := make([]float64, len(weight)/len(x))
	copy(out, m.weights[name+".bias"])
	for j := range out {
		out[j] += dot(x, weight[j*len(x):])
	}
	return out
}

func scaled(scale float64, x []float64) []float64 {
	out := make([]float64, len(x))
	addScaled(out, scale, x)
	return out
}

// dot and addScaled are nearly all of the work, which the race detector would
// slow tenfold in a vendor's tests.
//
//go:norace
func dot(x, y []float64) (sum float64) {
	for j, v := range y[:len(x)] {
		sum += x[j] * v
	}
	return sum
}

//go:norace
func addScaled(sum []float64, scale float64, x []float64) {
	for j, v := range x[:len(sum)] {
		sum[j] += scale * v
	}
}
