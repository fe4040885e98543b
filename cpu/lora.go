package cpu

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/cpu/internal/kernel"
	"github.com/belay-engine/belay/plugin/device"
)

// loraJob runs the tasks of an AddLowRank. A task takes some rows through both A and B of
// one part, so no thread waits between the two.
type loraJob struct {
	kernels kernel.Set
	scratch []loraScratch
	// bytes is the memory of all the slots.
	bytes int64
	// rows lists, for each slot, the step's rows that have it, in order.
	rows [][]int32

	x     kernel.Matrix
	tasks []loraTask
}

// loraTask adds an update to the listed rows of out.
type loraTask struct {
	*update
	out  kernel.Matrix
	rows []int32
}

// loraScratch is one worker's memory for a tile. x and out hold copies of scattered rows.
type loraScratch struct{ x, low, out []float32 }

// reserve makes room for a part of a layer that has that many outputs.
func (j *loraJob) reserve(a *arena.Arena, spec device.LowRankSpec, outputs int) (err error) {
	for i := range j.scratch {
		s := &j.scratch[i]
		err = cmp.Or(err, arena.Grow(a, &s.x, kernel.TileRows*rowStride(spec.Inputs)),
			arena.Grow(a, &s.low, kernel.TileRows*wholePanels(spec.Rank)), arena.Grow(a, &s.out, kernel.TileRows*rowStride(outputs)))
	}
	for len(j.rows) < spec.Slots {
		j.rows = append(j.rows, make([]int32, 0, spec.MaxTokens))
	}
	j.tasks = slices.Grow(j.tasks[:0], (spec.Slots+spec.MaxTokens/groupRows)*len(spec.Outputs))
	return err
}

func (d *dev) ChooseSlots(slots []int32) {
	rows := d.lora.rows
	for slot := range rows {
		rows[slot] = rows[slot][:0]
	}
	for row, slot := range slots {
		if slot >= 0 && int(slot) < len(rows) {
			rows[slot] = append(rows[slot], int32(row))
		} else if slot != device.NoSlot && d.err == nil {
			d.err = fmt.Errorf("LoRA slot %d is outside 0 to %d", slot, len(rows)-1)
		}
	}
}

func (d *dev) AddLowRank(out []device.Tensor, x device.Tensor, w device.LowRank) {
	l, j, left, macs := w.(*lowRank), &d.lora, 0, 0
	j.tasks = j.tasks[:0]
	// Tasks go part by part, as Linear's do, so a worker mostly adds to results that are in its cache.
	for i, cols := range l.spec.Outputs {
		for slot := range l.updates[i] {
			if u := &l.updates[i][slot]; u.rank > 0 {
				count, _ := slices.BinarySearch(j.rows[slot], int32(x.Rows))
				for rows := range slices.Chunk(j.rows[slot][:count], groupRows) {
					j.tasks = append(j.tasks, loraTask{u, partOf(out, l.spec.Split, i, left, cols), rows})
				}
				macs += count * u.rank * (x.Cols + cols)
			}
		}
		left += cols
	}
	j.x = matrix(x)
	d.matmul.share(j, len(j.tasks), macs)
}

func (j *loraJob) Do(worker, task int) {
	s, t := &j.scratch[worker], &j.tasks[task]
	for rest := t.rows; len(rest) > 0; {
		rows := rest[:len(rest)/ceilDiv(len(rest), kernel.TileRows)]
		rest = rest[len(rows):]
		x, _ := tileOf(j.x, rows, j.x.Cols, s.x)
		low := dense(s.low, len(rows), wholePanels(t.rank))
		j.kernels.Scores(low, x, t.a)
		j.kernels.Scale(low.Data, low.Data, t.scale)
		out, copied := tileOf(t.out, rows, wholePanels(t.out.Cols), s.out)
		j.kernels.Values(out, low.Columns(0, t.rank), t.b)
		for i := 0; copied && i < len(rows); i++ {
			copy(t.out.Row(int(rows[i])), out.Row(i))
		}
	}
}

// tileOf returns the listed rows of m, padded to cols. They are copied to spare unless they
// are evenly spaced and need no padding.
func tileOf(m kernel.Matrix, rows []int32, cols int, spare []float32) (tile kernel.Matrix, copied bool) {
	gap, even := rows[min(1, len(rows)-1)]-rows[0], true
	for i, row := range rows {
		even = even && row == rows[0]+int32(i)*gap
	}
	if even && cols == m.Cols {
		return kernel.Matrix{Data: m.Data[int(rows[0])*m.Stride:], Rows: len(rows), Cols: cols, Stride: int(gap) * m.Stride}, false
	}
	tile = kernel.Matrix{Data: spare, Rows: len(rows), Cols: cols, Stride: rowStride(cols)}
	for i, row := range rows {
		copy(tile.Row(i), m.Row(int(row)))
	}
	return tile, true
}
