package worker

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// parallelWorker runs a model on several devices. Each has a whole worker of its
// own, with a share of the model, and gets every call. Only the first picks
// tokens: two devices' sums over the same logits may differ in the last bit, and
// so might their draws.
type parallelWorker struct {
	ranks *ranks
	// These are by rank. A device is nil if it did not open.
	devices []rankDevice
	workers []*deviceWorker
	// front is rank 0's worker with its drafter, if it has one.
	front plugin.Worker

	failure error
	closed  bool
}

type rankDevice interface {
	device.Device
	device.Rank
}

func (p *platform[D]) newParallelWorker(plan plan) (plugin.Worker, error) {
	if _, ok := p.Platform.(ParallelPlatform[D]); !ok {
		return nil, fmt.Errorf("the plugin declares %s, but its Platform is not a ParallelPlatform", plugin.TensorParallel)
	}
	size := plan.cfg.TensorParallelSize
	w := &parallelWorker{ranks: startRanks(size), devices: make([]rankDevice, size), workers: make([]*deviceWorker, size)}
	if err := p.openRanks(w, plan); err != nil {
		return nil, withClosing(err, w.Close())
	}
	w.front = withDrafts(w.workers[0])
	return w, nil
}

// openRanks opens every device before any waits for the others.
func (p *platform[D]) openRanks(w *parallelWorker, plan plan) error {
	var id []byte
	if err := w.ranks.each(func(rank int) error {
		dev, err := p.Platform.(ParallelPlatform[D]).OpenRank(plan.cfg, rank)
		if err != nil {
			return err
		}
		var ok bool
		if w.devices[rank], ok = any(dev).(rankDevice); !ok {
			return withClosing(fmt.Errorf("the plugin's device, a %T, is not a device.Rank", dev), dev.Close())
		}
		if rank == 0 {
			id, err = w.devices[0].NewGroup()
		}
		return err
	}, nil); err != nil {
		return err
	}
	return w.each(func(rank int) (err error) {
		dev, own := w.devices[rank], plan
		own.rank = rank
		if err = dev.Join(id, device.Place{Rank: rank, Size: len(w.devices)}); err == nil {
			w.workers[rank], err = p.newDeviceWorker(own, dev.(D))
		}
		return err
	})
}

// worker returns the worker that takes a rank's steps.
func (w *parallelWorker) worker(rank int) plugin.Worker {
	if rank == 0 {
		return w.front
	}
	return w.workers[rank]
}

// each makes a call on every rank. If one fails, it frees the others from waiting for it.
func (w *parallelWorker) each(call func(rank int) error) error {
	switch {
	case w.closed:
		return plugin.Refuse("the worker was called after Close")
	case w.failure != nil:
		return fmt.Errorf("the worker has failed: %w", w.failure)
	}
	err := w.ranks.each(call, w.abort)
	if !errors.Is(err, plugin.ErrRefused) {
		w.failure = err
	}
	return err
}

// abort logs its cause, which the host never gets if a device stays stuck.
func (w *parallelWorker) abort(cause error) {
	slog.Warn("stopping the other ranks", "reason", cause)
	for _, dev := range w.devices {
		dev.Abort()
	}
}

// collect is each for a call with a result, of which it returns every rank's.
func collect[T any](w *parallelWorker, call func(*deviceWorker) (T, error)) ([]T, error) {
	results := make([]T, len(w.workers))
	err := w.each(func(rank int) (err error) {
		results[rank], err = call(w.workers[rank])
		return err
	})
	return results, err
}

// LoadModel reports one device's share of a block, as AvailableMemory does of the pool.
func (w *parallelWorker) LoadModel() ([]plugin.CacheGroup, error) {
	groups, err := collect(w, (*deviceWorker).LoadModel)
	return groups[0], err
}

func (w *parallelWorker) AvailableMemory() (int64, error) {
	bytes, err := collect(w, (*deviceWorker).AvailableMemory)
	return slices.Min(bytes), err
}

func (w *parallelWorker) InitCache(cfg plugin.CacheConfig) (plugin.Limits, error) {
	limits, err := collect(w, func(d *deviceWorker) (plugin.Limits, error) { return d.InitCache(cfg) })
	return limits[0], err
}

func (w *parallelWorker) WarmUp() error {
	return w.each(func(rank int) error {
		d := w.workers[rank]
		if d.phase != dueWarmUp {
			return d.WarmUp()
		}
		// A rank that gives up, such as for lack of streams, leaves the others in a collective.
		return fatal(d.WarmUp())
	})
}

func (w *parallelWorker) Execute(step *plugin.Step) error {
	return w.each(func(rank int) error { return cmp.Or(w.worker(rank).Execute(step), w.devices[rank].Err()) })
}

func (w *parallelWorker) Sample(masks []plugin.Mask) (*plugin.Output, error) {
	outputs, err := collect(w, func(d *deviceWorker) (*plugin.Output, error) { return d.Sample(masks) })
	if err != nil {
		return nil, err
	}
	for _, other := range w.workers[1:] {
		other.runner.follow(outputs[0])
	}
	return outputs[0], nil
}

// TakeDrafts needs no device, and no rank but the first.
func (w *parallelWorker) TakeDrafts() ([]plugin.Draft, error) {
	if drafter, ok := w.front.(plugin.Drafter); ok && w.failure == nil && !w.closed {
		return drafter.TakeDrafts()
	}
	return nil, w.failure
}

func (w *parallelWorker) Close() error {
	if w.closed {
		return nil
	}
	var err error
	if w.front != nil && w.failure == nil {
		// A step may be under way, and a rank that fails in it must not hold up the others.
		err = w.each(func(rank int) error { return w.devices[rank].Sync() })
	}
	w.closed = true
	defer w.ranks.stop()
	return cmp.Or(err, w.ranks.each(func(rank int) error {
		if w.devices[rank] == nil {
			return nil
		}
		return w.devices[rank].Close()
	}, nil))
}
