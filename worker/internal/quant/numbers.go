package quant

import (
	"fmt"
	"math"

	"github.com/belay-engine/belay/worker/internal/checkpoint"
)

// rule is what each of a quantizer's parameters must be.
type rule struct {
	holds func(float64) bool
	text  string
}

// check refuses a value of the named tensor that breaks the rule.
func (r rule) check(t checkpoint.Tensor, name string, v float64) error {
	if !r.holds(v) {
		return fmt.Errorf("%s: tensor %q holds %v, but each value must be %s", t.Path(), name, v, r.text)
	}
	return nil
}

func integerIn(least, most float64) rule {
	return rule{
		func(v float64) bool { return v == math.Trunc(v) && v >= least && v <= most },
		fmt.Sprintf("a whole number from %.0f to %.0f", least, most),
	}
}

func scaleFrom(least float64) rule {
	return rule{func(v float64) bool { return v >= least && v <= math.MaxFloat32 }, fmt.Sprintf("finite, and at least %g", least)}
}

// numbers takes n of a quantizer's parameters.
func numbers[T float32 | int32 | int8](weights *checkpoint.Weights, name string, n int, r rule) ([]T, error) {
	t, err := weights.Take(name)
	if err != nil {
		return nil, err
	}
	values, err := t.Numbers(n)
	if err != nil {
		return nil, err
	}
	converted := make([]T, n)
	for i, v := range values {
		if err := r.check(t, name, v); err != nil {
			return nil, err
		}
		converted[i] = T(v)
	}
	return converted, nil
}
