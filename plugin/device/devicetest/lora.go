package devicetest

import (
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// All the checks have these, as all the layers of a model do.
const loraSlots, loraRank, loraTokens = 4, 8, 7

func loraChecks() []check {
	return []check{
		{"AddLowRank", 8, func(t *trial) { checkLowRank(t, false, 48) }},
		{"AddLowRank, joined parts", 8, func(t *trial) { checkLowRank(t, false, 32, 7, 16) }},
		{"AddLowRank, split parts", 8, func(t *trial) { checkLowRank(t, true, 32, 7, 16) }},
		{"AddLowRank, slots that change", 8, checkChangingSlots},
		{"AddLowRank, beside an overflow", 8, checkOverflow},
	}
}

// adapted is a linear layer with slots, and a step's input to it.
type adapted struct {
	*trial
	ops    device.LoRA
	spec   device.LowRankSpec
	x      []float32
	parts  [][]float32
	slots  [loraSlots][]device.LowRankPart
	chosen []int32

	base    device.Linear
	lowRank device.LowRank
	input   device.Tensor
	out     []device.Tensor
}

func (t *trial) adapted(split bool, outputs ...int) *adapted {
	l := &adapted{trial: t, ops: optional[device.LoRA](t), x: t.random(height * width), spec: device.LowRankSpec{
		Slots: loraSlots, Rank: loraRank, Inputs: width, Outputs: outputs, Split: split, MaxTokens: loraTokens,
	}}
	base, total := device.LinearSpec{Split: split}, 0
	for i, n := range outputs {
		l.parts = append(l.parts, t.weights(n, width))
		base.Parts = append(base.Parts, device.LinearPart{Weight: array(width, l.parts[i])})
		if total += n; split || i == len(outputs)-1 {
			l.out, total = append(l.out, t.empty(height, total)), 0
		}
	}
	var err error
	l.base, l.input = t.linear(base), t.upload(width, l.x)
	l.lowRank, err = l.ops.NewLowRank(l.spec)
	t.ok(err)
	return l
}

// adapter returns random parts of these ranks, each with a scale of its own. A part of
// rank 0, or past the last rank, is none.
func (l *adapted) adapter(ranks ...int) []device.LowRankPart {
	parts := make([]device.LowRankPart, len(l.spec.Outputs))
	for i, rank := range ranks[:min(len(ranks), len(parts))] {
		if rank > 0 {
			parts[i] = device.LowRankPart{
				A: array(width, l.weights(rank, width)), B: array(rank, l.weights(l.spec.Outputs[i], rank)),
				Scale: float32(0.3 + 0.4*l.rng.Float64()),
			}
		}
	}
	return parts
}

func (l *adapted) set(slot int, parts []device.LowRankPart) {
	if l.slots[slot] = parts; l.ok(l.Device.Sync()) {
		l.ok(l.ops.SetLowRank(l.lowRank, slot, parts))
	}
}

func (l *adapted) choose(slots ...int32) {
	l.chosen = slices.Clone(slots)
	l.eagerly(func() { l.ops.ChooseSlots(slots) })
	clear(slots)
}

func (l *adapted) forward() {
	l.Device.Linear(l.out, l.input, l.base)
	l.ops.AddLowRank(l.out, l.input, l.lowRank)
}

// expectRows compares the results of the first n tokens.
func (l *adapted) expectRows(n int) {
	want := make([][]float32, len(l.out))
	for row, slot := range l.chosen[:n] {
		x := rowsOf(l.x, width, row)
		for i, weight := range l.parts {
			y := project(x, weight, nil, width)
			if slot != device.NoSlot && l.slots[slot] != nil && l.slots[slot][i].A.Rows > 0 {
				p := l.slots[slot][i]
				for j, update := range project(project(x, p.A.Float32s(), nil, width), p.B.Float32s(), nil, p.A.Rows) {
					y[j] += p.Scale * update
				}
			}
			want[i%len(want)] = append(want[i%len(want)], y...)
		}
	}
	for i, out := range l.out {
		l.expect(want[i], out.Slice(0, n))
	}
}

// checkLowRank has tokens of two adapters, of an empty slot and of none, and an adapter
// that no token uses.
func checkLowRank(t *trial, split bool, outputs ...int) {
	l := t.adapted(split, outputs...)
	l.set(0, l.adapter(loraRank, loraRank, loraRank))
	l.set(1, l.adapter(2, 2, 2))
	l.set(3, l.adapter(3, 0, 5))
	l.choose(3, device.NoSlot, 0, 2, 3)
	t.enqueue(l.forward)
	l.expectRows(height)
	t.expect(l.x, l.input)
}

// checkChangingSlots captures a step before there is any adapter. A slot later gets
// one with a lower rank and fewer parts than the last.
func checkChangingSlots(t *trial) {
	const none = device.NoSlot
	l := t.adapted(true, 16, 24)
	l.choose(none, none, none, none, none)
	replay := t.capture(l.forward)
	step := func(slots ...int32) {
		l.choose(slots...)
		replay()
		l.expectRows(height)
	}
	l.set(1, l.adapter(loraRank, loraRank))
	l.set(2, l.adapter(4, 4))
	step(1, 1, none, 2, 2)
	step(2, none, 1, 1, 2)
	l.set(1, l.adapter(0, 3))
	step(1, 2, 1, none, none)
	step(none, none, none, none, none)
	l.set(2, l.adapter())
	step(2, 2, 1, 2, 2)
}

// checkOverflow gives the last token an adapter whose x·Aᵀ is infinite for any token.
func checkOverflow(t *trial) {
	huge := float32(0x1p127)
	if t.DType == plugin.Float16 {
		huge = 0x1p15
	}
	l := t.adapted(false, 48)
	wild := l.adapter(loraRank)
	a := wild[0].A.Float32s()
	for i := range a {
		a[i] = huge
		if l.x[i%len(l.x)] < 0 {
			a[i] = -huge
		}
	}
	wild[0].A = array(width, a)
	l.set(0, wild)
	l.set(1, l.adapter(4))
	l.choose(1, device.NoSlot, 2, 1, 0)
	t.enqueue(l.forward)
	l.expectRows(height - 1)
}
