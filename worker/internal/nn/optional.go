package nn

import (
	"fmt"
	"reflect"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// Optional names an optional interface of package device.
type Optional string

// The optional interfaces that a model can need.
const (
	Elementwise Optional = "device.Elementwise"
	Activations Optional = "device.Activations"
	MoE         Optional = "device.MoE"
)

func optionalOperators(nodes []node) []Optional {
	var needed []Optional
	for _, n := range nodes {
		switch n.op.(type) {
		case add, scale, sigmoidGate, sliceColumns:
			needed = append(needed, Elementwise)
		case geGLU, siluGate, *layerNorm:
			needed = append(needed, Activations)
		case *experts:
			needed = append(needed, MoE)
		}
	}
	slices.Sort(needed)
	return slices.Compact(needed)
}

// Fallbacks returns those of the needed interfaces that a device of that type lacks,
// and that package portable will stand in for. If that cannot be done, the error says why.
func Fallbacks(dev reflect.Type, needed []Optional) ([]Optional, error) {
	interfaces := map[Optional]reflect.Type{
		Elementwise: reflect.TypeFor[device.Elementwise](), Activations: reflect.TypeFor[device.Activations](), MoE: reflect.TypeFor[device.MoE](),
	}
	missing := slices.DeleteFunc(slices.Clone(needed), func(o Optional) bool { return dev.Implements(interfaces[o]) })
	if len(missing) > 0 && !dev.Implements(reflect.TypeFor[device.Writer]()) {
		return nil, fmt.Errorf("its device implements neither %s nor device.Writer", missing[0])
	}
	return missing, nil
}

// operators is a device, with each optional interface that a list may call. One
// that the device lacks is the fallback, or else nil.
type operators struct {
	dev         device.Device
	rank        device.Rank
	w8a8        device.W8A8
	elementwise device.Elementwise
	activations device.Activations
	moe         device.MoE
	fallback    *portable.Fallback
}

func newOperators(dev device.Device) operators {
	o := operators{dev: dev}
	if writer, ok := dev.(portable.Device); ok {
		o.fallback = portable.New(writer)
		o.elementwise, o.activations, o.moe = o.fallback, o.fallback, o.fallback
	}
	preferDevice(&o.rank, dev)
	preferDevice(&o.w8a8, dev)
	preferDevice(&o.elementwise, dev)
	preferDevice(&o.activations, dev)
	preferDevice(&o.moe, dev)
	return o
}

func preferDevice[T any](ops *T, dev device.Device) {
	if own, ok := dev.(T); ok {
		*ops = own
	}
}
