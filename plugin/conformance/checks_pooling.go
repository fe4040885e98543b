package conformance

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/conformance/internal/reference"
)

func poolingChecks() []check {
	// Revision 1 carries exactly one cache group, and an encoder has none.
	encoder := func(c check, method plugin.PoolingMethod) check {
		c.settings, c.since = settings{architecture: reference.BERT, pooling: method}, 2
		return c
	}
	checks := []check{
		encoder(check{name: "pooling/mean", run: packedTexts,
			suspect: "AttendBidirectional, which must keep the texts of a step apart, GELU, LayerNorm, the token types, or the rows that a mean covers"}, plugin.PoolMean),
		encoder(check{name: "pooling/refusals", run: badTexts, suspect: "a request that is not validated"}, plugin.PoolMean),
		encoder(check{name: "pooling/first", run: packedTexts, once: true, suspect: "a row that is not the first of its text"}, plugin.Embed),
		encoder(check{name: "pooling/classifier", run: packedTexts, once: true, suspect: "the head, whose logits are returned as they are"}, plugin.Classify),
		{name: "pooling/last", settings: settings{pooling: plugin.Embed}, run: func(d *driver) { d.poolInChunks(nil, nil) },
			suspect: "a vector that is normalised, lacks the final norm, or is from another row than the last token's"},
		{name: "pooling/labels", settings: settings{pooling: plugin.Classify}, run: labelledTexts, once: true,
			suspect: "logits that are not in the order of each request's own labels"},
	}
	for i := range checks {
		checks[i].needs = plugin.Pooling
	}
	return checks
}

// pair adds a text of n tokens, of which the second half has the type 1.
func (d *driver) pair(number, n int) *request {
	r := d.add(d.text(number, n), plugin.Sampling{})
	r.tokenTypes = slices.Concat(make([]int32, n/2), slices.Repeat([]int32{1}, n-n/2))
	return r
}

func packedTexts(d *driver) {
	plain := func(number, n int) share { return d.add(d.text(number, n), plugin.Sampling{}).rest() }
	d.step(plain(0, 1))
	d.step(d.pair(0, 17).rest(), plain(1, 2), d.pair(2, 70).rest(), plain(3, 1), plain(4, 33))
	d.step(plain(5, 9), d.pair(6, 4).rest())
}

func badTexts(d *driver) {
	d.refuseEach(d.pair(0, 6), []spoiler{
		{"an encoder's prompt is not scheduled whole", func(p *plan) { p.New[0].NumScheduled-- }},
		{"a token has no type", func(p *plan) { p.New[0].TokenTypes = p.New[0].TokenTypes[1:] }},
		{"a token type is outside the model's", func(p *plan) { p.New[0].TokenTypes[1] = int32(d.model.TokenTypes) }},
		{"a token type is negative", func(p *plan) { p.New[0].TokenTypes[1] = -1 }},
		{"a request has labels, and the worker does not classify", func(p *plan) { p.New[0].Labels = []int32{1} }},
	})
}

// poolInChunks has a step in which only the middle request ends, a prefix hit, and a preemption.
func (d *driver) poolInChunks(labels, otherLabels []int32) {
	prompt := d.text(0, d.config.BlockSize+9)
	long, short, resumed, hitting := d.add(prompt, plugin.Sampling{}), d.add(d.text(1, 5), plugin.Sampling{}),
		d.add(d.text(2, 11), plugin.Sampling{}), d.add(prompt[:len(prompt)-2], plugin.Sampling{})
	long.labels, short.labels, resumed.labels, hitting.labels = labels, otherLabels, labels, otherLabels
	d.step(long.chunk(7), short.rest(), resumed.chunk(4))
	d.preempt(resumed)
	d.step(long.chunk(d.config.BlockSize+1), resumed.rest())
	d.hit(hitting, long, 1)
	d.step(hitting.rest(), long.rest())
}

func labelledTexts(d *driver) {
	r := d.add(d.text(0, 4), plugin.Sampling{})
	r.labels = []int32{7, 3}
	d.refuseEach(r, []spoiler{
		{"a language model classifies, and a request has no labels", func(p *plan) { p.New[0].Labels = nil }},
		{"a label is outside the vocabulary", func(p *plan) { p.New[0].Labels[1] = int32(d.model.VocabSize) }},
	})
	d.poolInChunks([]int32{int32(d.model.VocabSize - 1), 0}, []int32{40, 200, 9})
}

func (v verdict) judgeVector(out *plugin.RequestOutput) {
	v.require(out.Failure == "", "the request failed for no reason: %s", out.Failure)
	v.require(len(out.Tokens) == 0, "the worker pools, but the request gained the tokens %v", out.Tokens)
	var want []float64
	if v.yields {
		want = v.vector()
	}
	v.require(len(out.Vector) == len(want), "the vector has %d values, where %d are due", len(out.Vector), len(want))
	for i, got := range out.Vector {
		v.require(v.near(got, want[i]), "value %d of the vector is %.4f, but %.4f in the reference, and %s may be off by %g", i, got, want[i], v.precision(), v.tolerance())
	}
}

func (v verdict) vector() (logits []float64) {
	m, method := v.ownModel, v.config.Pooling
	switch {
	case method == plugin.PoolMean:
		return reference.Mean(m.Encode(v.tokens, v.tokenTypes))
	case method == plugin.PoolFirst:
		return m.Encode(v.tokens, v.tokenTypes)[0]
	case method == plugin.PoolLast:
		return m.Predict(v.tokens).Hidden
	case m.IsEncoder():
		return m.Classify(m.Encode(v.tokens, v.tokenTypes)[0])
	}
	for _, label := range v.labels {
		logits = append(logits, m.Predict(v.tokens).Logits[label])
	}
	return logits
}

// checkPooling holds Configure's method and sizes to the model.
func (d *driver) checkPooling(asked plugin.PoolingMethod, setup plugin.Setup) {
	method, size := asked, d.model.HiddenSize
	switch {
	case asked == plugin.Classify:
		size = d.model.Labels
	case asked == plugin.Embed && d.model.IsEncoder():
		method = plugin.PoolFirst
	case asked == plugin.Embed:
		method = plugin.PoolLast
	}
	d.require(setup.Config.Pooling == method && setup.Model.VectorSize == size && setup.Model.TokenTypes == d.model.TokenTypes,
		"the pooling %q must give the method %q, a VectorSize of %d and %d TokenTypes, but Configure gives %q, %d and %d",
		asked, method, size, d.model.TokenTypes, setup.Config.Pooling, setup.Model.VectorSize, setup.Model.TokenTypes)
}
