package rope

import (
	"fmt"
	"slices"
)

// HasAxes reports whether a token's position has three coordinates, as in M-RoPE: time,
// row and column. Text has the same in all three, and can use [Embedding.Table].
func (e *Embedding) HasAxes() bool { return e.axes != nil }

// Row sets a row of the table for a token at those coordinates.
func (e *Embedding) Row(row []float32, at [3]int32) { e.fillRow(row, e.frequencies, at) }

// NewAxial returns the embedding of a vision tower. The first half of a head's pairs
// turns with a patch's row, and the second half likewise with its column.
func NewAxial(theta float64, headSize int) (*Embedding, error) {
	if !(theta > 1) || headSize < 4 || headSize > maxHeadSize || headSize%4 != 0 {
		return nil, fmt.Errorf("a tower's RoPE needs a rope_theta above 1 and heads of a multiple of 4, not %g and %d", theta, headSize)
	}
	p := parameters{size: headSize / 2, theta: theta}
	half := p.frequencies(p.defaultFrequency)
	return &Embedding{
		Size: headSize, ScoreFactor: 1, MaxPositions: MaxContext, magnitude: 1,
		frequencies: slices.Repeat(half, 2), axes: slices.Concat(slices.Repeat([]uint8{1}, len(half)), slices.Repeat([]uint8{2}, len(half))),
	}, nil
}

// readAxes returns the coordinate that turns each of so many pairs.
func (c *Config) readAxes(o *object, pairs int) []uint8 {
	sections := *c.Sections
	if list := value[[]any](o, "mrope_section", nil); list != nil {
		for i := range sections {
			var n float64
			if len(list) == len(sections) {
				n, _ = list[i].(float64)
			}
			if sections[i] = int(n); n < 1 || n > maxHeadSize || float64(int(n)) != n {
				o.fail("mrope_section must list three positive whole numbers")
				return nil
			}
		}
	}
	if value(o, "mrope_interleaved", c.Alternating) != c.Alternating {
		o.fail("mrope_interleaved %t is not supported in this architecture", !c.Alternating)
	}
	axes := make([]uint8, 0, pairs)
	if c.Alternating {
		for pair := range pairs {
			if axes = append(axes, 0); pair/3 < sections[pair%3] {
				axes[pair] = uint8(pair % 3)
			}
		}
		return axes
	}
	for axis, n := range sections {
		axes = append(axes, slices.Repeat([]uint8{uint8(axis)}, n)...)
	}
	if len(axes) != pairs {
		o.fail("mrope_section %v must add up to the %d pairs that a head rotates", sections, pairs)
	}
	return axes
}
