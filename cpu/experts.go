package cpu

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// passBytes bounds the experts' intermediate results. A step with more goes
// through the experts in several passes.
const passBytes = 16 << 20

// experts is a [device.Experts].
type experts struct {
	device.ExpertsShape
	router linear
	// routers has one for each worker.
	routers      []*portable.Router
	gateUp, down []linear
	// passRows is the most rows in a pass.
	passRows int
	// next is the Linear that ran after these experts the last time.
	next *linear
}

func (d *dev) NewExperts(spec device.ExpertsSpec) (device.Experts, error) {
	e, err := d.packExperts(spec)
	if err == nil {
		err = d.moe.reserve(&d.sparse, e, spec.MaxTokens)
	}
	if err != nil {
		return nil, fmt.Errorf("%s: %w", spec.Name, err)
	}
	return e, nil
}

func (d *dev) packExperts(spec device.ExpertsSpec) (*experts, error) {
	// The router keeps its stored type, as a rounded logit could choose another expert.
	router, err := d.pack(device.LinearPart{Weight: spec.Router, Bias: spec.RouterBias}, kernel.Panels{DType: spec.Router.DType})
	if err != nil {
		return nil, err
	}
	rowBytes := 4 * (2*spec.Size + spec.HiddenSize)
	e := &experts{
		ExpertsShape: spec.ExpertsShape, router: linear{parts: []part{router}},
		passRows: min(spec.MaxTokens*spec.Routing.TopK, max(passBytes/rowBytes, groupRows)),
	}
	bias := spec.CorrectionBias.Float32s()
	for range d.pool.Threads() {
		e.routers = append(e.routers, portable.NewRouter(spec.Routing, bias))
	}
	for i := range spec.Count {
		w, err := spec.Expert(i)
		if err != nil {
			return nil, err
		}
		parts := make([]part, 3)
		for j, src := range []device.LinearPart{w.Gate, w.Up, w.Down} {
			if parts[j], err = d.pack(src, d.formatOf(src.Weight, false)); err != nil {
				return nil, err
			}
		}
		e.gateUp, e.down = append(e.gateUp, linear{parts: parts[:2]}), append(e.down, linear{parts: parts[2:]})
	}
	return e, nil
}

// moeState is what a call of Experts works in. Every layer shares it.
//
// A token has a row in the experts' matmuls for each of its choices that the
// device holds. The rows are sorted by expert, and then by token.
type moeState struct {
	layer *experts
	// choices has TopK entries for each token, in order of expert. rowOf has the
	// row of each, or -1 if another device holds the expert.
	choices []portable.Choice
	rowOf   []int32
	// tokenOf has the token of each row.
	tokenOf []int32
	// ends has an entry for each expert: expert i has rows ends[i-1] to ends[i]-1, and
	// the first starts at row 0.
	ends []int32
	// The current pass covers rows from to to-1.
	from, to int

	// logits has a row per token. gateUp and results have the rows of one pass.
	logits, gateUp, results []float32
	matmul                  groupedJob
}

// reserve makes room for a layer's calls of up to that many tokens.
func (m *moeState) reserve(a *arena.Arena, e *experts, tokens int) error {
	choices := tokens * e.Routing.TopK
	return cmp.Or(
		arena.Grow(a, &m.choices, choices),
		arena.Grow(a, &m.rowOf, choices),
		arena.Grow(a, &m.tokenOf, choices),
		arena.Grow(a, &m.ends, e.Count),
		arena.Grow(a, &m.logits, tokens*e.Routing.Experts),
		arena.Grow(a, &m.gateUp, e.passRows*2*e.Size),
		arena.Grow(a, &m.results, e.passRows*e.HiddenSize),
		m.matmul.reserve(a, e.Count, max(e.HiddenSize, e.Size)),
	)
}

func (d *dev) Experts(out, x device.Tensor, handle device.Experts) {
	if x.Rows == 0 {
		return
	}
	e, m := handle.(*experts), &d.moe
	m.layer = e
	logits := dense(m.logits, x.Rows, e.Routing.Experts)
	d.matmul.outs = append(d.matmul.outs[:0], logits)
	d.matmul.run(matrix(x), &e.router)
	// Each Linear records which one runs next, so that it can prefetch those weights in
	// later steps. The experts that follow a router differ from step to step, so here
	// the next Linear is recorded on the layer, whose last matmul prefetches it.
	d.matmul.successor = &e.next

	d.eachRow(operands{out: matrix(out), x: logits, moe: m}, func(j *rowJob, worker, token int) {
		j.moe.route(worker, token, j.x.Row(token))
		clear(j.out.Row(token))
	})
	rows := m.sortByExpert(x.Rows)
	for m.from = 0; m.from < rows; m.from = m.to {
		m.to = min(m.from+e.passRows, rows)
		m.multiply(matrix(x), d.matmul.planShared(cmp.Or(e.next, &e.router), x.Rows))
		d.eachRow(operands{out: matrix(out), moe: m}, func(j *rowJob, _, token int) {
			j.moe.addResults(j.kernels, j.out.Row(token), token)
		})
	}
}

// route sets a token's choices.
func (m *moeState) route(worker, token int, logits []float32) {
	k := m.layer.Routing.TopK
	choices := m.choices[token*k:][:k]
	m.layer.routers[worker].Route(choices, logits)
	slices.SortFunc(choices, func(a, b portable.Choice) int { return cmp.Compare(a.Expert, b.Expert) })
}

// sortByExpert numbers the rows with a counting sort, and returns how many there are.
func (m *moeState) sortByExpert(tokens int) int {
	e := m.layer
	choices, ends := m.choices[:tokens*e.Routing.TopK], m.ends[:e.Count]
	clear(ends)
	for _, c := range choices {
		if i := int(c.Expert) - e.First; 0 <= i && i < e.Count {
			ends[i]++
		}
	}
	// Each expert's end starts at its first row, and moves on as rows are handed out.
	var rows int32
	for i, count := range ends {
		ends[i], rows = rows, rows+count
	}
	for at, c := range choices {
		m.rowOf[at] = -1
		if i := int(c.Expert) - e.First; 0 <= i && i < e.Count {
			m.rowOf[at], m.tokenOf[ends[i]] = ends[i], int32(at/e.Routing.TopK)
			ends[i]++
		}
	}
	return int(rows)
}

// multiply sets the results of the pass's rows. following is the Linear that is
// likely to run next.
func (m *moeState) multiply(x kernel.Matrix, following matmulPlan) {
	e, j, rows := m.layer, &m.matmul, m.to-m.from
	j.x, j.tokens, j.clipping, j.following = x, m.tokenOf[m.from:m.to], e.Clipping, following
	j.gateUp.reset(dense(m.gateUp, rows, 2*e.Size))
	j.down.reset(dense(m.results, rows, e.HiddenSize))
	top := 0
	for i, end := range m.ends[:e.Count] {
		if bottom := min(int(end)-m.from, rows); top < bottom {
			j.gateUp.add(j.kernels, &e.gateUp[i], top, bottom)
			j.down.add(j.kernels, &e.down[i], top, bottom)
			top = bottom
		}
	}
	j.run(&j.gateUp)
	j.run(&j.down)
}

// addResults adds a token's weighted results from this pass to sum. Its terms come
// in order of expert, wherever the passes divide them.
func (m *moeState) addResults(kernels kernel.Set, sum []float32, token int) {
	k := m.layer.Routing.TopK
	for at := token * k; at < (token+1)*k; at++ {
		if row := int(m.rowOf[at]); m.from <= row && row < m.to {
			kernels.Blend(sum, sum, m.matmul.down.out.Row(row-m.from), m.choices[at].Weight)
		}
	}
}
