package rope

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"
)

// MaxContext bounds a context, so that every position is exact in float32.
const MaxContext = 1 << 24

// maxHeadSize is far beyond any real model's.
const maxHeadSize = 1 << 12

// Config holds the keys of config.json that describe the embedding, in either
// spelling: rope_theta beside rope_scaling, or everything in rope_parameters. Embed it
// in a model's settings, with the class's defaults for MaxPositions, Theta and
// PartialRotaryFactor, which is 1 for a whole head.
type Config struct {
	MaxPositions         int            `json:"max_position_embeddings"`
	OriginalMaxPositions *int           `json:"original_max_position_embeddings"`
	Theta                float64        `json:"rope_theta"`
	Scaling              map[string]any `json:"rope_scaling"`
	Parameters           map[string]any `json:"rope_parameters"`
	PartialRotaryFactor  float64        `json:"partial_rotary_factor"`

	// AllowPartial says that the family can rotate only a part of each head.
	AllowPartial bool `json:"-"`
	// Interleaved is as in [Embedding].
	Interleaved bool `json:"-"`
	// Sections, unless it is nil, is the default of M-RoPE's mrope_section: how many pairs turn
	// with time, row and column. They come in three runs, or if Alternating, in turns.
	Sections    *[3]int `json:"-"`
	Alternating bool    `json:"-"`
	// TypeAliases maps the family's older names for RoPE types to today's.
	TypeAliases map[string]string `json:"-"`
}

// parameters holds the checked numbers that a RoPE type computes with.
type parameters struct {
	size                             int
	theta, factor, originalPositions float64
	lowFreqFactor, highFreqFactor    float64 // llama3
	betaFast, betaSlow               float64 // yarn
	truncate                         bool    // yarn
}

// New returns the embedding that c describes, for heads of an even size.
func New(c *Config, headSize int) (*Embedding, error) {
	// An override in either spelling arrives as rope_parameters.
	o := object{name: "rope_parameters (or rope_scaling)", values: c.Parameters}
	if len(c.Scaling) > 0 {
		o = object{name: "rope_scaling", values: c.Scaling}
	}
	if headSize < 2 || headSize > maxHeadSize {
		return nil, fmt.Errorf("the head size is %d, and must be from 2 to %d", headSize, maxHeadSize)
	}
	size, err := c.rotatedSize(o.number("partial_rotary_factor", c.PartialRotaryFactor), headSize)
	if err != nil {
		return nil, err
	}
	p := parameters{size: size, theta: o.positive("rope_theta", c.Theta)}
	e := &Embedding{Size: size, Interleaved: c.Interleaved, ScoreFactor: 1}
	context, magnitude := float64(c.MaxPositions), 1.0
	var frequency func(pair int) float32
	var ownKeys []string
	switch kind := value(&o, "rope_type", value(&o, "type", "default")); cmp.Or(c.TypeAliases[kind], kind) {
	case "default":
		if o.values["rope_type"] == nil && o.values["type"] == nil && o.values["factor"] != nil {
			o.fail("it has a factor but no rope_type; an override must give the whole object")
		}
		frequency = p.defaultFrequency
	case "linear":
		p.factor = o.positive("factor", required)
		frequency, context = p.linearFrequency, context*p.factor
	case "llama3":
		p.readLlama3(&o, c)
		frequency = p.llama3Frequency
	case "yarn":
		magnitude = p.readYarn(&o, c)
		e.ScoreFactor = math.Pow(yarnScale(p.factor, o.number("mscale_all_dim", 0)), 2)
		frequency, context = p.yarnFrequency, p.originalPositions*p.factor
	case "longrope":
		magnitude, ownKeys = p.readLongRoPE(&o, c), []string{"short_factor", "long_factor"}
		frequency = p.scaledFrequencies(o.factors("short_factor", size/2))
		e.longFrequencies = p.frequencies(p.scaledFrequencies(o.factors("long_factor", size/2)))
		e.ShortPositions = int(min(p.originalPositions, MaxContext))
	default:
		return nil, fmt.Errorf("%s: RoPE type %q is not supported, only default, linear, llama3, yarn and longrope", o.name, kind)
	}
	if c.Sections != nil {
		e.axes, ownKeys = c.readAxes(&o, size/2), append(ownKeys, "mrope_section", "mrope_interleaved")
	}
	if err := cmp.Or(o.err, o.checkKeys(ownKeys)); err != nil {
		return nil, err
	}
	e.frequencies, e.magnitude, e.MaxPositions = p.frequencies(frequency), float32(magnitude), int(min(context, MaxContext))
	overflows := func(frequency float32) bool { return !isFinite(frequency * MaxContext) }
	if e.MaxPositions < 1 || !isFinite(e.magnitude) || slices.ContainsFunc(slices.Concat(e.frequencies, e.longFrequencies), overflows) {
		return nil, fmt.Errorf("rope_theta %g with %s gives no usable positions", p.theta, o.name)
	}
	return e, nil
}

func (c *Config) rotatedSize(factor float64, headSize int) (int, error) {
	size := int(float64(headSize) * factor)
	switch {
	case factor != 1 && !c.AllowPartial:
		return 0, fmt.Errorf("partial_rotary_factor %g is not supported in this architecture, only 1", factor)
	case factor > 1 || size < 2 || size%2 != 0:
		return 0, fmt.Errorf("partial_rotary_factor is %g, and must select an even number of a head's %d elements", factor, headSize)
	}
	return size, nil
}

func (p *parameters) frequencies(frequency func(pair int) float32) []float32 {
	all := make([]float32, p.size/2)
	for i := range all {
		all[i] = frequency(i)
	}
	return all
}

func isFinite(x float32) bool { return math.Abs(float64(x)) <= math.MaxFloat32 }

func (p *parameters) readLlama3(o *object, c *Config) {
	p.factor, p.originalPositions = o.positive("factor", required), o.originalPositions(c)
	p.lowFreqFactor = o.positive("low_freq_factor", required)
	p.highFreqFactor = o.positive("high_freq_factor", required)
	if p.highFreqFactor < p.lowFreqFactor {
		o.fail("high_freq_factor (%g) is below low_freq_factor (%g)", p.highFreqFactor, p.lowFreqFactor)
	}
}

// readYarn also returns the magnitude.
func (p *parameters) readYarn(o *object, c *Config) float64 {
	p.originalPositions = o.originalPositions(c)
	p.factor = o.positive("factor", float64(c.MaxPositions)/p.originalPositions)
	p.betaFast, p.betaSlow = cmp.Or(o.number("beta_fast", 0), 32), cmp.Or(o.number("beta_slow", 0), 1)
	p.truncate = value(o, "truncate", true)
	// attn_factor is the YaRN authors' name for a multiplier of the derived
	// magnitude. attention_factor is transformers' name for the magnitude itself.
	derived := yarnMagnitude(p.factor, o.number("mscale", 0), o.number("mscale_all_dim", 0)) * o.positive("attn_factor", 1)
	return o.positive("attention_factor", derived)
}

// readLongRoPE returns the magnitude.
func (p *parameters) readLongRoPE(o *object, c *Config) float64 {
	p.originalPositions = o.originalPositions(c)
	factor := o.positive("factor", float64(c.MaxPositions)/p.originalPositions)
	return o.positive("attention_factor", math.Sqrt(1+math.Log(max(factor, 1))/math.Log(p.originalPositions)))
}

// object reads rope_scaling or rope_parameters, and keeps the first error.
type object struct {
	name   string
	values map[string]any
	err    error
}

// required is the fallback of a positive number that has none.
const required = 0

func (o *object) fail(format string, args ...any) {
	o.err = cmp.Or(o.err, fmt.Errorf("%s: %s", o.name, fmt.Sprintf(format, args...)))
}

// value returns the value of key, or fallback if it is absent or null.
func value[T any](o *object, key string, fallback T) T {
	if v, ok := o.values[key].(T); ok {
		return v
	}
	if o.values[key] != nil {
		o.fail("%s cannot be %#v", key, o.values[key])
	}
	return fallback
}

func (o *object) number(key string, fallback float64) float64 { return value(o, key, fallback) }

func (o *object) positive(key string, fallback float64) float64 {
	x := o.number(key, fallback)
	if x <= 0 {
		o.fail("%s must be given as a positive number", key)
	}
	return x
}

// factors returns a list of n positive numbers.
func (o *object) factors(key string, n int) []float64 {
	list, factors := value[[]any](o, key, nil), make([]float64, n)
	for i := range min(len(list), n) {
		factors[i], _ = list[i].(float64)
	}
	if len(list) != n || slices.Min(factors) <= 0 {
		o.fail("%s must list %d positive numbers, one for each rotated pair", key, n)
	}
	return factors
}

// originalPositions returns the context length before scaling. As in
// transformers, a value at the top of config.json beats the object's own.
func (o *object) originalPositions(c *Config) float64 {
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

// checkKeys refuses a key that no supported type has. own lists those that only the
// object's type or the family has.
func (o *object) checkKeys(own []string) error {
	for _, key := range slices.Sorted(maps.Keys(o.values)) {
		switch key {
		case "rope_type", "type", "rope_theta", "partial_rotary_factor", "factor", "original_max_position_embeddings",
			"low_freq_factor", "high_freq_factor",
			"attention_factor", "attn_factor", "mscale", "mscale_all_dim", "beta_fast", "beta_slow", "truncate", "finetuned":
		default:
			if !slices.Contains(own, key) {
				return fmt.Errorf("%s: key %q is not supported", o.name, key)
			}
		}
	}
	return nil
}
