package program

import "github.com/belay-engine/belay/plugin/device"

// Grouped is a rank's share of a layer that has [device.QuantizedWeight]s. They stay
// quantized if the device takes the layer, and are widened to floats otherwise.
type Grouped struct {
	Name string
	// Linear or Expert has the layer's forms and sizes, without weights. Neither is set if
	// the layer is widened for every device.
	Linear *device.LinearSpec
	Expert *device.Expert
	// Parameters counts the quantized weights. Bytes is their size with 16-bit scales and offsets.
	Parameters, Bytes int64
	// Bits is the size of the smallest.
	Bits int
}

// TakenBy reports whether dev keeps the layer quantized.
func (g Grouped) TakenBy(dev device.Device) bool {
	weightOnly, ok := dev.(device.WeightOnly)
	if !ok || g.Linear == nil && g.Expert == nil {
		return false
	}
	if g.Linear != nil {
		return weightOnly.TakesQuantized(*g.Linear)
	}
	if _, ok := dev.(device.MoE); ok {
		return weightOnly.TakesQuantizedExperts(*g.Expert)
	}
	// The fallback makes two linear layers of each expert.
	takes := func(parts ...device.LinearPart) bool {
		return parts[0].Quantized == nil && parts[len(parts)-1].Quantized == nil || weightOnly.TakesQuantized(device.LinearSpec{Parts: parts})
	}
	return takes(g.Expert.Gate, g.Expert.Up) && takes(g.Expert.Down)
}
