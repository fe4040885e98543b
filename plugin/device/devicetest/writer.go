package devicetest

import (
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

func writerChecks() []check {
	return []check{
		{"Write", 0, func(t *trial) { checkWrite(t, width) }},
		{"Write, unaligned rows", 0, func(t *trial) { checkWrite(t, 21) }},
		{"Write, rows of a table", 0, checkWriteToTable},
	}
}

// checkWrite overwrites some rows between two operators that read them, and then
// reuses its slice, as the fallback does.
func checkWrite(t *trial, cols int) {
	old, update := t.random(4*cols), t.random(2*cols)
	want := slices.Concat(old[:cols], update, old[3*cols:])
	x, before, after, rows := t.empty(4, cols), t.empty(4, cols), t.empty(4, cols), t.indices(t.Indices, 0, 1, 2, 3)
	t.eagerly(func() {
		writer := t.Device.(device.Writer)
		writer.Write(x, old)
		t.Device.Gather(before, x, rows)
		writer.Write(x.Slice(1, 3), update)
		clear(update)
		t.Device.Gather(after, x, rows)
	})
	t.expect(old, before)
	t.expect(want, after)
}

// checkWriteToTable writes single rows, of a few bytes each, to an uploaded tensor.
func checkWriteToTable(t *trial) {
	const cols = 3
	values := t.random(40 * cols)
	table := t.whole(cols, values)
	for _, row := range []int{33, 32, 10, 0, 39} {
		update := t.random(cols)
		copy(values[row*cols:], update)
		t.eagerly(func() { t.Device.(device.Writer).Write(table.Slice(row, row+1), update) })
	}
	t.expect(values, table)
}
