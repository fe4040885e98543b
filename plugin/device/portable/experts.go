package portable

import (
	"cmp"
	"errors"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// stagingRows is the most tokens that go through an expert at once.
const stagingRows = 256

// experts is the fallback's [device.Experts].
type experts struct {
	device.ExpertsShape
	router *Router
	// routerWeight has a row per expert.
	routerWeight, routerBias []float32
	gateUp, down             []device.Linear
	staging                  *staging
}

type stagingShape struct{ rows, hidden, size int }

// staging holds one expert's operands on the device, and a step's routing.
type staging struct {
	x, gateUp, gated, y device.Tensor

	logits  []float32
	choices []Choice
	// chosen lists the entries of choices that name the current expert.
	chosen []int
}

// NewExperts implements [device.MoE]. Each expert becomes two of the device's own
// linear layers.
func (f *Fallback) NewExperts(spec device.ExpertsSpec) (_ device.Experts, err error) {
	e := &experts{
		ExpertsShape: spec.ExpertsShape,
		router:       NewRouter(spec.Routing, spec.CorrectionBias.Float32s()),
		routerWeight: spec.Router.Float32s(),
		routerBias:   spec.RouterBias.Float32s(),
		gateUp:       make([]device.Linear, spec.Count),
		down:         make([]device.Linear, spec.Count),
	}
	for i := range spec.Count {
		w, err := spec.Expert(i)
		if err != nil {
			return nil, err
		}
		if e.gateUp[i], err = f.newLinear(w.Gate, w.Up); err != nil {
			return nil, err
		}
		if e.down[i], err = f.newLinear(w.Down); err != nil {
			return nil, err
		}
	}
	e.staging, err = f.stagingFor(stagingShape{min(spec.MaxTokens, stagingRows), spec.HiddenSize, spec.Size})
	return e, err
}

func (f *Fallback) newLinear(parts ...device.LinearPart) (device.Linear, error) {
	spec := device.LinearSpec{Parts: parts}
	if parts[0].Int8 == nil {
		return f.dev.NewLinear(spec)
	}
	w8a8, ok := f.dev.(device.W8A8)
	if !ok {
		return nil, errors.New("the experts are quantized, but the device is not a device.W8A8")
	}
	return w8a8.NewInt8Linear(spec)
}

func (f *Fallback) stagingFor(shape stagingShape) (*staging, error) {
	if s := f.staging[shape]; s != nil {
		return s, nil
	}
	var s staging
	var errs [4]error
	s.x, errs[0] = f.dev.NewTensor(shape.rows, shape.hidden)
	s.gateUp, errs[1] = f.dev.NewTensor(shape.rows, 2*shape.size)
	s.gated, errs[2] = f.dev.NewTensor(shape.rows, shape.size)
	s.y, errs[3] = f.dev.NewTensor(shape.rows, shape.hidden)
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, err
	}
	f.staging[shape] = &s
	return &s, nil
}

// Experts implements [device.MoE]. It adds a token's experts in the order of their indices.
func (f *Fallback) Experts(out, x device.Tensor, handle device.Experts) {
	e := handle.(*experts)
	tokens, sums, s := f.read(&f.x, x), resize(&f.out, out.Len()), e.staging
	e.route(tokens)
	clear(sums)
	for i := range e.Count {
		s.chosen = s.chosen[:0]
		for at, c := range s.choices {
			if int(c.Expert) == e.First+i {
				s.chosen = append(s.chosen, at)
			}
		}
		for chosen := range slices.Chunk(s.chosen, s.x.Rows) {
			f.addExpert(sums, tokens, e, i, chosen)
		}
	}
	f.dev.Write(out, sums)
}

// route gives each token TopK entries of the staging's choices.
func (e *experts) route(tokens []float32) {
	hidden, k := e.HiddenSize, e.Routing.TopK
	logits, choices := resize(&e.staging.logits, e.Routing.Experts), resize(&e.staging.choices, len(tokens)/hidden*k)
	for t := range len(tokens) / hidden {
		for i := range logits {
			var sum float64
			for j, w := range e.routerWeight[i*hidden:][:hidden] {
				sum += float64(w) * float64(tokens[t*hidden+j])
			}
			if logits[i] = float32(sum); e.Biased {
				logits[i] += e.routerBias[i]
			}
		}
		e.router.Route(choices[t*k:][:k], logits)
	}
}

// addExpert runs the device's expert i for some of the choices that name it, and
// adds the weighted results to their tokens' sums.
func (f *Fallback) addExpert(sums, tokens []float32, e *experts, i int, chosen []int) {
	s, hidden, n := e.staging, e.HiddenSize, len(chosen)
	rows := resize(&f.y, n*hidden)
	for row, at := range chosen {
		copy(rows[row*hidden:][:hidden], tokens[at/e.Routing.TopK*hidden:])
	}
	x, gateUp, gated, y := s.x.Slice(0, n), s.gateUp.Slice(0, n), s.gated.Slice(0, n), s.y.Slice(0, n)
	f.dev.Write(x, rows)
	f.dev.Linear([]device.Tensor{gateUp}, x, e.gateUp[i])
	if e.Clipping == (device.Clipping{}) {
		f.dev.SwiGLU(gated, gateUp)
	} else {
		f.clippedSwiGLU(gated, gateUp, e.Clipping)
	}
	f.dev.Linear([]device.Tensor{y}, gated, e.down[i])
	rows = f.read(&f.y, y)
	for row, at := range chosen {
		sum := sums[at/e.Routing.TopK*hidden:]
		for j, v := range rows[row*hidden:][:hidden] {
			sum[j] += float32(s.choices[at].Weight * v)
		}
	}
}
