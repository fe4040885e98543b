package program

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// Optional names an optional interface of package device.
type Optional string

// The optional interfaces that a model can need.
const (
	Elementwise Optional = "device.Elementwise"
	Activations Optional = "device.Activations"
	MoE         Optional = "device.MoE"
	Encoder     Optional = "device.Encoder"
	LoRA        Optional = "device.LoRA"
)

// Fallbacks returns those of the needed interfaces that a device of that type lacks,
// and that package portable will stand in for. If that cannot be done, the error says why.
func Fallbacks(dev reflect.Type, needed []Optional) ([]Optional, error) {
	interfaces := map[Optional]reflect.Type{
		Elementwise: reflect.TypeFor[device.Elementwise](), Activations: reflect.TypeFor[device.Activations](), MoE: reflect.TypeFor[device.MoE](),
		Encoder: reflect.TypeFor[device.Encoder](), LoRA: reflect.TypeFor[device.LoRA](),
	}
	missing := slices.DeleteFunc(slices.Clone(needed), func(o Optional) bool { return dev.Implements(interfaces[o]) })
	if len(missing) > 0 && !dev.Implements(reflect.TypeFor[device.Writer]()) {
		return nil, fmt.Errorf("its device implements neither %s nor device.Writer", missing[0])
	}
	return missing, nil
}
