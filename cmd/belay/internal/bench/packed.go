package bench

import (
	"maps"
	"regexp"

	"github.com/belay-engine/belay/internal/configjson"
	"github.com/belay-engine/belay/plugin"
)

var (
	packedName    = regexp.MustCompile(`\.(qweight|weight_packed)$`)
	parameterName = regexp.MustCompile(`\.(qzeros|scales|g_idx|weight_(scale|zero_point|shape|g_idx))$`)
)

// unpackShapes leaves a weight for each integer that AWQ, GPTQ or compressed-tensors has
// packed in an int32, and drops their scales and zero points. If the layers' bits differ, it
// counts by the most, and so too few weights.
func unpackShapes(shapes map[string][]uint64, cfg plugin.Config) error {
	var c struct {
		Quantization struct {
			Bits   int `json:"bits"`
			Groups map[string]struct {
				Weights struct {
					Bits int `json:"num_bits"`
				} `json:"weights"`
			} `json:"config_groups"`
		} `json:"quantization_config"`
	}
	if err := configjson.ReadModel(cfg.ModelPath(), cfg.HFOverrides, &c); err != nil {
		return err
	}
	bits := max(c.Quantization.Bits, 4)
	for _, g := range c.Quantization.Groups {
		bits = max(bits, g.Weights.Bits)
	}
	for name, shape := range maps.Clone(shapes) {
		if packedName.MatchString(name) {
			shapes[packedName.ReplaceAllString(name, ".weight")] = []uint64{uint64(elements(shape)), uint64(32 / bits)}
		}
		if packedName.MatchString(name) || parameterName.MatchString(name) {
			delete(shapes, name)
		}
	}
	return nil
}
