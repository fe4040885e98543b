package conformance

import (
	"context"
	"errors"
	"path/filepath"
	"reflect"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/client"
)

func lifeCycleChecks() []check {
	return []check{
		{name: "lifecycle/configure", bare: true, once: true, run: configures},
		{name: "lifecycle/close_before_warm_up", bare: true, suspect: "a Close that assumes a KV cache", run: func(d *driver) {
			d.launch(settings{})
			for _, c := range d.lifeCycle()[:2] {
				d.must(c)
			}
			d.shutDown()
		}},
		{name: "lifecycle/order", bare: true, run: keepsOrder},
		{name: "lifecycle/clean_shutdown", suspect: "a Close that does not wait for the device, or frees twice", run: func(d *driver) {
			d.generate(2, d.crowd(2)...)
			d.shutDown()
		}},
		{name: "lifecycle/describe", run: describes},
		{name: "lifecycle/empty_step", suspect: "an empty step that runs the model, or a finished id that must be known", run: func(d *driver) {
			r := d.solo(d.text(0, 4), greedy(), 1)
			d.step()
			d.finish(d.add(d.text(1, 4), greedy()))
			d.step()
			d.generate(2, r)
		}},
		{name: "lifecycle/two_steps_in_flight", suspect: "inputs that are overwritten before the device has read them", run: func(d *driver) {
			r := d.add(d.text(0, 12), scored())
			first := d.plan(r.chunk(5))
			d.submit(first)
			second := d.plan(r.rest())
			d.submit(second)
			d.receive(first)
			d.receive(second)
			d.generate(1, r)
		}},
	}
}

func configures(d *driver) {
	d.launch(settings{})
	absent := plugin.Config{ModelDir: filepath.Join(d.dir, "absent")}
	d.require(d.try(call{"Configure", func(ctx context.Context) error {
		_, err := d.client.Configure(ctx, absent)
		return err
	}}) != nil, "Configure accepted a checkpoint that does not exist")

	setup := d.configure(plugin.Config{ModelDir: d.config.ModelDir, ChunkedPrefill: true})
	c := setup.Config
	d.require(slices.Contains(d.description.DTypes, c.DType) && min(c.MaxModelLen, c.MaxNumSeqs, c.MaxNumBatchedTokens, c.BlockSize) > 0,
		"Configure must decide every setting left at zero, but returned %+v", c)
	want := plugin.Model{Architecture: d.model.Architectures[0], VocabSize: d.model.VocabSize, WeightBits: setup.Model.WeightBits}
	d.require(reflect.DeepEqual(setup.Model, want), "Configure describes the model as %+v, not %+v", setup.Model, want)
	again := d.configure(c).Config
	d.require(reflect.DeepEqual(again, c), "Configure changed its own result from %+v to %+v", c, again)
}

// keepsOrder makes every wrong call at every stage.
func keepsOrder(d *driver) {
	d.launch(settings{})
	calls, r := d.lifeCycle(), d.add(d.text(0, 3), greedy())
	for due := range calls {
		for i, c := range calls {
			if i != due {
				d.mustRefuse(c, calls[due].name+" is due")
			}
		}
		d.must(calls[due])
	}
	for _, c := range calls {
		d.mustRefuse(c, "the worker is ready for steps")
	}
	d.generate(2, r)
	d.ready = d.complete(settings{}) // The next check need not start another.
}

func describes(d *driver) {
	var got plugin.Description
	d.must(call{"Describe", func(ctx context.Context) (err error) {
		got, err = d.client.Describe(ctx)
		return err
	}})
	p := got.Parts
	d.require(!slices.Contains([]string{got.Name, got.Version, p.Platform, p.ModelRunner, p.AttentionBackend, p.BatchAdapter}, ""),
		"a description needs a name, a version and the names of four parts, but has %q, %q and %+v", got.Name, got.Version, p)
	d.require(len(got.Devices) > 0 && !slices.ContainsFunc(got.Devices, func(dev plugin.Device) bool { return dev.Name == "" }),
		"each device needs a name, but they are %+v", got.Devices)
}

// shutDown closes the plugin, which must exit in time and with status 0.
func (d *driver) shutDown() {
	err := d.client.Close()
	d.require(err == nil, "closing the plugin: %v", err)
	_, err = d.client.Describe(d.ctx)
	if exit, ok := errors.AsType[*client.ExitError](err); ok {
		d.require(exit.Code == 0, "the plugin crashed as it shut down: %v", exit)
	}
	d.stop()
}
