//go:build linux && cgo

package ascend

import (
	"cmp"
	"fmt"
	"io"
	"iter"
	"math"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"

	"github.com/belay-engine/belay/ascend/internal/cann"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/devicetest"
)

// SelfTest runs each operator on the first visible device, eagerly and in a graph, and
// each collective on the first two, in each type, and compares the results with plain
// Go. It writes a report to w, line by line, and returns an error unless everything passed.
func SelfTest(w io.Writer, version string) error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	say := func(format string, args ...any) { _, _ = fmt.Fprintf(w, format+"\n", args...) }
	say("Plugin  %s, %s/%s", version, runtime.GOOS, runtime.GOARCH)
	p := newPlatform(version, cann.Roots())
	found, err := p.discover()
	if err != nil {
		return err
	}
	release := func(pkg string) string {
		release, err := found.lib.Version(pkg)
		if err != nil {
			return "unknown: " + err.Error()
		}
		return release
	}
	say("Chip    %s, %d MiB, %d visible", found.devices[deviceID].Name, found.devices[deviceID].MemoryBytes>>20, len(found.devices))
	say("Driver  %s", release("driver"))
	say("CANN    %s, in %s", release("runtime"), found.lib.Root)
	if found.lib.Simulated {
		say("This is the stand-in for CANN, which computes on the CPU. No NPU is tested.")
	}
	say("\nAn error is the largest |got - want| / max(1, |want|).\n\n"+columns+"%-8s %-8s %s", "CHECK", "TYPE", "ERROR", "BOUND", "RESULT")

	// The runtime stays up from one device to the next.
	if err := found.lib.Init(); err != nil {
		return err
	}
	r := report{say: say}
	err = r.runAll(p, len(found.devices))
	return cmp.Or(err, found.lib.Finalize())
}

func (r *report) runAll(p *platform, devices int) error {
	for _, dtype := range p.Describe().DTypes {
		if err := r.runOn(p, dtype, checkDevice); err != nil {
			return err
		}
	}
	// These come last, as a device cannot be opened again after a graph was aborted.
	for _, dtype := range p.Describe().DTypes {
		for _, c := range pairChecks() {
			if devices < 2 {
				r.say(columns+"skipped: it takes two visible devices", c.name, dtype)
			} else if err := r.runOn(p, dtype, func(d *dev) iter.Seq[devicetest.Result] {
				return slices.Values([]devicetest.Result{c.withPeer(d)})
			}); err != nil {
				return err
			}
		}
	}
	if r.failed > 0 {
		return fmt.Errorf("%d of %d checks failed; please file this report", r.failed, r.ran)
	}
	if r.closeErr == nil {
		r.say("\nAll %d checks passed.", r.ran)
	}
	return r.closeErr
}

// trialSeqs bounds the requests in a step of the self-test.
const trialSeqs = 8

// columns formats the start of a line of the report: a check and a type.
const columns = "%-54s %-9s "

// report is the self-test's tally.
type report struct {
	say         func(format string, args ...any)
	ran, failed int
	closeErr    error
}

// runOn opens the first device for some checks.
func (r *report) runOn(p *platform, dtype plugin.DType, run func(*dev) iter.Seq[devicetest.Result]) error {
	d, err := p.Open(plugin.Config{DType: dtype, MaxNumSeqs: trialSeqs})
	if err != nil {
		return err
	}
	for result := range run(d) {
		distance, verdict := fmt.Sprintf("%.1e", result.Distance), "ok"
		if r.ran++; !result.Passed() {
			r.failed++
			verdict = "FAILED"
		}
		if result.Err != nil {
			distance, verdict = "-", "FAILED: "+result.Err.Error()
		}
		r.say(columns+"%-8s %-8.1e %s", result.Name, dtype, distance, result.Bound, verdict)
	}
	r.closeErr = cmp.Or(r.closeErr, d.Close())
	return nil
}

// check is a line of the report that is particular to CANN.
type check struct {
	name string
	// roundings is the error allowed, in roundings to the device's type.
	roundings float64
	try       func(t *trial)
}

func (c check) run(d *dev) devicetest.Result {
	t := &trial{dev: d, rng: rand.New(rand.NewPCG(1, 2))}
	c.try(t)
	bound := c.roundings * 0x1p-8
	if d.dtype == plugin.Float16 {
		bound /= 8
	}
	if t.found != nil {
		c.name += " (" + strings.Join(t.found, ", ") + ")"
	}
	return devicetest.Result{Name: c.name, Distance: t.worst, Bound: bound, Err: cmp.Or(t.err, d.Sync())}
}

// trial is one run of a check. After an error its methods return harmless values.
type trial struct {
	dev   *dev
	rng   *rand.Rand
	worst float64
	err   error
	// found lists what the plugin chose for this release, for the report.
	found []string
}

// note keeps the first error, and stops the stream, as a tensor may have no memory.
func (t *trial) note(err error) {
	t.err = cmp.Or(t.err, err)
	if err != nil {
		t.dev.stream.Fail(err)
	}
}

// random returns normal values that the device's type holds exactly.
func (t *trial) random(n int) []float32 {
	values := make([]float32, n)
	for i := range values {
		values[i] = float32(t.rng.NormFloat64())
	}
	return device.NewArray(t.dev.dtype, n, values).Float32s()
}

// array is in float32, so that uploading it takes a conversion.
func array(cols int, values []float32) device.Array {
	return device.NewArray(plugin.Float32, cols, values)
}

func (t *trial) upload(cols int, values []float32) device.Tensor {
	tensor, err := t.dev.Upload(array(cols, values))
	t.note(err)
	return tensor
}

func (t *trial) empty(rows, cols int) device.Tensor {
	tensor, err := t.dev.NewTensor(rows, cols)
	t.note(err)
	return tensor
}

func (t *trial) read(tensor device.Tensor) []float32 {
	values, err := t.dev.Read(tensor)
	t.note(err)
	return slices.Clone(values)
}

// compare raises the trial's error to that of got. NaN counts as infinite.
func (t *trial) compare(want, got []float32) {
	if len(got) != len(want) {
		t.note(fmt.Errorf("%d values came back in place of %d", len(got), len(want)))
		return
	}
	for i, w := range want {
		difference := math.Abs(float64(w-got[i])) / max(1, math.Abs(float64(w)))
		if math.IsNaN(difference) {
			difference = math.Inf(1)
		}
		t.worst = max(t.worst, difference)
	}
}
