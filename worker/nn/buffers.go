package nn

import (
	"fmt"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// instruction is a node whose values have their buffers.
type instruction struct {
	op operator
	// operands holds the results, of which there are outs, and then the inputs.
	operands []device.Tensor
	outs     int
	// kept marks the operands that have rows only for [program.Batch.Keep].
	kept []bool
}

// buffers holds a model's activations by their width. A step runs one of the
// model's two lists, so both use the same buffers.
type buffers struct {
	dev     device.Allocator
	rows    int
	byWidth map[int][]device.Tensor
}

// assign gives each value a buffer, which is free again after its last reader. A
// value's address is thus the same in every step, as a captured graph needs.
func (b *buffers) assign(nodes []node) ([]instruction, error) {
	lastUse := map[*Value]int{}
	for i, n := range nodes {
		for _, v := range slices.Concat(n.out, n.in) {
			lastUse[v] = i
		}
	}
	// holders lists, by width, the value that each buffer was last given to.
	holders, assigned := map[int][]*Value{}, map[*Value]device.Tensor{}
	list := make([]instruction, len(nodes))
	for i, n := range nodes {
		for _, v := range n.out {
			at := slices.IndexFunc(holders[v.cols], func(holder *Value) bool { return lastUse[holder] < i })
			if at < 0 {
				at, holders[v.cols] = len(holders[v.cols]), append(holders[v.cols], nil)
			}
			buffer, err := b.get(v.cols, at)
			if err != nil {
				return nil, err
			}
			holders[v.cols][at], assigned[v] = v, buffer
		}
		list[i] = instruction{op: n.op, outs: len(n.out)}
		for _, v := range slices.Concat(n.out, n.in) {
			list[i].operands, list[i].kept = append(list[i].operands, assigned[v]), append(list[i].kept, v.kept)
		}
	}
	return list, nil
}

// get returns buffer i of a width, and allocates it if it is the next.
func (b *buffers) get(cols, i int) (device.Tensor, error) {
	if i == len(b.byWidth[cols]) {
		t, err := newBuffer(b.dev, b.rows, cols)
		if err != nil {
			return t, err
		}
		b.byWidth[cols] = append(b.byWidth[cols], t)
	}
	return b.byWidth[cols][i], nil
}

func newBuffer(dev device.Allocator, rows, cols int) (device.Tensor, error) {
	t, err := dev.NewTensor(rows, cols)
	return t, loading(fmt.Sprintf("a buffer of %d by %d activations", rows, cols), err)
}
