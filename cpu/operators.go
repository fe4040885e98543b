package cpu

import (
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin/device"
)

// taskElements is the least output worth handing to another thread.
const taskElements = 4096

// rowJob applies an operator to each row on its own.
type rowJob struct {
	kernels kernel.Set
	apply   func(j *rowJob, worker, row int)
	perTask int
	operands
}

// operands are the arguments of any row-wise operator; each uses some.
type operands struct {
	out, out2, x, x2, table kernel.Matrix
	embedding               kernel.Panels
	indices                 []int32
	eps, a, b               float32
	approximate             bool
	moe                     *moeState
}

func (j *rowJob) Do(worker, task int) {
	for row := task * j.perTask; row < min((task+1)*j.perTask, j.out.Rows); row++ {
		j.apply(j, worker, row)
	}
}

// eachRow calls apply for each row of args.out. apply must capture nothing, or
// it would be allocated.
func (d *dev) eachRow(args operands, apply func(j *rowJob, worker, row int)) {
	j := &d.rows
	j.operands, j.apply, j.perTask = args, apply, ceilDiv(taskElements, args.out.Cols)
	d.pool.Run(j, ceilDiv(args.out.Rows, j.perTask))
}

func (d *dev) Embed(out device.Tensor, table device.Linear, tokens device.Tensor) {
	part := &table.(*linear).parts[0]
	args := operands{out: matrix(out), embedding: part.weight, indices: indices(tokens)}
	if d.inRange("token", args.indices, part.cols) {
		d.eachRow(args, func(j *rowJob, _, row int) { j.embedding.Unpack(j.out.Row(row), int(j.indices[row])) })
	}
}

func (d *dev) RMSNorm(out, x, weight device.Tensor, eps float32) {
	d.eachRow(operands{out: matrix(out), x: matrix(x), table: matrix(weight), eps: eps}, func(j *rowJob, _, row int) {
		j.kernels.RMSNorm(j.out.Row(row), j.x.Row(row), j.table.Data, j.eps)
	})
}

func (d *dev) AddRMSNorm(out, sum, x, residual, weight device.Tensor, eps float32) {
	args := operands{out: matrix(out), out2: matrix(sum), x: matrix(x), x2: matrix(residual), table: matrix(weight), eps: eps}
	d.eachRow(args, func(j *rowJob, _, row int) {
		j.kernels.Blend(j.out2.Row(row), j.x.Row(row), j.x2.Row(row), 1)
		j.kernels.RMSNorm(j.out.Row(row), j.out2.Row(row), j.table.Data, j.eps)
	})
}

func (d *dev) RoPE(qOut, kOut, q, k, positions, table device.Tensor) {
	args := operands{
		out: matrix(qOut), out2: matrix(kOut), x: matrix(q), x2: matrix(k),
		table: matrix(table), indices: indices(positions),
	}
	if d.inRange("position", args.indices, table.Rows) {
		d.eachRow(args, func(j *rowJob, _, row int) {
			angles := j.table.Row(int(j.indices[row]))
			rotateHeads(j.kernels, j.out.Row(row), j.x.Row(row), angles)
			rotateHeads(j.kernels, j.out2.Row(row), j.x2.Row(row), angles)
		})
	}
}

func rotateHeads(kernels kernel.Set, out, x, angles []float32) {
	for at := 0; at < len(x); at += len(angles) {
		kernels.Rotate(out[at:], x[at:at+len(angles)], angles)
	}
}

func (d *dev) SwiGLU(out, x device.Tensor) {
	d.eachRow(operands{out: matrix(out), x: matrix(x)}, func(j *rowJob, _, row int) {
		both := j.x.Row(row)
		j.kernels.SwiGLU(j.out.Row(row), both[:j.out.Cols], both[j.out.Cols:])
	})
}

func (d *dev) Gather(out, x, rows device.Tensor) {
	args := operands{out: matrix(out), x: matrix(x), indices: indices(rows)}
	if d.inRange("row", args.indices, x.Rows) {
		d.eachRow(args, func(j *rowJob, _, row int) { copy(j.out.Row(row), j.x.Row(int(j.indices[row]))) })
	}
}
