package cpu

import (
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/cpu/internal/pool"
	"github.com/belay-engine/belay/plugin/device"
)

const (
	// groupRows is the most rows in a task: few enough to stay in the L2 cache
	// while the weights stream past.
	groupRows = 8 * kernel.TileRows
	// taskBytes is about the least weights in a task.
	taskBytes = 32 << 10
	// inlineMACs is the most multiply-adds that are not worth sharing.
	inlineMACs = 32 << 10
)

// matmulJob splits a Linear by rows and by panels, never along k. Its tasks run
// through the panels of every part for one group of rows, then for the next.
type matmulJob struct {
	kernels kernel.Set
	scratch []matmulScratch

	// serial counts the Linears.
	serial int
	x      kernel.Matrix
	parts  []part
	outs   []kernel.Matrix
	// A task covers up to rows rows and panels panels; a group has perGroup tasks.
	rows, panels, perGroup int
}

// matmulScratch is one worker's memory.
type matmulScratch struct {
	// quantized holds the group of rows that starts at top, in the Linear of
	// that serial. Each worker quantizes the rows it needs, which saves a barrier.
	quantized   []float32
	serial, top int
	// edge holds the results for a panel with padding.
	edge [groupRows * kernel.PanelCols]float32
}

// reserve makes room to quantize rows of that many inputs.
func (j *matmulJob) reserve(inputs int) {
	for i := range j.scratch {
		if s, n := &j.scratch[i], groupRows*kernel.QuantizedLen(inputs); len(s.quantized) < n {
			s.quantized = make([]float32, n)
		}
	}
}

func (d *dev) Linear(out []device.Tensor, x device.Tensor, w device.Linear) {
	if x.Rows == 0 {
		return
	}
	l, j := w.(*linear), &d.matmul
	j.x, j.parts, j.outs = matrix(x), l.parts, j.outs[:0]
	j.serial++

	groups := ceilDiv(x.Rows, groupRows)
	j.rows = ceilDiv(x.Rows, groups*kernel.TileRows) * kernel.TileRows
	atOnce := j.kernels.PanelsAtOnce(x.Rows)
	j.panels = ceilDiv(taskBytes, atOnce*l.parts[0].weight.PanelBytes()) * atOnce

	cols := 0
	j.perGroup = 0
	for i, p := range l.parts {
		if l.split {
			j.outs = append(j.outs, matrix(out[i]))
		} else {
			j.outs = append(j.outs, matrix(out[0]).Columns(cols, cols+p.cols))
		}
		cols += p.cols
		j.perGroup += ceilDiv(p.panels(), j.panels)
	}

	tasks := ceilDiv(x.Rows, j.rows) * j.perGroup
	if x.Len()*cols <= inlineMACs {
		pool.Inline(j, tasks)
	} else {
		d.pool.Run(j, tasks)
	}
}

func (j *matmulJob) Do(worker, task int) {
	top := task / j.perGroup * j.rows
	bottom := min(top+j.rows, j.x.Rows)
	task %= j.perGroup
	for i := range j.parts {
		p := &j.parts[i]
		if tasks := ceilDiv(p.panels(), j.panels); task >= tasks {
			task -= tasks
			continue
		}
		from := task * j.panels
		j.multiply(worker, j.outs[i].Slice(top, bottom), j.input(worker, top, bottom), p, from, min(from+j.panels, p.panels()))
		return
	}
}

// input returns rows top to bottom-1 of x, in the form that the weights take.
func (j *matmulJob) input(worker, top, bottom int) kernel.Matrix {
	x := j.x.Slice(top, bottom)
	if !j.parts[0].weight.Quantized {
		return x
	}
	s, cols := &j.scratch[worker], kernel.QuantizedLen(x.Cols)
	quantized := kernel.Matrix{Data: s.quantized, Rows: x.Rows, Cols: cols, Stride: cols}
	if s.serial != j.serial || s.top != top {
		s.serial, s.top = j.serial, top
		for i := range x.Rows {
			j.kernels.QuantizeRow(quantized.Row(i), x.Row(i))
		}
	}
	return quantized
}

// multiply does panels from to to-1 of a part, in the kernels' order. A panel with
// padding comes last.
func (j *matmulJob) multiply(worker int, out, x kernel.Matrix, p *part, from, to int) {
	const width = kernel.PanelCols
	whole := p.cols / width
	if from < whole {
		j.kernels.MatMul(out.Columns(0, whole*width), x, p.weight, p.bias, from, min(to, whole))
	}
	if whole < to {
		edge, bias := kernel.Matrix{Data: j.scratch[worker].edge[:], Rows: x.Rows, Cols: width, Stride: width}, p.bias
		if bias != nil {
			bias = bias[whole*width:]
		}
		j.kernels.MatMul(edge, x, p.weight.Slice(whole, to), bias, 0, 1)
		for i := range x.Rows {
			copy(out.Row(i)[whole*width:p.cols], edge.Row(i))
		}
	}
}
