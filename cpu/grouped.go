package cpu

import (
	"slices"
	"sort"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin/device"
)

// groupedPlan is a grouped matmul: each run of rows has the weights of its own
// expert. Its tasks are those of each expert's [matmulPlan], one after another.
type groupedPlan struct {
	out     kernel.Matrix
	experts []expertPlan
	tasks   int
}

// expertPlan covers rows top to bottom-1, in tasks that start at firstTask.
type expertPlan struct {
	matmulPlan
	top, bottom, firstTask int
}

func (g *groupedPlan) reset(out kernel.Matrix) { *g = groupedPlan{out: out, experts: g.experts[:0]} }

// add gives rows top to bottom-1 to an expert's layer.
func (g *groupedPlan) add(kernels kernel.Set, l *linear, top, bottom int) {
	plan := planMatmul(kernels, l, bottom-top, 1)
	g.experts = append(g.experts, expertPlan{plan, top, bottom, g.tasks})
	g.tasks += plan.tasks
}

// locate returns a task's expert, and its number among that expert's tasks.
func (g *groupedPlan) locate(task int) (*expertPlan, int) {
	p := &g.experts[sort.Search(len(g.experts), func(i int) bool { return g.experts[i].firstTask > task })-1]
	return p, task - p.firstTask
}

// weights returns the memory from a task's first panel on.
func (g *groupedPlan) weights(task int) []byte {
	p, task := g.locate(task)
	return p.weights(task)
}

// groupedJob runs the two grouped matmuls of a mixture of experts. A worker
// prepares the input rows that it needs, by gathering tokens for the first and by
// SwiGLU for the second, so each matmul has only one barrier.
type groupedJob struct {
	*multiplier
	inputs []groupedInput

	// tokens has the row of x for each row of the matmuls.
	x        kernel.Matrix
	tokens   []int32
	clipping device.Clipping
	// running is gateUp or down, and serial counts the runs.
	gateUp, down groupedPlan
	running      *groupedPlan
	serial       int
	// following is a guess at the next Linear's plan.
	following matmulPlan
}

// groupedInput is one worker's prepared rows.
type groupedInput struct {
	rows  []float32
	holds preparedRows
	// gated holds one row of SwiGLU until it is quantized.
	gated []float32
}

// inputStride leaves room for a row of k inputs in any form.
func inputStride(k int) int { return rowStride(max(k, kernel.GroupInputs)) }

// reserve makes room for that many experts, with rows of up to k inputs.
func (j *groupedJob) reserve(a *arena.Arena, experts, k int) error {
	j.gateUp.experts, j.down.experts = slices.Grow(j.gateUp.experts[:0], experts), slices.Grow(j.down.experts[:0], experts)
	for i := range j.inputs {
		if err := arena.Grow(a, &j.inputs[i].rows, groupRows*inputStride(k)); err != nil {
			return err
		}
		if err := arena.Grow(a, &j.inputs[i].gated, k); err != nil {
			return err
		}
	}
	return nil
}

func (j *groupedJob) run(g *groupedPlan) {
	j.running = g
	j.serial++
	j.share(j, g.tasks, g.out.Rows*g.out.Cols*g.experts[0].parts[0].weight.K)
}

func (j *groupedJob) Do(worker, task int) {
	plan, own := j.running.locate(task)
	top := plan.top + own/plan.perGroup*plan.rows
	bottom := min(top+plan.rows, plan.bottom)
	i, from := plan.locate(own)
	p := plan.parts[i]
	p.weight.Next = j.next(worker, task)
	out := j.running.out.Slice(top, bottom).Columns(i*p.cols, (i+1)*p.cols)
	j.multiply(worker, out, j.input(worker, top, bottom, &p.weight), &p, from, min(from+plan.panels, p.panels()))
}

// next returns the weights that a worker is likely to need after a task: those of
// the following one while its own share lasts, and then its first of the next matmul.
func (j *groupedJob) next(worker, task int) []byte {
	switch {
	case j.continues(worker, task, j.running.tasks):
		return j.running.weights(task + 1)
	case j.running == &j.gateUp:
		return j.down.weights(j.pool.First(worker, j.down.tasks))
	}
	return j.following.weights(j.pool.First(worker, j.following.tasks))
}

// input returns rows top to bottom-1 of the running matmul's input, in the form that w takes.
func (j *groupedJob) input(worker, top, bottom int, w *kernel.Panels) kernel.Matrix {
	in, want := &j.inputs[worker], preparedRows{j.serial, top, w.RowFormat()}
	rows := kernel.Matrix{Data: in.rows, Rows: bottom - top, Cols: want.format.Len(w.K), Stride: inputStride(w.K)}
	if in.holds == want {
		return rows
	}
	in.holds = want
	for i := range rows.Rows {
		row := in.gated[:w.K]
		if j.running == &j.gateUp {
			row = j.x.Row(int(j.tokens[top+i]))
		} else {
			j.activate(row, j.gateUp.out.Row(top+i))
		}
		if w.Quantized() {
			j.kernels.QuantizeRow(rows.Row(i), row, want.format)
		} else {
			copy(rows.Row(i), row)
		}
	}
	return rows
}

// activate joins the two halves of a row of the first matmul.
func (j *groupedJob) activate(out, both []float32) {
	gate, up := both[:len(out)], both[len(out):]
	if c := j.clipping; c == (device.Clipping{}) {
		j.kernels.SwiGLU(out, gate, up)
	} else {
		j.kernels.GLU(out, gate, up, kernel.Activation{Linear: c.Alpha, Limit: c.Limit, Shift: 1})
	}
}
