package portable

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// GELU implements [device.Encoder].
func (f *Fallback) GELU(out, x device.Tensor, approximate bool) {
	values := f.read(&f.x, x)
	for i, v := range values {
		if approximate {
			values[i] = tanhGELU(v)
		} else {
			values[i] = float32(float64(v) / 2 * math.Erfc(-float64(v)/math.Sqrt2))
		}
	}
	f.dev.Write(out, values)
}

func tanhGELU(v float32) float32 {
	x := float64(v)
	return float32(x / 2 * (1 + math.Tanh(math.Sqrt(2/math.Pi)*(x+0.044715*x*x*x))))
}

// NewBidirectional implements [device.Encoder].
func (*Fallback) NewBidirectional(spec device.BidirectionalSpec) (device.Bidirectional, error) {
	return spec, nil
}

// AttendBidirectional implements [device.Encoder].
func (f *Fallback) AttendBidirectional(out, q, k, v device.Tensor, a device.Bidirectional, ends []int32) {
	spec, size := a.(device.BidirectionalSpec), a.(device.BidirectionalSpec).HeadSize
	// Each result takes the place of its query.
	queries, keys, values := f.read(&f.out, q), f.read(&f.x, k), f.read(&f.y, v)
	first, sums := 0, make([]float64, size)
	for _, end := range ends {
		scores := make([]float64, int(end)-first)
		for at := first * q.Cols; at < int(end)*q.Cols; at += size {
			query, head := queries[at:][:size], first*q.Cols+at%q.Cols
			for i := range scores {
				scores[i] = dot(query, keys[head+i*q.Cols:]) * float64(spec.Scale)
			}
			highest, total := slices.Max(scores), 0.0
			clear(sums)
			for i, score := range scores {
				weight := math.Exp(score - highest)
				total += weight
				for j, value := range values[head+i*q.Cols:][:size] {
					sums[j] += weight * float64(value)
				}
			}
			for j, sum := range sums {
				query[j] = float32(sum / total)
			}
		}
		first = int(end)
	}
	f.dev.Write(out, queries)
}

// dot multiplies a by as many elements of b.
func dot(a, b []float32) (sum float64) {
	for i, x := range a {
		sum += float64(x) * float64(b[i])
	}
	return sum
}
