package nn

import (
	"cmp"
	"math"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/nn/rope"
)

// Bidirectional describes attention without a mask or a cache, as encoders and vision
// towers have it. Every projection has a bias.
type Bidirectional struct {
	Heads int
	// QKV names the three projections, or one that holds their rows in that order.
	// Out names the last.
	QKV []string
	Out string
	// RoPE may be nil.
	RoPE *rope.Embedding
	// Windowed keeps a patch's attention within its [Vision.Window].
	Windowed bool
}

// Bidirectional adds such attention, of which each rank has some heads. It needs [device.Encoder].
func (s Scope) Bidirectional(name string, x *Value, c Bidirectional) *Value {
	if !s.valid(name, c.Heads > 0 && x.cols%c.Heads == 0 && (len(c.QKV) == 1 || len(c.QKV) == 3), "Heads that divide its input, and one or three names in QKV") ||
		!s.valid(name, c.RoPE == nil || fits(c.RoPE, x.cols/c.Heads), "a RoPE that fits in its heads") {
		return x
	}
	s, m, headSize := s.In(name), s.m, x.cols/c.Heads
	m.checkHeadsSplit("attention", c.Heads, c.Heads)
	size, heads := m.paddedHeadSize(headSize), m.heads(c.Heads, headSize)
	values := heads.padded(size).axis()
	keys := values
	if c.RoPE != nil {
		keys = heads.rotary(c.RoPE, size).axis()
	}
	parts := []part{{rows: keys}, {rows: keys}, {rows: values}}
	for i, layer := range c.QKV {
		parts[i].layer = s.prefix + layer
	}
	if len(c.QKV) == 1 {
		parts = fuse(parts[0].layer, parts...)
	}
	qkv := s.columnParallel(x, true, true, parts...)
	q, k := qkv[0], qkv[1]
	if c.RoPE != nil {
		q, k = m.rotate(q, k, c.RoPE, size)
	}
	op := &bidirectional{windowed: c.Windowed, spec: device.BidirectionalSpec{Heads: q.cols / size, HeadSize: size, Scale: float32(1 / math.Sqrt(float64(headSize)))}}
	return s.rowParallel(c.Out, m.apply(op, q.cols, q, k, qkv[2]), values, x.cols, true)
}

type bidirectional struct {
	spec     device.BidirectionalSpec
	windowed bool
	handle   device.Bidirectional
}

func (*bidirectional) mixesTokens() {}

func (op *bidirectional) run(s *step, out, in []device.Tensor) {
	ends := s.Ends
	if op.windowed {
		ends = s.grid.windowEnds
	}
	s.encoder.AttendBidirectional(out[0], in[0], in[1], in[2], op.handle, ends)
}

func (op *bidirectional) load(l *loader) (err error) {
	var ok bool
	if op.spec.MaxTokens = l.limits.MaxTokens; l.dev == nil {
		return nil
	}
	if op.handle, ok = l.bidirectional[op.spec]; !ok {
		op.handle, err = l.encoder.NewBidirectional(op.spec)
		l.bidirectional[op.spec] = op.handle
	}
	return loading("attention without a cache", err)
}

// GELUMLP describes down(gelu(up(x))), where both layers have a bias.
type GELUMLP struct {
	// Up and Down name the layers.
	Up, Down string
	// Size is the width between them. Outputs is that of the result, or 0 for the input's.
	Size, Outputs int
	// Approximate selects GELU's tanh form.
	Approximate bool
}

// GELUMLP adds such an MLP, of which each rank has a slice. It needs [device.Encoder].
func (s Scope) GELUMLP(x *Value, c GELUMLP) *Value {
	if !s.valid(c.Up, c.Size > 0 && c.Outputs >= 0, "a positive Size") {
		return x
	}
	inner := s.m.slice(c.Size)
	up := s.columnParallel(x, false, true, part{s.prefix + c.Up, inner})[0]
	return s.rowParallel(c.Down, s.m.apply(gelu{c.Approximate}, up.cols, up), inner, cmp.Or(c.Outputs, x.cols), true)
}

type gelu struct{ approximate bool }

func (op gelu) run(s *step, out, in []device.Tensor) { s.encoder.GELU(out[0], in[0], op.approximate) }

// Positions adds a learned embedding of each token's position, as wide as that of the
// tokens. The table has so many rows, and position 0 reads row first.
func (s Scope) Positions(name string, rows, first int) *Value {
	s.valid(name, first >= 0 && first < rows, "a first row within its table")
	s.m.shape.MaxPositions = rows - first
	return s.m.apply(&lookup{layer: s.prefix + name, rows: span(first, rows-first, rows), cols: s.m.shape.HiddenSize}, s.m.shape.HiddenSize)
}

// TokenTypes adds a learned embedding of each token's type, of which there are n.
func (s Scope) TokenTypes(name string, n int) *Value {
	s.valid(name, n > 0, "at least one type")
	s.m.shape.TokenTypes = n
	return s.m.apply(&lookup{layer: s.prefix + name, rows: whole(n), cols: s.m.shape.HiddenSize, byType: true}, s.m.shape.HiddenSize)
}

// lookup reads a small table, which every rank holds whole and unquantized.
type lookup struct {
	layer  string
	rows   axis
	cols   int
	byType bool
	table  device.Tensor
}

func (op *lookup) run(s *step, out, _ []device.Tensor) {
	rows := s.Positions
	if op.byType {
		rows = s.TokenTypes
	}
	s.dev.Gather(out[0], op.table, rows)
}

func (op *lookup) load(l *loader) error {
	table, err := l.floats(l.name(op.layer+".weight"), op.rows.total, op.cols)
	if err != nil || l.dev == nil {
		return err
	}
	op.table, err = l.dev.Upload(cutArray(table, op.rows, whole(op.cols)))
	return loading(l.name(op.layer), err)
}
