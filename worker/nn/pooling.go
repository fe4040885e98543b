package nn

import (
	"cmp"
	"errors"
	"math"

	"github.com/belay-engine/belay/plugin"
)

// Classifier describes an encoder's classification head, out(tanh(dense(x))), which reads
// the first token. It has as many outputs as config.json has labels.
type Classifier struct {
	// Dense and Out name the layers, which have a bias.
	Dense, Out string
}

// Pool ends an encoder, in place of [Scope.Head]. The classifier's tensors go unused
// unless the engine classifies.
func (s Scope) Pool(hidden *Value, c Classifier) {
	if !s.valid(c.Out, hidden.cols == s.m.shape.HiddenSize, "an input as wide as the embedding") {
		return
	}
	m, dense, out := s.m, s.prefix+c.Dense, s.prefix+c.Out
	if m.layout.Pooling == plugin.Classify {
		m.classify(denseLayer{layer: dense, outputs: hidden.cols, bias: true, tanh: true}, denseLayer{layer: out, outputs: m.layout.Labels, bias: true})
	} else {
		m.Skip(dense)
		m.Skip(out)
	}
	m.applyAll(result{}, nil, hidden)
}

// poolLast lets a language model's checkpoint lack the module round its layers, as one
// that was saved without a head does. It reports whether the head is still needed.
func (m *Model) poolLast(head string) (needsHead bool) {
	m.Alias("model", "")
	switch {
	case m.layout.Pooling != plugin.Classify:
		m.Skip("score")
	case m.layout.Labels == 0:
		return true
	default:
		m.classify(denseLayer{layer: "score", outputs: m.layout.Labels})
	}
	m.Skip(head)
	return false
}

func (m *Model) classify(layers ...denseLayer) {
	if m.layout.Labels == 0 {
		m.fail(errors.New("the checkpoint has no classification head, as its class is not one for sequence classification; use --convert embed"))
	}
	m.classifier, m.shape.Labels = layers, m.layout.Labels
}

// denseLayer is a layer of a classifier. It sees one row of each request, and so runs in
// the process's own memory, where no rounding moves the score.
type denseLayer struct {
	layer      string
	outputs    int
	bias, tanh bool

	weights, biases []float32
}

func (d *denseLayer) load(l *loader, inputs int) error {
	weights, err := l.file.Floats(l.name(d.layer+".weight"), d.outputs, inputs)
	d.weights, d.biases = weights.Float32s(), make([]float32, d.outputs)
	if d.bias {
		biases, errBias := l.file.Floats(l.name(d.layer+".bias"), d.outputs)
		d.biases, err = biases.Float32s(), cmp.Or(err, errBias)
	}
	return err
}

func (d *denseLayer) apply(x []float32) []float32 {
	out := make([]float32, d.outputs)
	for i := range out {
		sum := float64(d.biases[i])
		for j, w := range d.weights[i*len(x):][:len(x)] {
			sum += float64(w) * float64(x[j])
		}
		if d.tanh {
			sum = math.Tanh(sum)
		}
		out[i] = float32(sum)
	}
	return out
}

func (p *runnable) Classify(hidden []float32) []float32 {
	for i := range p.classifier {
		hidden = p.classifier[i].apply(hidden)
	}
	return hidden
}
