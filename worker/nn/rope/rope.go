// Package rope reads the settings of a rotary position embedding from config.json,
// and computes its table.
//
// Frequencies and angles are rounded to float32 wherever transformers rounds
// them, because models are trained on those values: at position 100,000 an exact
// angle differs by up to 0.004. Explicit conversions stop the compiler from
// fusing a product into a sum.
package rope

import (
	"math"
	"runtime"
	"sync"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Embedding is a rotary position embedding.
type Embedding struct {
	// Size counts the leading elements of a head that are rotated. Element j pairs
	// with element j + Size/2, or if Interleaved, each even one with the next.
	Size        int
	Interleaved bool
	// ScoreFactor is what DeepSeek's families multiply attention's scale by. It is 1
	// unless YaRN has an mscale_all_dim.
	ScoreFactor float64
	// MaxPositions is the context length that config.json allows, with linear
	// and yarn scaling counted as vLLM counts them.
	MaxPositions int
	// ShortPositions is 0, or the context length beyond which LongRoPE uses its
	// long factors.
	ShortPositions int

	// frequencies holds the radians per position of each pair in a head.
	frequencies, longFrequencies []float32
	// magnitude multiplies the cosines and sines.
	magnitude float32
	// axes holds the coordinate that turns each pair, or is nil.
	axes []uint8
}

// Table returns the table of [device.Operators.RoPE] for a context of that length,
// and heads of that size. Pairs beyond the first Size/2 are left as they are.
//
// LongRoPE's factors are chosen by the context, not by each sequence's length as in
// transformers: a change half way would leave the cached keys stale.
func (e *Embedding) Table(positions, headSize int) device.Array {
	frequencies := e.frequencies
	if e.ShortPositions > 0 && positions > e.ShortPositions {
		frequencies = e.longFrequencies
	}
	table := device.Array{DType: plugin.Float32, Rows: positions, Cols: headSize}
	table.Data = make([]byte, table.Rows*table.Cols*table.DType.Size())
	var wg sync.WaitGroup
	workers := runtime.GOMAXPROCS(0)
	for w := range workers {
		wg.Go(func() {
			row := make([]float32, table.Cols)
			for pos := positions * w / workers; pos < positions*(w+1)/workers; pos++ {
				e.fillRow(row, frequencies, [3]int32{int32(pos), int32(pos), int32(pos)})
				device.Encode(table.Slice(pos, pos+1).Data, table.DType, row)
			}
		})
	}
	wg.Wait()
	return table
}

func (e *Embedding) fillRow(row, frequencies []float32, at [3]int32) {
	half := len(row) / 2
	for i, frequency := range frequencies {
		pos := at[0]
		if e.axes != nil {
			pos = at[e.axes[i]]
		}
		sin, cos := math.Sincos(float64(float32(float32(pos) * frequency)))
		row[i], row[half+i] = float32(cos)*e.magnitude, float32(sin)*e.magnitude
	}
	for i := len(frequencies); i < half; i++ {
		row[i], row[half+i] = 1, 0
	}
}

// period returns the positions per radian of pair i, before any scaling.
func (p *parameters) period(i int) float32 {
	return float32(math.Pow(float64(float32(p.theta)), float64(float32(2*i)/float32(p.size))))
}

func (p *parameters) defaultFrequency(i int) float32 { return 1 / p.period(i) }

func (p *parameters) linearFrequency(i int) float32 {
	return p.defaultFrequency(i) / float32(p.factor)
}

// llama3Frequency slows the long waves, keeps the short ones, and blends those
// between.
func (p *parameters) llama3Frequency(i int) float32 {
	frequency := p.defaultFrequency(i)
	wavelength := 1 / frequency * (2 * math.Pi)
	switch {
	case wavelength > float32(p.originalPositions/p.lowFreqFactor):
		return p.linearFrequency(i)
	case wavelength < float32(p.originalPositions/p.highFreqFactor):
		return frequency
	}
	turns := float32(1 / wavelength * float32(p.originalPositions))
	smooth := (turns - float32(p.lowFreqFactor)) / float32(p.highFreqFactor-p.lowFreqFactor)
	return (1-smooth)*frequency/float32(p.factor) + float32(smooth*frequency)
}

// yarnFrequency keeps the pairs that turn more than betaFast times in the
// original context, slows those that turn less than betaSlow times, and blends
// those between.
func (p *parameters) yarnFrequency(i int) float32 {
	pairThatTurns := func(turns float64) float64 {
		return float64(p.size) * math.Log(p.originalPositions/(turns*2*math.Pi)) / (2 * math.Log(p.theta))
	}
	low, high := pairThatTurns(p.betaFast), pairThatTurns(p.betaSlow)
	if p.truncate {
		low, high = math.Floor(low), math.Ceil(high)
	}
	low, high = max(low, 0), min(high, float64(p.size-1))
	if low == high {
		high += 0.001
	}
	kept := 1 - min(max((float32(i)-float32(low))/float32(high-low), 0), 1)
	slowed := 1 / (float32(p.factor) * p.period(i))
	return float32(slowed*(1-kept)) + float32(p.defaultFrequency(i)*kept)
}

// scaledFrequencies slows each pair by a factor of its own, as LongRoPE does.
func (p *parameters) scaledFrequencies(factors []float64) func(int) float32 {
	return func(i int) float32 { return 1 / float32(float32(factors[i])*p.period(i)) }
}

// yarnMagnitude returns the magnitude to use when attention_factor is absent.
func yarnMagnitude(factor, mscale, mscaleAllDim float64) float64 {
	if mscale != 0 && mscaleAllDim != 0 {
		return yarnScale(factor, mscale) / yarnScale(factor, mscaleAllDim)
	}
	return yarnScale(factor, 1)
}

func yarnScale(factor, mscale float64) float64 { return 0.1*mscale*math.Log(max(factor, 1)) + 1 }
