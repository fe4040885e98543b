package conformance_test

import (
	"errors"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func (f *full) AttendBidirectional(out, q, k, v device.Tensor, a device.Bidirectional, ends []int32) {
	if f.oneSequence {
		ends = ends[len(ends)-1:]
	}
	f.Fallback.AttendBidirectional(out, q, k, v, a, ends)
}

func (f *full) SetLowRank(w device.LowRank, slot int, parts []device.LowRankPart) error {
	if f.keepsStaleLayers && parts[0].A.Rows == 0 {
		return nil
	}
	parts = slices.Clone(parts)
	each(parts, f.lowRank)
	return f.Fallback.SetLowRank(w, slot, parts)
}

func (f *full) ChooseSlots(slots []int32) {
	call(f.slots, slots)
	f.Fallback.ChooseSlots(slots)
}

func poolingMutants() []mutant {
	const wrongValue = `of the vector is -?[\d.]+, but -?[\d.]+ in the reference.*Suspect .*`
	pools := func(method plugin.PoolingMethod) fault {
		return fault{settle: func(cfg *plugin.Config) { cfg.Pooling = method }}
	}
	return []mutant{
		{"packed texts see each other", "pooling/mean", wrongValue + "keep the texts of a step apart", fault{oneSequence: true}},
		{"token types ignored", "pooling/classifier", wrongValue, fault{added: func(n *plugin.NewRequest) { n.TokenTypes = nil }}},
		{"last token for the first", "pooling/first", wrongValue + "not the first", pools(plugin.PoolLast)},
		{"pooling ignored", "pooling/last", "the worker pools, but the request gained the tokens", pools("")},
		{"labels sorted", "pooling/labels", wrongValue + "the order", fault{added: func(n *plugin.NewRequest) { slices.Sort(n.Labels) }}},
		{"token types clamped", "pooling/refusals", "was accepted, although a token type is outside", fault{added: func(n *plugin.NewRequest) {
			each(n.TokenTypes, func(t *int32) { *t = min(*t, 1) })
		}}},
	}
}

func imageMutants() []mutant {
	images := func(edit func(*plugin.Image)) fault {
		return fault{added: func(n *plugin.NewRequest) { each(n.Images, edit) }}
	}
	bySize := map[int][]byte{}
	return []mutant{
		{"tower without windows", "images/one", wrongLogprob + "windows", fault{oneSequence: true}},
		{"one mean for every channel", "images/one", wrongLogprob + "normalising", images(func(i *plugin.Image) { i.Mean = [3]float32{128, 128, 128} })},
		{"an image's tokens share a position", "images/one", wrongLogprob + "M-RoPE", fault{positions: func(_ *attention.CommonMetadata, forRoPE []int32) {
			// They have the table's rows from the end of the context on.
			each(forRoPE, func(row *int32) { *row = min(*row, 104) })
		}}},
		{"features kept by an image's size", "images/chunks", wrongLogprob + "another image", fault{pixels: func(p *plugin.Pixels) {
			if bySize[len(p.RGB)] == nil {
				bySize[len(p.RGB)] = p.RGB
			}
			p.RGB = bySize[len(p.RGB)]
		}}},
		{"image skipped after a prefix hit", "images/resume", wrongLogprob + "begins inside", fault{added: func(n *plugin.NewRequest) {
			n.Images = slices.DeleteFunc(n.Images, func(i plugin.Image) bool { return i.Start < n.NumComputed })
		}}},
		{"short image padded", "images/refusals", "was accepted, although an image is a byte short", fault{pixels: func(p *plugin.Pixels) {
			p.RGB = append(p.RGB, 0)[:(len(p.RGB)+1)/3*3]
		}}},
	}
}

func loraMutants() []mutant {
	return []mutant{
		{"adapter's scale ignored", "lora/mixed_batch", wrongLogprob + "Scale", fault{lowRank: func(p *device.LowRankPart) { p.Scale = 1 }}},
		{"first token's adapter for all", "lora/mixed_batch", wrongLogprob + "another's slot", fault{slots: func(slots []int32) {
			each(slots, func(slot *int32) { *slot = slots[0] })
		}}},
		{"slot keeps stale layers", "lora/more_adapters_than_slots", wrongLogprob + "SetLowRank", fault{keepsStaleLayers: true}},
		{"unload ignored", "lora/unload_while_running", "was accepted, although .* was unloaded", fault{step: func(s *plugin.Step) { s.Controls.UnloadAdapters = nil }}},
		{"bad adapter is a failure", "lora/refusals", "rank is above MaxLoRARank, but its error is not plugin.ErrRefused", fault{refused: func(err error) error {
			return errors.New(err.Error())
		}}},
	}
}
