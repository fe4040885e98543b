package cpu

import (
	"fmt"

	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// quantizations returns what --quantization can name.
func quantizations() map[string]kernel.Quantization {
	return map[string]kernel.Quantization{int8Scheme: kernel.Int8, int16Scheme: kernel.Int16}
}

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
}

func (p *part) panels() int { return ceilDiv(p.cols, kernel.PanelCols) }

func (d *dev) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	l := &linear{split: spec.Split}
	for _, src := range spec.Parts {
		p, err := d.pack(src, d.dtype, quantizations()[d.quantization])
		if err != nil {
			return nil, fmt.Errorf("%s: %w", src.Name, err)
		}
		l.parts = append(l.parts, p)
	}
	return l, nil
}

// pack copies src into panels of dtype, or of the quantization if there is one.
func (d *dev) pack(src device.LinearPart, dtype plugin.DType, q kernel.Quantization) (part, error) {
	p := part{weight: kernel.Panels{DType: dtype, K: src.Weight.Cols, Quantization: q}, cols: src.Weight.Rows}
	var err error
	if p.weight.Data, err = d.allocateWeights(p.panels() * p.weight.PanelBytes()); err != nil {
		return part{}, err
	}
	if p.weight.Quantized() {
		d.matmul.reserve(p.weight.K)
		d.pool.Run(quantizeJob{packJob{p.weight, src.Weight}, d.kernels, make([][]byte, d.pool.Threads())}, p.panels())
	} else {
		d.pool.Run(packJob{p.weight, src.Weight}, p.panels())
	}
	if len(src.Bias.Data) > 0 {
		p.bias = make([]float32, p.panels()*kernel.PanelCols)
		device.Decode(p.bias[:p.cols], src.Bias.DType, src.Bias.Data)
	}
	return p, nil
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
	kernels kernel.Set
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
	j.kernels.QuantizeWeights(j.dst.Slice(panel, panel+1), padded)
}
