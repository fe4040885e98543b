package cpu

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// linear is a [device.Linear]. Embed reads the same packed weights as Linear, so
// a tied embedding is held once.
type linear struct {
	parts []part
	split bool
	// next is the layer that ran after this one the last time, which may be a router.
	next *linear
}

// part is one weight matrix, padded to whole panels.
type part struct {
	weight kernel.Panels
	// bias is padded too, or nil.
	bias []float32
	// cols counts the outputs without the padding.
	cols int
	// cuts lists the panels at which another NUMA node's share starts.
	cuts []int
}

func (p *part) panels() int { return ceilDiv(p.cols, kernel.PanelCols) }

func (d *dev) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	l := &linear{split: spec.Split}
	for _, src := range spec.Parts {
		p, err := d.newPart(src, d.formatOf(src.Weight, spec.Head))
		if err != nil {
			return nil, fmt.Errorf("%s: %w", src.Name, err)
		}
		l.parts = append(l.parts, p)
	}
	d.place(l)
	for i, src := range spec.Parts {
		if err := d.fill(&l.parts[i], src); err != nil {
			return nil, fmt.Errorf("%s: %w", src.Name, err)
		}
	}
	return l, nil
}

// TakesQuantized declines what float32 must keep exact, and what --quantization asks to round again.
func (d *dev) TakesQuantized(spec device.LinearSpec) bool {
	if d.quantization != "" && d.quantization != noScheme || d.dtype == plugin.Float32 {
		return false
	}
	return !slices.ContainsFunc(spec.Parts, func(p device.LinearPart) bool {
		if p.Quantized == nil {
			return false
		}
		_, ok := kernel.CodingOf(p.Quantized)
		return !ok
	})
}

func (d *dev) TakesQuantizedExperts(e device.Expert) bool {
	return d.TakesQuantized(device.LinearSpec{Parts: []device.LinearPart{e.Gate, e.Up, e.Down}})
}

// pack copies src into panels. Floats take the format of the empty panels given.
func (d *dev) pack(src device.LinearPart, format kernel.Panels) (part, error) {
	p, err := d.newPart(src, format)
	if err == nil {
		err = d.fill(&p, src)
	}
	return p, err
}

// newPart allocates the panels for src, and leaves them unwritten.
func (d *dev) newPart(src device.LinearPart, format kernel.Panels) (part, error) {
	p := part{weight: format, cols: src.Weight.Rows}
	p.weight.K = src.Weight.Cols
	if src.Quantized != nil {
		coding, ok := kernel.CodingOf(src.Quantized)
		if !ok {
			return part{}, fmt.Errorf("the cpu platform cannot hold %d-bit weights in groups of %d", src.Quantized.Bits, src.Quantized.GroupSize)
		}
		p = part{weight: kernel.Panels{K: src.Quantized.Cols, Coding: coding}, cols: src.Quantized.Rows}
	}
	var err error
	if p.weight.Data, err = d.allocateWeights(p.panels() * p.weight.PanelBytes()); err != nil {
		return part{}, err
	}
	if p.weight.Quantized() {
		if err := d.matmul.reserve(&d.sparse, p.weight); err != nil {
			return part{}, err
		}
	}
	return p, nil
}

func (d *dev) fill(p *part, src device.LinearPart) error {
	switch threads := d.pool.Threads(); {
	case src.Quantized != nil:
		j := codeJob{p.weight, src.Quantized, make([]*kernel.Coder, threads), make([]error, threads)}
		d.pool.Run(j, p.panels())
		if err := cmp.Or(j.errs...); err != nil {
			return err
		}
	case p.weight.Quantized():
		d.pool.Run(quantizeJob{packJob{p.weight, src.Weight}, d.matmul.multiplier, make([][]byte, threads)}, p.panels())
	default:
		d.pool.Run(packJob{p.weight, src.Weight}, p.panels())
	}
	if len(src.Bias.Data) > 0 {
		p.bias = make([]float32, p.panels()*kernel.PanelCols)
		device.Decode(p.bias[:p.cols], src.Bias.DType, src.Bias.Data)
	}
	return nil
}

// transpose returns the elements of a, column by column.
func transpose(a device.Array) []float32 {
	columns := make([]float32, a.Rows*a.Cols)
	for i, v := range a.Float32s() {
		columns[i%a.Cols*a.Rows+i/a.Cols] = v
	}
	return columns
}

// packJob has a task per panel.
type packJob struct {
	dst kernel.Panels
	src device.Array
}

func (j packJob) rows(panel int) device.Array {
	return j.src.Slice(panel*kernel.PanelCols, min((panel+1)*kernel.PanelCols, j.src.Rows))
}

func (j packJob) Do(_, panel int) {
	j.dst.Slice(panel, panel+1).Pack(j.rows(panel).As(j.dst.DType).Data)
}

// quantizeJob packs each panel in the checkpoint's own type, and quantizes that.
type quantizeJob struct {
	packJob
	*multiplier
	// staging holds a panel for each worker. Its padding stays zero.
	staging [][]byte
}

func (j quantizeJob) Do(worker, panel int) {
	packed := kernel.Panels{DType: j.src.DType, K: j.src.Cols}
	padded := kernel.Panels{DType: j.src.DType, K: ceilDiv(j.src.Cols, kernel.GroupInputs) * kernel.GroupInputs}
	if j.staging[worker] == nil {
		j.staging[worker] = make([]byte, padded.PanelBytes())
	}
	packed.Data, padded.Data = j.staging[worker], j.staging[worker]
	packed.Pack(j.rows(panel).Data)
	j.dst.Scratch = &j.workers[worker].scratch
	j.kernels.QuantizeWeights(j.dst.Slice(panel, panel+1), padded)
}

// codeJob has a task per panel of weights that are quantized already. Its slices have an
// element for each worker.
type codeJob struct {
	dst    kernel.Panels
	src    *device.QuantizedWeight
	coders []*kernel.Coder
	errs   []error
}

func (j codeJob) Do(worker, panel int) {
	if j.coders[worker] == nil {
		j.coders[worker] = kernel.NewCoder(j.src)
	}
	j.errs[worker] = cmp.Or(j.errs[worker], j.coders[worker].Pack(j.dst, panel))
}
