//go:build linux && cgo

package ascend

import (
	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin/device"
)

// ropeScratch holds what RoPE needs when a token's heads take several rows.
type ropeScratch struct {
	// positions has a token's position once for each of its rows.
	positions scratch
	// unusedKeys takes an output that nothing reads.
	unusedKeys scratch
}

// RoPE views a token that has too many heads for CANN as several rows with fewer.
// The operator wants as many rows of keys as of queries, so where no such view
// suits both, each gets a call of its own.
func (d *dev) RoPE(qOut, kOut, q, k, positions, table device.Tensor) {
	headSize := table.Cols
	rows, ok := rowsPerToken(headSize, q.Cols/headSize, k.Cols/headSize)
	if rows != 1 {
		q, k = d.dense(q, 0), d.dense(k, 1)
	}
	if ok {
		d.rotate(qOut, kOut, q, k, d.repeat(positions, rows), table)
	} else {
		d.rotateAlone(qOut, q, positions, table)
		d.rotateAlone(kOut, k, positions, table)
	}
}

// rowsPerToken returns the fewest rows that share out both counts of heads evenly,
// and that CANN can take.
func rowsPerToken(headSize, qHeads, kHeads int) (rows int, ok bool) {
	for rows := 1; rows <= min(qHeads, kHeads); rows++ {
		if qHeads%rows == 0 && kHeads%rows == 0 && max(qHeads, kHeads)/rows*headSize <= cann.MaxRoPEWidth {
			return rows, true
		}
	}
	return 0, false
}

// rotateAlone rotates x as the queries. The operator insists on keys too, so it
// gets one head for each row, from the start of x.
func (d *dev) rotateAlone(out, x, positions, table device.Tensor) {
	headSize := table.Cols
	rows, _ := rowsPerToken(headSize, x.Cols/headSize, x.Cols/headSize) // One head to a row always fits.
	positions = d.repeat(positions, rows)
	keys := x.Reshape(headSize).Slice(0, positions.Rows)
	d.rotate(out, d.borrow(&d.rope.unusedKeys, x.DType, keys.Rows, keys.Cols), x, keys, positions, table)
}

// repeat returns each of the positions so many times over.
func (d *dev) repeat(positions device.Tensor, times int) device.Tensor {
	if times == 1 {
		return positions
	}
	repeated := d.borrow(&d.rope.positions, positions.DType, positions.Rows, times)
	d.stream.Broadcast(matrix(repeated), matrix(positions))
	return repeated.Reshape(1)
}

// rotate calls the operator, with each tensor viewed as one row for each position.
func (d *dev) rotate(qOut, kOut, q, k, positions, table device.Tensor) {
	rows := func(t device.Tensor) cann.Tensor { return view(t, positions.Rows, t.Len()/positions.Rows) }
	d.stream.RoPE(rows(qOut), rows(kOut), rows(q), rows(k), vector(positions), matrix(table))
}
