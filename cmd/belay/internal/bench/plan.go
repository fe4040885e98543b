package bench

import (
	"context"
	"fmt"

	"github.com/belay-engine/belay/host"
)

// Limits are the most that a machine can do.
type Limits struct {
	BytesPerSecond, FLOPS float64
}

// Plan says what to measure.
type Plan struct {
	Workloads []Workload
	// Rounds is how often the workloads run, in turn.
	Rounds int
	// Probe, if set, measures the machine's limits. It runs in every round,
	// since a shared machine's speed drifts.
	Probe func() (Limits, error)
}

// Run warms the engine up and carries out the plan.
func (p Plan) Run(ctx context.Context, engine *host.Engine) (Report, error) {
	info := engine.Info()
	for _, w := range p.Workloads {
		if err := w.Check(info); err != nil {
			return Report{}, err
		}
	}
	warmUp := Workload{Streams: 1, InputLen: min(16, p.Workloads[0].InputLen), OutputLen: 1}
	if _, err := Time(ctx, engine, warmUp.Requests(info.Model.VocabSize)...); err != nil {
		return Report{}, err
	}

	var limits []Limits
	rates := make([][]Rates, len(p.Workloads))
	for range p.Rounds {
		if p.Probe != nil {
			measured, err := p.Probe()
			if err != nil {
				return Report{}, fmt.Errorf("measuring the machine's limits: %w", err)
			}
			limits = append(limits, measured)
		}
		for i, w := range p.Workloads {
			measured, err := Time(ctx, engine, w.Requests(info.Model.VocabSize)...)
			if err != nil {
				return Report{}, err
			}
			rates[i] = append(rates[i], measured)
		}
	}
	return p.report(info, rates, limits)
}

// report sums up the rates, which are by workload and round.
func (p Plan) report(info host.Info, rates [][]Rates, limits []Limits) (r Report, err error) {
	device := info.Platform.Devices[0]
	r = Report{
		Platform: info.Platform.Name, Device: device.Name, Simulated: device.Simulated,
		DType: string(info.Config.DType), Quantization: info.Config.Quantization, Threads: info.Config.Threads, Rounds: p.Rounds,
	}
	if len(limits) > 0 {
		if r.Cost, err = CostOf(info.Config, info.Model); err != nil {
			return Report{}, err
		}
	}
	r.Bandwidth = summarizeBy(len(limits), func(i int) float64 { return limits[i].BytesPerSecond / 1e9 })
	r.Peak = summarizeBy(len(limits), func(i int) float64 { return limits[i].FLOPS / 1e9 })
	for i, w := range p.Workloads {
		r.Results = append(r.Results, newResult(w, rates[i], limits, r.Cost))
	}
	return r, nil
}

// newResult compares each round's rates with that round's limits, if there are any.
func newResult(w Workload, rates []Rates, limits []Limits, cost Cost) Result {
	if cost.Experts && w.Streams > 1 {
		cost.StepBytes = 0 // Only the plugin knows how many experts the streams chose.
	}
	return Result{
		Workload: w,
		Prefill:  summarizeBy(len(rates), func(i int) float64 { return rates[i].Prefill }),
		Decode:   summarizeBy(len(rates), func(i int) float64 { return rates[i].Decode }),
		OfPeak: summarizeBy(len(limits), func(i int) float64 {
			return 100 * rates[i].Prefill * float64(cost.TokenFLOPs) / limits[i].FLOPS
		}),
		OfBandwidth: summarizeBy(len(limits), func(i int) float64 {
			return 100 * rates[i].Decode / float64(w.Streams) * float64(cost.StepBytes) / limits[i].BytesPerSecond
		}),
	}
}

func summarizeBy(rounds int, value func(round int) float64) Summary {
	values := make([]float64, rounds)
	for i := range values {
		values[i] = value(i)
	}
	return Summarize(values)
}
