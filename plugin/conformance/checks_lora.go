package conformance

import (
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/conformance/internal/reference"
)

const maxLoRAs, maxLoRARank = 2, 8

func loraChecks() []check {
	checks := []check{
		{name: "lora/mixed_batch", run: mixedAdapters,
			suspect: "AddLowRank: its Scale, a rank below the slots', a token with another's slot, or a graph that keeps an earlier step's slots"},
		{name: "lora/more_adapters_than_slots", run: adaptersInTurn, once: true,
			suspect: "SetLowRank, which must leave nothing of the slot's last adapter, also in a layer that the new one lacks"},
		{name: "lora/unload_while_running", run: unloadedAdapter, once: true,
			suspect: "a request that finds its adapter by an id that is unloaded, or is used again"},
		{name: "lora/refusals", run: badAdapters, once: true, suspect: "controls that are applied before the whole step is validated"},
	}
	for i := range checks {
		checks[i].needs, checks[i].settings = plugin.LoRA, settings{lora: true}
	}
	return checks
}

// adapter is an adapter's files, and the model that it makes of the base.
type adapter struct {
	plugin.Adapter
	model *reference.Model
}

// newAdapter changes the projections whose names hold a text. It has a fresh id.
func (d *driver) newAdapter(rank int, within string) adapter {
	d.lastAdapter++
	files, model := d.model.Adapt(uint64(d.lastAdapter), rank, within)
	files.ID = d.lastAdapter
	return adapter{files, model}
}

// load has the next step load an adapter.
func (d *driver) load(a adapter) adapter {
	d.controls.LoadAdapters = append(d.controls.LoadAdapters, a.Adapter)
	return a
}

// addAdapted adds a request whose n tokens are the same whatever its adapter.
func (d *driver) addAdapted(a adapter, n int, sampling plugin.Sampling) *request {
	r := d.add(d.text(0, n), sampling)
	r.adapter, r.ownModel = a.ID, a.model
	return r
}

func mixedAdapters(d *driver) {
	whole, small := d.load(d.newAdapter(maxLoRARank, "")), d.load(d.newAdapter(3, "self_attn"))
	d.step()
	a, base, b := d.addAdapted(whole, 20, scored()), d.add(d.text(0, 7), scored()), d.addAdapted(small, 7, scored())
	d.step(a.chunk(9), base.rest(), b.rest())
	d.generate(2, a, base, b)
	// No prompt logprobs are due now, so a worker may drop rows before the last layer's end.
	late := d.addAdapted(whole, 5, greedy())
	d.generate(2, b, late, base, a)
	for _, r := range []*request{a, base, b} {
		d.generate(1, r)
	}
}

func adaptersInTurn(d *driver) {
	var r []*request
	for i, within := range []string{"", "", "mlp", "self_attn"} {
		r = append(r, d.addAdapted(d.load(d.newAdapter(maxLoRARank-2*i, within)), 3+i, greedy()))
	}
	for _, pair := range [][2]int{{0, 1}, {2, 1}, {3, 2}, {0, 3}, {1, 2}, {2, 0}} {
		d.generate(1, r[pair[0]], r[pair[1]])
	}
}

func unloadedAdapter(d *driver) {
	old, successor := d.load(d.newAdapter(4, "")), d.newAdapter(4, "")
	r := d.addAdapted(old, 6, greedy())
	d.generate(1, r)
	d.controls.UnloadAdapters = []plugin.AdapterID{old.ID, successor.ID}
	d.generate(1, r)

	successor.ID = old.ID
	next := d.addAdapted(successor, 6, greedy())
	d.refuse(d.plan(next.rest()), "a new request names an adapter that was unloaded")
	d.load(successor)
	d.generate(2, next, r)
	d.preempt(r)
	d.generate(2, r, next)
}

// badAdapters checks that a refused step loads and unloads nothing.
func badAdapters(d *driver) {
	kept := d.load(d.newAdapter(2, ""))
	d.step()
	first, second, third := d.load(d.newAdapter(2, "")), d.load(d.newAdapter(2, "mlp")), d.newAdapter(2, "mlp")
	loading := func(a plugin.Adapter) func(*plan) {
		return func(p *plan) {
			p.Controls.UnloadAdapters, p.Controls.LoadAdapters = []plugin.AdapterID{kept.ID}, append(p.Controls.LoadAdapters, a)
		}
	}
	wider := d.model.Config
	wider.MLPSize *= 2
	foreign, _ := reference.Generate(wider).Adapt(0, 2, "mlp")
	foreign.ID = third.ID
	d.refuseEach(d.addAdapted(first, 4, greedy()), []spoiler{
		{"an adapter's rank is above MaxLoRARank", loading(d.newAdapter(maxLoRARank+1, "").Adapter)},
		{"an adapter is for another model", loading(foreign)},
		{"an adapter's weights are cut short", loading(plugin.Adapter{ID: third.ID, Config: third.Config, Weights: third.Weights[:len(third.Weights)-2]})},
		{"an adapter has the id 0", loading(plugin.Adapter{Config: third.Config, Weights: third.Weights})},
		{"two adapters have one id", loading(second.Adapter)},
		{"a request's adapter was never loaded", func(p *plan) { p.New[0].Adapter = third.ID }},
		{"it has more adapters than MaxLoRAs", func(p *plan) {
			for _, a := range []adapter{kept, second} {
				n := d.filler(p.New[0], 1)
				n.Adapter = a.ID
				p.New = append(p.New, n)
			}
		}},
	})
	d.generate(2, d.addAdapted(kept, 4, greedy()), d.addAdapted(second, 4, greedy()))
}
