package worker

import (
	"errors"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/batch"
	"github.com/belay-engine/belay/worker/internal/program"
)

// loraSlots keeps the adapters of the current step on the device. When one needs a slot,
// that which was used longest ago gives way.
type loraSlots struct {
	// model is nil without LoRA.
	model program.Adapters
	slots []loraSlot
	// clock counts the steps, and serial the adapters that were read.
	clock, serial uint64
	// chosen holds the slot of each token of the step, and inUse says that one has any.
	chosen []int32
	inUse  bool
}

// loraSlot names its adapter by [batch.Adapter.Serial], so that it keeps none in memory.
type loraSlot struct{ serial, lastUse uint64 }

// read checks the adapters that a step loads.
func (l *loraSlots) read(files []plugin.Adapter) (adapters []*batch.Adapter, err error) {
	for _, f := range files {
		if l.model == nil {
			return nil, errors.New("the worker has no room for LoRA adapters, as MaxLoRAs is 0")
		}
		l.serial++
		a := &batch.Adapter{ID: f.ID, Serial: l.serial}
		if a.Updates, err = l.model.Read(f); err != nil {
			return nil, err
		}
		adapters = append(adapters, a)
	}
	return adapters, nil
}

// find returns an adapter's slot, or [device.NoSlot].
func (l *loraSlots) find(a *batch.Adapter) int {
	return slices.IndexFunc(l.slots, func(s loraSlot) bool { return a != nil && s.serial == a.Serial })
}

// fill gives each request's adapter a slot. There are no more of them than slots.
func (l *loraSlots) fill(requests []*batch.Request) error {
	l.clock++
	for _, r := range requests {
		if slot := l.find(r.Adapter); slot != device.NoSlot {
			l.slots[slot].lastUse = l.clock
		}
	}
	for _, r := range requests {
		if r.Adapter == nil || l.find(r.Adapter) != device.NoSlot {
			continue
		}
		oldest := 0
		for i, s := range l.slots {
			if s.lastUse < l.slots[oldest].lastUse {
				oldest = i
			}
		}
		l.slots[oldest] = loraSlot{r.Adapter.Serial, l.clock}
		if err := l.model.Set(oldest, r.Adapter.Updates); err != nil {
			return err
		}
	}
	return nil
}

// choose tells the device the slot of each of the step's tokens. Padding has none.
func (l *loraSlots) choose(requests []*batch.Request, step *attention.CommonMetadata) {
	if l.model == nil {
		return
	}
	l.chosen, l.inUse = l.chosen[:0], false
	for range step.NumInputTokens {
		l.chosen = append(l.chosen, device.NoSlot)
	}
	for i, r := range requests {
		slot := l.find(r.Adapter)
		l.inUse = l.inUse || slot != device.NoSlot
		for j := range r.NumScheduled {
			l.chosen[step.FirstToken(i)+j] = int32(slot)
		}
	}
	l.model.Choose(l.chosen)
}
