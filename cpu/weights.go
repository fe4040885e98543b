package cpu

import (
	"fmt"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin/device"
)

// linear is a [device.Linear]. Embed reads the same packed weights as Linear, so
// a tied embedding is held once.
type linear struct {
	parts []part
	split bool
}

// part is one weight matrix, padded to whole panels.
type part struct {
	weight kernel.Panels
	// bias is padded too, or nil.
	bias []float32
	// cols counts the outputs without the padding.
	cols int
}

func (p *part) panels() int { return ceilDiv(p.cols, kernel.PanelCols) }

func (d *dev) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	l := &linear{split: spec.Split}
	for _, src := range spec.Parts {
		p, err := d.pack(src)
		if err != nil {
			return nil, fmt.Errorf("%s: %w", src.Name, err)
		}
		l.parts = append(l.parts, p)
	}
	return l, nil
}

func (d *dev) pack(src device.LinearPart) (part, error) {
	p := part{weight: kernel.Panels{DType: d.dtype, K: src.Weight.Cols}, cols: src.Weight.Rows}
	var err error
	if p.weight.Data, err = d.allocateWeights(p.panels() * p.weight.PanelBytes()); err != nil {
		return part{}, err
	}
	d.pool.Run(packJob{p.weight, src.Weight}, p.panels())
	if len(src.Bias.Data) > 0 {
		p.bias = make([]float32, p.panels()*kernel.PanelCols)
		device.Decode(p.bias[:p.cols], src.Bias.DType, src.Bias.Data)
	}
	return p, nil
}

// packJob has a task per panel.
type packJob struct {
	dst kernel.Panels
	src device.Array
}

func (j packJob) Do(_, panel int) {
	rows := j.src.Slice(panel*kernel.PanelCols, min((panel+1)*kernel.PanelCols, j.src.Rows))
	j.dst.Slice(panel, panel+1).Pack(rows.As(j.dst.DType).Data)
}
