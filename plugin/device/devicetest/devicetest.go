// Package devicetest checks a device's operators, one by one, against their
// definitions in plain Go. It needs no model and no attention backend, so it is the
// first test of a new device. Package conformance then tests the whole plugin.
//
// It does not import package testing, so a plugin may offer it as a self-test.
package devicetest

import (
	"cmp"
	"errors"
	"fmt"
	"iter"
	"math/rand/v2"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// Target is an open device, and what the checks cannot ask it for.
type Target struct {
	// Device must not quantize its weights at load. Unlike the worker, the checks
	// allocate between operators.
	Device device.Device
	// DType is the type that the device was opened for. It sets the bounds, and
	// holds every input exactly.
	DType plugin.DType
	// Indices returns an index tensor, as the batch adapter would for tokens.
	Indices func(values []int32) (device.Tensor, error)
	// Positions, if set, takes the place of Indices for RoPE.
	Positions func(values []int32) (device.Tensor, error)
	// Enqueue, if set, is given the calls of the device's operators to make, such
	// as by capturing a graph and replaying it.
	Enqueue func(operators func())
	// Capture, if set, makes a graph of the calls without running them, and returns a
	// function that replays it. It serves the checks of what a graph must follow.
	Capture func(operators func()) (replay func())
}

// Result is the outcome of one check.
type Result struct {
	// Name starts with the method that was checked.
	Name string
	// Distance is the largest |got - want| / max(1, |want|), and infinite for a NaN.
	// It may be at most Bound.
	Distance, Bound float64
	// Err is the device's first error, or a fault that has no distance.
	Err error
}

// Passed reports whether the device did what the check asks.
func (r Result) Passed() bool { return r.Err == nil && r.Distance <= r.Bound }

// Check runs the checks of the required operators, and of each of [device.Writer],
// [device.Elementwise], [device.Activations], [device.Encoder], [device.LoRA], [device.MoE],
// [device.W8A8], [device.WeightOnly], [device.Joiner], [device.NormFuser], [device.Selector]
// and [device.Adjuster] that the device implements and does not decline. What a
// Writer lacks is checked in package portable, as the worker would run it. A check of experts
// with biases, clipping or softmax groups is left out if NewExperts answers with
// [plugin.ErrRefused], and so is one of quantized weights that the device declines. Call Check
// on the device's goroutine.
func Check(target Target) iter.Seq[Result] {
	return func(yield func(Result) bool) {
		for _, c := range checksFor(target.Device) {
			if r := c.run(target); !errors.Is(r.Err, errSkipped) && !yield(r) {
				return
			}
		}
	}
}

// TestingT is the part of [testing.TB] that [Run] uses.
type TestingT interface {
	Helper()
	Errorf(format string, args ...any)
}

// Run is [Check] for a Go test: it fails t for each check that does not pass.
func Run(t TestingT, target Target) {
	t.Helper()
	for r := range Check(target) {
		if r.Err != nil {
			t.Errorf("%s: %v", r.Name, r.Err)
		} else if !r.Passed() {
			t.Errorf("%s: off by %.2g, and the bound for %s is %.2g", r.Name, r.Distance, target.DType, r.Bound)
		}
	}
}

// errSkipped ends a check of something that the device may refuse, and did.
var errSkipped = errors.New("skipped")

type check struct {
	name string
	// roundings is the distance allowed, in roundings to the device's type. Copies
	// must be exact. The others leave a device room to round its intermediate results.
	roundings float64
	try       func(*trial)
}

func checksFor(dev device.Device) []check {
	_, writes := dev.(device.Writer)
	_, elementwise := dev.(device.Elementwise)
	_, activations := dev.(device.Activations)
	_, encoder := dev.(device.Encoder)
	_, lora := dev.(device.LoRA)
	_, moe := dev.(device.MoE)
	_, w8a8 := dev.(device.W8A8)
	_, weightOnly := dev.(device.WeightOnly)
	_, joins := dev.(device.Joiner)
	_, fusesNorms := dev.(device.NormFuser)
	_, adjusts := dev.(device.Adjuster)
	_, selects := dev.(device.Selector)
	when := func(has bool, checks ...check) []check {
		if has {
			return checks
		}
		return nil
	}
	return slices.Concat(
		requiredChecks(),
		when(writes, writerChecks()...),
		when(elementwise || writes, elementwiseChecks()...),
		when(activations || writes, activationChecks()...),
		when(encoder || writes, encoderChecks()...),
		when(lora || writes, loraChecks()...),
		when(moe || writes, expertChecks()...),
		when(w8a8, int8Checks()...),
		when(w8a8 && (moe || writes), int8ExpertChecks()...),
		when(weightOnly, weightOnlyChecks()...),
		when(weightOnly && (moe || writes), weightOnlyExpertChecks()...),
		when(joins, stridedChecks()...),
		when(fusesNorms && w8a8, fusedNormChecks()...),
		when(selects, selectorChecks()...),
		when(adjusts, adjusterChecks()...))
}

func (c check) run(target Target) Result {
	// The figure for float32 allows for a long sum in any order. The 16-bit types
	// sum in float32, and round once.
	rounding, ok := map[plugin.DType]float64{plugin.Float32: 0x1p-18, plugin.Float16: 0x1p-11, plugin.BFloat16: 0x1p-8}[target.DType]
	if !ok || target.Indices == nil {
		return Result{Name: c.name, Err: fmt.Errorf("the Target needs Indices and a floating-point DType; its DType is %q", target.DType)}
	}
	t := &trial{Target: target, rng: rand.New(rand.NewPCG(1, 2)), result: Result{Name: c.name, Bound: c.roundings * rounding}}
	c.try(t)
	if t.fallback != nil {
		t.result.Name += ", in portable"
	}
	t.result.Err = cmp.Or(t.result.Err, target.Device.Sync())
	return t.result
}

// optional returns the device's own operators of type T, or else the fallback's.
func optional[T any](t *trial) T {
	if own, ok := t.Device.(T); ok {
		return own
	}
	if t.fallback == nil {
		t.fallback = portable.New(t.Device.(portable.Device))
	}
	return any(t.fallback).(T)
}
