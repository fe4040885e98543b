package cpu

import (
	"cmp"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/cpu/internal/pool"
	"github.com/belay-engine/belay/plugin/device"
)

const (
	// groupRows is the most rows in a task: few enough to stay in the L2 cache
	// while the weights stream past.
	groupRows = kernel.QuantizedRows
	// taskBytes is about the least weights in a task, unless that would leave a thread without one.
	taskBytes = 64 << 10
	// inlineMACs is the most multiply-adds that are not worth sharing.
	inlineMACs = 32 << 10
)

// matmulPlan splits a Linear by rows and by panels, never along k. Its tasks run
// through the panels of every part for one group of rows, then for the next.
type matmulPlan struct {
	parts []part
	// A task covers up to rows rows and panels panels; a group has perGroup tasks.
	rows, panels, perGroup, tasks int
}

// planMatmul makes about a whole number of tasks for each of that many threads.
func planMatmul(kernels kernel.Set, l *linear, rows, threads int) matmulPlan {
	plan, atOnce, panels := matmulPlan{parts: l.parts}, kernels.PanelsAtOnce(rows), 0
	plan.rows = ceilDiv(rows, ceilDiv(rows, groupRows)*kernel.TileRows) * kernel.TileRows
	for i := range l.parts {
		panels += l.parts[i].panels()
	}
	share, least := ceilDiv(panels, threads), max(atOnce, taskBytes/l.parts[0].weight.PanelBytes())
	plan.panels = ceilDiv(share, atOnce*max(1, share/least)) * atOnce
	for i := range l.parts {
		plan.perGroup += ceilDiv(l.parts[i].panels(), plan.panels)
	}
	plan.tasks = ceilDiv(rows, plan.rows) * plan.perGroup
	return plan
}

// locate returns a task's part and its first panel there. Tasks past the last wrap round.
func (p *matmulPlan) locate(task int) (part, panel int) {
	panel = task % p.perGroup * p.panels
	for panel >= p.parts[part].panels() {
		panel -= ceilDiv(p.parts[part].panels(), p.panels) * p.panels
		part++
	}
	return part, panel
}

// weights returns the memory from a task's first panel on.
func (p *matmulPlan) weights(task int) []byte {
	part, panel := p.locate(task)
	w := &p.parts[part].weight
	return w.Data[panel*w.PanelBytes():]
}

// matmulJob runs the tasks of a Linear.
type matmulJob struct {
	*multiplier
	scratch []matmulScratch

	// serial counts the Linears.
	serial int
	// successor is where the latest layer notes which one follows it.
	successor **linear
	x         kernel.Matrix
	outs      []kernel.Matrix
	// following is a guess at the next Linear's plan.
	plan, following matmulPlan
}

// matmulScratch is one worker's memory.
type matmulScratch struct {
	// Each worker quantizes the rows it needs, which saves a barrier.
	quantized []float32
	holds     preparedRows
}

// preparedRows names the group of rows that starts at top, in the matmul of that serial.
type preparedRows struct {
	serial, top int
	format      kernel.RowFormat
}

// rowStride pads a row of that many words to an odd number of cache lines, which keeps
// neighbouring rows out of each other's cache sets.
func rowStride(words int) int { return (ceilDiv(words, 16) | 1) * 16 }

// reserve makes room to multiply by quantized weights.
func (j *matmulJob) reserve(a *arena.Arena, w kernel.Panels) (err error) {
	for i := range j.scratch {
		err = cmp.Or(err, arena.Grow(a, &j.scratch[i].quantized, groupRows*rowStride(w.RowFormat().Len(w.K))),
			arena.Grow(a, &j.workers[i].scratch.Data, w.ScratchBytes()))
	}
	return err
}

func (d *dev) Linear(out []device.Tensor, x device.Tensor, w device.Linear) {
	if x.Rows == 0 {
		return
	}
	l, j, cols := w.(*linear), &d.matmul, 0
	j.outs = j.outs[:0]
	for i, p := range l.parts {
		j.outs = append(j.outs, partOf(out, l.split, i, cols, p.cols))
		cols += p.cols
	}
	j.run(matrix(x), l)
}

// partOf returns the result of a layer's part i. Unless the layer is split, its columns start at left.
func partOf(out []device.Tensor, split bool, i, left, cols int) kernel.Matrix {
	if split {
		return matrix(out[i])
	}
	return matrix(out[0]).Columns(left, left+cols)
}

// run multiplies x by each part of l, into j.outs.
func (j *matmulJob) run(x kernel.Matrix, l *linear) {
	if j.successor != nil {
		*j.successor = l
	}
	j.successor, j.x = &l.next, x
	j.plan, j.following = j.planShared(l, x.Rows), j.planShared(cmp.Or(l.next, l), x.Rows)
	j.serial++

	cols := 0
	for _, out := range j.outs {
		cols += out.Cols
	}
	j.share(j, j.plan.tasks, x.Rows*x.Cols*cols)
}

func (j *matmulJob) Do(worker, task int) {
	top := task / j.plan.perGroup * j.plan.rows
	bottom := min(top+j.plan.rows, j.x.Rows)
	i, from := j.plan.locate(task)
	p := j.plan.parts[i]
	p.weight.Next = j.next(worker, task)
	j.multiply(worker, j.outs[i].Slice(top, bottom), j.input(worker, top, bottom, &p.weight), &p, from, min(from+j.plan.panels, p.panels()))
}

// next returns the weights that a worker is likely to need after a task: those of
// the following one while its own share lasts, and then its first of the next Linear.
func (j *matmulJob) next(worker, task int) []byte {
	if j.continues(worker, task, j.plan.tasks) {
		return j.plan.weights(task + 1)
	}
	return j.following.weights(j.pool.First(worker, j.following.tasks))
}

// input returns rows top to bottom-1 of x, in the form that w takes.
func (j *matmulJob) input(worker, top, bottom int, w *kernel.Panels) kernel.Matrix {
	x := j.x.Slice(top, bottom)
	if !w.Quantized() {
		return x
	}
	s, want := &j.scratch[worker], preparedRows{j.serial, top, w.RowFormat()}
	words := want.format.Len(x.Cols)
	quantized := kernel.Matrix{Data: s.quantized, Rows: x.Rows, Cols: words, Stride: rowStride(words)}
	if s.holds != want {
		s.holds = want
		for i := range x.Rows {
			j.kernels.QuantizeRow(quantized.Row(i), x.Row(i), want.format)
		}
	}
	return quantized
}

// multiplier is what plain and grouped matmuls share.
type multiplier struct {
	kernels kernel.Set
	pool    *pool.Pool
	workers []multiplierScratch
}

// multiplierScratch is one worker's memory.
type multiplierScratch struct {
	scratch kernel.Scratch
	// edge holds the results for a panel with padding.
	edge [groupRows * kernel.PanelCols]float32
}

// planShared plans a matmul that has the pool to itself.
func (m *multiplier) planShared(l *linear, rows int) matmulPlan {
	return planMatmul(m.kernels, l, rows, m.pool.Threads())
}

// share runs a job of that many multiply-adds, on every worker if that is worthwhile.
func (m *multiplier) share(job pool.Job, tasks, macs int) {
	if macs <= inlineMACs {
		pool.Inline(job, tasks)
	} else {
		m.pool.Run(job, tasks)
	}
}

// continues reports whether a worker is offered both a task and the next, out of n.
func (m *multiplier) continues(worker, task, n int) bool {
	return m.pool.First(worker, n) <= task && task+1 < m.pool.First(worker+1, n)
}

// multiply does panels from to to-1 of a part, in the kernels' order. A panel with
// padding comes last.
func (m *multiplier) multiply(worker int, out, x kernel.Matrix, p *part, from, to int) {
	const width = kernel.PanelCols
	whole, w := p.cols/width, p.weight
	w.Scratch = &m.workers[worker].scratch
	if p.cuts != nil {
		m.matMulByNode(out.Columns(0, whole*width), x, w, p, from, min(to, whole))
	} else if from < whole {
		m.kernels.MatMul(out.Columns(0, whole*width), x, w, p.bias, from, min(to, whole))
	}
	if whole < to {
		edge, bias := dense(m.workers[worker].edge[:], x.Rows, width), p.bias
		if bias != nil {
			bias = bias[whole*width:]
		}
		m.kernels.MatMul(edge, x, w.Slice(whole, to), bias, 0, 1)
		for i := range x.Rows {
			copy(out.Row(i)[whole*width:p.cols], edge.Row(i))
		}
	}
}
