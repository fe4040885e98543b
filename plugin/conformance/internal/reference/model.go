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
	// angle gives RoPE's turn of one of a head's pairs.
	angle func(layer, position, pair, pairs int) (sin, cos float64)
	// imageTokens is by position.
	imageTokens map[int]imageToken
}

// New returns the model with the given weights, named as in a checkpoint.
func New(c Config, weights map[string]Tensor) *Model {
	return &Model{Config: c, stored: weights, weights: c.unpack(weights), root: prefix{position: -1}, angle: c.plainAngle}
}

// Prediction is a model's view of the token after a sequence. It is read-only.
type Prediction struct {
	// Logits and Logprobs are indexed by token.
	Logits, Logprobs []float64
	// Ranked lists every token, the likeliest first.
	Ranked []int32
	// Hidden is the head's input.
	Hidden []float64
}

// prefix is a node in the tree of the sequences seen, and stands for its last token.
type prefix struct {
	parent   *prefix
	children map[int32]*prefix
	position int
	// coordinates are its time, row and column for RoPE, and nextTime is the next token's.
	// Without images they follow the position.
	coordinates [3]int
	nextTime    int
	// memories is by layer.
	memories []memory
	// hidden enters the last layer. No later token needs that layer's output,
	// so it is left until a prediction does.
	hidden     []float64
	prediction *Prediction
	// routerLogits is by the name of a mixture of experts.
	routerLogits map[string][]float64
	// chosen is the latest indexer's choice. In each layer, the last token that was
	// chosen leads the next by indexLead or more.
	chosen    []*prefix
	indexLead float64
}

// memory is what one layer keeps of a token.
type memory struct {
	keys, values []float64
	// indexKey is an indexer's.
	indexKey []float64
	// The rest are the delta rule's, where rates and decays are by value head.
	convInput, queries, rates, decays []float64
}

// Predict returns what follows tokens, of which there is at least one.
func (m *Model) Predict(tokens []int32) *Prediction {
	p := m.find(tokens)
	if p.prediction == nil {
		head := "lm_head"
		if m.Tied {
			head = "model.embed_tokens"
		}
		hidden := m.norm("model.norm", m.layer(m.Layers-1, p))
		p.prediction = newPrediction(scaled(1/cmp.Or(m.LogitsDivisor, 1), m.linear(head, hidden)))
		p.prediction.Hidden = hidden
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

// history lists p and the tokens before it, the latest first.
func (p *prefix) history() (tokens []*prefix) {
	for ; p.position >= 0; p = p.parent {
		tokens = append(tokens, p)
	}
	return tokens
}

// mixer returns the two halves of a layer's kind of attention: what a token leaves
// for later ones, and its own output.
func (m *Model) mixer(layer int) (keep func(int, *prefix, []float64) memory, mix func(int, *prefix, []float64) []float64) {
	switch {
	case m.hasState(layer):
		return m.keepDelta, m.deltaRule
	case m.Rank > 0:
		return m.keepLatent, m.latentAttention
	}
	return m.keepKeys, m.attention
}

func (m *Model) extend(parent *prefix, token int32) *prefix {
	p := &prefix{parent: parent, position: parent.position + 1, routerLogits: map[string][]float64{}, indexLead: math.Inf(1)}
	p.hidden = scaled(m.embeddingScale(), m.weights["model.embed_tokens.weight"][int(token)*m.HiddenSize:][:m.HiddenSize])
	m.place(p)
	for i := range m.Layers {
		if i > 0 {
			p.hidden = m.layer(i-1, p)
		}
		keep, _ := m.mixer(i)
		p.memories = append(p.memories, keep(i, p, m.norm(layerName(i)+"input_layernorm", p.hidden)))
	}
	return p
}

// layer returns the output of layer i, whose input is p.hidden.
func (m *Model) layer(i int, p *prefix) []float64 {
	name, hidden, residual := layerName(i), slices.Clone(p.hidden), cmp.Or(m.Residual, 1)
	_, mix := m.mixer(i)
	mixed := mix(i, p, m.norm(name+"input_layernorm", hidden))
	if m.isGemma() {
		addScaled(hidden, 1, m.norm(name+"post_attention_layernorm", mixed))
		addScaled(hidden, 1, m.norm(name+"post_feedforward_layernorm", m.mlp(name+"mlp.", m.norm(name+"pre_feedforward_layernorm", hidden))))
		return hidden
	}
	addScaled(hidden, residual, mixed)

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
		switch {
		case m.isGemma():
			up[j] *= g / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(g+0.044715*g*g*g)))
		case m.Limit > 0:
			const alpha = 1.702
			up[j] = (max(-m.Limit, min(up[j], m.Limit)) + 1) * silu(alpha*min(g, m.Limit)) / alpha
		default:
			up[j] *= silu(g)
		}
	}
	return m.linear(name+"down_proj", up)
}

func silu(x float64) float64 { return x * sigmoid(x) }

func (m *Model) norm(name string, x []float64) []float64 { return m.normWith(name, x, m.NormEps) }

func (m *Model) normWith(name string, x []float64, eps float64) []float64 {
	out, offset := slices.Clone(m.weights[name+".weight"]), m.normOffset(name)
	rms := math.Sqrt(dot(x, x)/float64(len(x)) + eps)
	for j, v := range x {
		out[j] = (out[j] + offset) * v / rms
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
