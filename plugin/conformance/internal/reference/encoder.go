package reference

import (
	"fmt"
	"math"
	"slices"
)

// Encode returns BERT's last hidden state for each token. types may be empty.
func (m *Model) Encode(tokens, types []int32) [][]float64 {
	row := func(table string, i int) []float64 {
		return m.weights["embeddings."+table+"_embeddings.weight"][i*m.HiddenSize:][:m.HiddenSize]
	}
	types, hidden := slices.Concat(types, make([]int32, len(tokens))), make([][]float64, len(tokens))
	for i, token := range tokens {
		hidden[i] = m.addAndNorm("embeddings.LayerNorm", sum(row("word", int(token)), row("token_type", int(types[i]))), row("position", i))
	}
	for layer := range m.Layers {
		at := fmt.Sprintf("encoder.layer.%d.", layer)
		var q, k, v [][]float64
		for _, x := range hidden {
			q, k, v = append(q, m.linear(at+"attention.self.query", x)), append(k, m.linear(at+"attention.self.key", x)), append(v, m.linear(at+"attention.self.value", x))
		}
		for i, x := range hidden {
			mixed := attendAmong(m.HeadSize, q[i], k, v, func(int) bool { return true })
			x = m.addAndNorm(at+"attention.output.LayerNorm", x, m.linear(at+"attention.output.dense", mixed))
			hidden[i] = m.addAndNorm(at+"output.LayerNorm", x, m.linear(at+"output.dense", apply(gelu, m.linear(at+"intermediate.dense", x))))
		}
	}
	return hidden
}

// Classify returns the logits of BERT's head, given the first token's hidden state.
func (m *Model) Classify(first []float64) []float64 {
	return m.linear("classifier", apply(math.Tanh, m.linear("pooler.dense", first)))
}

// Mean returns the mean of the rows.
func Mean(rows [][]float64) []float64 {
	mean := make([]float64, len(rows[0]))
	for _, row := range rows {
		addScaled(mean, 1/float64(len(rows)), row)
	}
	return mean
}

// addAndNorm returns the LayerNorm of a + b.
func (m *Model) addAndNorm(name string, a, b []float64) []float64 {
	const eps = 1e-12
	x, mean := sum(a, b), 0.0
	for _, v := range x {
		mean += v / float64(len(x))
	}
	return sum(m.normWith(name, apply(func(v float64) float64 { return v - mean }, x), eps), m.weights[name+".bias"])
}

// attendAmong returns each head's attention over the rows that the query sees.
func attendAmong(headSize int, q []float64, keys, values [][]float64, sees func(row int) bool) (out []float64) {
	for first := 0; first < len(q); first += headSize {
		head, total := make([]float64, headSize), 0.0
		for row := range keys {
			if sees(row) {
				weight := math.Exp(dot(q[first:][:headSize], keys[row][first:]) / math.Sqrt(float64(headSize)))
				addScaled(head, weight, values[row][first:])
				total += weight
			}
		}
		out = append(out, scaled(1/total, head)...)
	}
	return out
}

func gelu(x float64) float64 { return x / 2 * math.Erfc(-x/math.Sqrt2) }

// apply replaces each element by f of it.
func apply(f func(float64) float64, x []float64) []float64 {
	for j, v := range x {
		x[j] = f(v)
	}
	return x
}

func sum(a, b []float64) []float64 {
	out := slices.Clone(a)
	addScaled(out, 1, b)
	return out
}

// encoder adds BERT's weights. With a head, the others are in a module of their own.
func (g generator) encoder() {
	root, size := "", g.HiddenSize
	if g.Labels > 0 {
		root = "bert."
		g.biased("bert.pooler.dense", 1, size, size)
		g.biased("classifier", logitGain, g.Labels, size)
	}
	norm := func(name string) {
		g.norm(name, 1, size)
		g.add(name+".bias", 0, 0.3, size)
	}
	g.add(root+"embeddings.word_embeddings.weight", 0, 1, g.VocabSize, size)
	g.add(root+"embeddings.token_type_embeddings.weight", 0, 1, g.TokenTypes, size)
	g.add(root+"embeddings.position_embeddings.weight", 0, 1, g.MaxPositions, size)
	norm(root + "embeddings.LayerNorm")
	for layer := range g.Layers {
		at := fmt.Sprintf("%sencoder.layer.%d.", root, layer)
		g.biased(at+"attention.self.query", scoreGain, size, size)
		g.biased(at+"attention.self.key", scoreGain, size, size)
		g.biased(at+"attention.self.value", 1, size, size)
		g.biased(at+"attention.output.dense", 1, size, size)
		norm(at + "attention.output.LayerNorm")
		g.biased(at+"intermediate.dense", 1, g.MLPSize, size)
		g.biased(at+"output.dense", 1, size, g.MLPSize)
		norm(at + "output.LayerNorm")
	}
}

func (g generator) biased(name string, gain float64, outputs, inputs int) {
	g.linear(name, gain, outputs, inputs)
	g.add(name+".bias", 0, 0.3, outputs)
}
