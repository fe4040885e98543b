package cpu

import "github.com/belay-engine/belay/cpu/internal/kernel"

// place puts a layer's weights, before they are written, on the NUMA nodes of the
// workers that are offered them for one row. Up to groupRows rows, the offers differ
// by no more than rounding to tasks.
func (d *dev) place(l *linear) {
	if d.placement == nil {
		return
	}
	plan, firstTask := d.matmul.planShared(l, 1), 0
	for i := range l.parts {
		p := &l.parts[i]
		size := p.weight.PanelBytes()
		cuts := d.placement.Divide(p.weight.Data, func(worker int) int {
			return (d.pool.First(worker, plan.tasks) - firstTask) * plan.panels * size
		})
		for _, cut := range cuts {
			p.cuts = append(p.cuts, cut/size)
		}
		firstTask += ceilDiv(p.panels(), plan.panels)
	}
}

// matMulByNode is MatMul with each node's panels as a matrix of their own. The kernels
// may take a range's panels from anywhere in a matrix, and so from another node.
func (m *multiplier) matMulByNode(out, x kernel.Matrix, w kernel.Panels, p *part, from, to int) {
	const width = kernel.PanelCols
	atOnce, first := m.kernels.PanelsAtOnce(x.Rows), 0
	for i := 0; first < to; i++ {
		end := out.Cols / width
		if i < len(p.cuts) {
			end = min(end, p.cuts[i]/atOnce*atOnce) // A task still starts on a whole tile.
		}
		if start := max(from, first); start < end {
			bias := p.bias
			if bias != nil {
				bias = bias[first*width:]
			}
			m.kernels.MatMul(out.Columns(first*width, end*width), x, w.Slice(first, end), bias, start-first, min(to, end)-first)
		}
		first = end
	}
}
