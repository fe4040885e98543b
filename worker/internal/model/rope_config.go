package model

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
)

// ropeParameters holds the checked numbers that a RoPE type computes with.
type ropeParameters struct {
	headSize                         int
	theta, factor, originalPositions float64
	lowFreqFactor, highFreqFactor    float64 // llama3
	betaFast, betaSlow               float64 // yarn
	truncate                         bool    // yarn
}

// newRoPE reads the RoPE settings in either spelling: rope_theta beside
// rope_scaling, or everything in rope_parameters.
func newRoPE(c *settings) (rope, error) {
	o := ropeObject{name: "rope_parameters", values: c.RoPEParameters}
	if len(c.RoPEScaling) > 0 {
		o = ropeObject{name: "rope_scaling", values: c.RoPEScaling}
	}
	p := ropeParameters{headSize: *c.HeadSize, theta: o.positive("rope_theta", c.RoPETheta)}
	if partial := o.number("partial_rotary_factor", c.PartialRotaryFactor); partial != 1 {
		return rope{}, fmt.Errorf("partial_rotary_factor %g is not supported, only 1", partial)
	}
	context, magnitude := float64(c.MaxPositions), 1.0
	var frequency func(pair int) float32
	switch kind := ropeValue(&o, "rope_type", ropeValue(&o, "type", "default")); kind {
	case "default":
		frequency = p.defaultFrequency
	case "linear":
		p.factor = o.positive("factor", required)
		frequency, context = p.linearFrequency, context*p.factor
	case "llama3":
		p.readLlama3(&o, c)
		frequency = p.llama3Frequency
	case "yarn":
		magnitude = p.readYarn(&o, c)
		frequency, context = p.yarnFrequency, p.originalPositions*p.factor
	default:
		return rope{}, fmt.Errorf("%s: RoPE type %q is not supported, only default, linear, llama3 and yarn", o.name, kind)
	}
	if err := cmp.Or(o.err, o.checkKeys()); err != nil {
		return rope{}, err
	}
	r := rope{magnitude: float32(magnitude), maxPositions: int(min(context, maxSize))}
	usable := r.maxPositions >= 1 && isFinite(r.magnitude)
	for i := range p.headSize / 2 {
		r.frequencies = append(r.frequencies, frequency(i))
		usable = usable && isFinite(r.frequencies[i]*maxSize)
	}
	if !usable {
		return rope{}, fmt.Errorf("rope_theta %g with %s gives no usable positions", p.theta, o.name)
	}
	return r, nil
}

func isFinite(x float32) bool { return math.Abs(float64(x)) <= math.MaxFloat32 }

func (p *ropeParameters) readLlama3(o *ropeObject, c *settings) {
	p.factor, p.originalPositions = o.positive("factor", required), o.originalPositions(c)
	p.lowFreqFactor = o.positive("low_freq_factor", required)
	p.highFreqFactor = o.positive("high_freq_factor", required)
	if p.highFreqFactor < p.lowFreqFactor {
		o.fail("high_freq_factor (%g) is below low_freq_factor (%g)", p.highFreqFactor, p.lowFreqFactor)
	}
}

// readYarn also returns the magnitude.
func (p *ropeParameters) readYarn(o *ropeObject, c *settings) float64 {
	p.originalPositions = o.originalPositions(c)
	p.factor = o.positive("factor", float64(c.MaxPositions)/p.originalPositions)
	p.betaFast, p.betaSlow = cmp.Or(o.number("beta_fast", 0), 32), cmp.Or(o.number("beta_slow", 0), 1)
	p.truncate = ropeValue(o, "truncate", true)
	// attn_factor is the YaRN authors' name for a multiplier of the derived
	// magnitude. attention_factor is transformers' name for the magnitude itself.
	derived := yarnMagnitude(p.factor, o.number("mscale", 0), o.number("mscale_all_dim", 0)) * o.positive("attn_factor", 1)
	return o.positive("attention_factor", derived)
}

// ropeObject reads rope_scaling or rope_parameters, and keeps the first error.
type ropeObject struct {
	name   string
	values map[string]any
	err    error
}

// required is the fallback of a positive number that has none.
const required = 0

func (o *ropeObject) fail(format string, args ...any) {
	o.err = cmp.Or(o.err, fmt.Errorf("%s: %s", o.name, fmt.Sprintf(format, args...)))
}

// ropeValue returns the value of key, or fallback if it is absent or null.
func ropeValue[T any](o *ropeObject, key string, fallback T) T {
	value, ok := o.values[key].(T)
	if ok {
		return value
	}
	if o.values[key] != nil {
		o.fail("%s cannot be %#v", key, o.values[key])
	}
	return fallback
}

func (o *ropeObject) number(key string, fallback float64) float64 { return ropeValue(o, key, fallback) }

func (o *ropeObject) positive(key string, fallback float64) float64 {
	x := o.number(key, fallback)
	if x <= 0 {
		o.fail("%s must be given as a positive number", key)
	}
	return x
}

// originalPositions returns the context length before scaling. As in
// transformers, a value at the top of config.json beats the object's own.
func (o *ropeObject) originalPositions(c *settings) float64 {
	const key = "original_max_position_embeddings"
	if c.OriginalMaxPositions != nil {
		o.values[key] = float64(*c.OriginalMaxPositions)
	}
	positions := o.positive(key, float64(c.MaxPositions))
	if positions != math.Trunc(positions) {
		o.fail("%s must be a whole number, not %g", key, positions)
	}
	return positions
}

// checkKeys refuses a key that no supported type has, such as mrope_section.
func (o *ropeObject) checkKeys() error {
	for _, key := range slices.Sorted(maps.Keys(o.values)) {
		switch key {
		case "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings",
			"low_freq_factor", "high_freq_factor",
			"attention_factor", "attn_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate", "finetuned":
		default:
			return fmt.Errorf("%s: key %q is not supported", o.name, key)
		}
	}
	return nil
}
