package media

import (
	"context"
	"encoding/binary"
	"math"
)

// filter is a resampling kernel that is zero beyond its radius.
type filter struct {
	radius float64
	at     func(distance float64) float64
}

// filterOf returns the filter that has a number in Pillow, as a processor's file gives it.
func filterOf(resample int) (filter, bool) {
	f, ok := map[int]filter{1: {3, lanczos}, 2: {1, triangle}, 3: {2, cubic}}[resample]
	return f, ok
}

func triangle(x float64) float64 { return 1 - x }

func cubic(x float64) float64 {
	if x < 1 {
		return (1.5*x-2.5)*x*x + 1
	}
	return ((-0.5*x+2.5)*x-4)*x + 2
}

func lanczos(x float64) float64 {
	if x == 0 {
		return 1
	}
	x *= math.Pi
	return math.Sin(x) / x * (math.Sin(x/3) / (x / 3))
}

// taps is a resize along one axis, in fixed point. Output i is the sum of weights[i]
// times the inputs from first[i] on, shifted right.
type taps struct {
	first   []int
	weights [][]int64
	shift   uint
}

// newTaps rounds the weights as PyTorch does for bytes: to the most bits of fraction
// that leave the largest of them within 16 bits.
func newTaps(f filter, in, out int) *taps {
	scale := float64(in) / float64(out)
	stretch := max(scale, 1) // Shrinking widens the filter, against aliasing.
	t := &taps{first: make([]int, out), weights: make([][]int64, out)}
	exact, largest := make([][]float64, out), 0.0
	for i := range out {
		// The conversions forbid fused multiplications, which would move a window's edge.
		centre, reach := float64(scale*(float64(i)+0.5)), float64(f.radius*stretch)
		t.first[i] = max(int(centre-reach+0.5), 0)
		exact[i] = make([]float64, min(int(centre+reach+0.5), in)-t.first[i])
		sum := 0.0
		for j := range exact[i] {
			if distance := math.Abs((float64(t.first[i]+j) - centre + 0.5) * (1 / stretch)); distance < f.radius {
				exact[i][j] = f.at(distance)
				sum += exact[i][j]
			}
		}
		for j := range exact[i] {
			exact[i][j] /= sum
			largest = max(largest, exact[i][j])
		}
	}
	for t.shift < 22 && math.Round(math.Ldexp(largest, int(t.shift)+1)) < 1<<15 {
		t.shift++
	}
	for i, weights := range exact {
		t.weights[i] = make([]int64, len(weights))
		for j, w := range weights {
			t.weights[i][j] = int64(math.Round(math.Ldexp(w, int(t.shift))))
		}
	}
	return t
}

// A sum fits in 32 bits, so both passes keep two of them in an int64, and one
// multiplication serves both.
const lanes = 1<<32 | 1

// half returns the two sums' starting value, which makes the shift round.
func (t *taps) half() int64 { return lanes << (t.shift - 1) }

// split returns the bytes that two sums give. A negative low sum has borrowed from the high one.
func split(sums int64, shift uint) (low, high byte) {
	return clamp(int32(sums) >> (shift & 31)), clamp(int32((sums+1<<31)>>32) >> (shift & 31))
}

// resize gives the bytes of torchvision's antialiased resize: across and then down,
// with bytes in between. It returns r itself if that has the size.
func (r *raster) resize(ctx context.Context, f filter, to size) (*raster, error) {
	if to.width != r.width {
		r = r.resizeAcross(ctx, newTaps(f, r.width, to.width))
	}
	if to.height != r.height {
		r = r.resizeDown(ctx, newTaps(f, r.height, to.height))
	}
	return r, ctx.Err()
}

// resizeAcross takes two rows at a time. It stops early if ctx ends.
func (r *raster) resizeAcross(ctx context.Context, t *taps) *raster {
	out, pairs := newRaster(size{len(t.first), r.height}), make([][3]int64, r.width)
	for y := 0; y < r.height && ctx.Err() == nil; y += 2 {
		next := min(y+1, r.height-1)
		upper, lower := r.row(y), r.row(next)
		for x := range pairs {
			a, b := (*[3]byte)(upper[3*x:]), (*[3]byte)(lower[3*x:])
			pairs[x] = [3]int64{int64(a[0]) | int64(b[0])<<32, int64(a[1]) | int64(b[1])<<32, int64(a[2]) | int64(b[2])<<32}
		}
		t.across(out.row(y), out.row(next), pairs)
	}
	return out
}

func (t *taps) across(upper, lower []byte, pairs [][3]int64) {
	half, shift := t.half(), t.shift
	for x, weights := range t.weights {
		red, green, blue := half, half, half
		window := pairs[t.first[x]:][:len(weights)]
		for i, w := range weights {
			p := &window[i]
			red, green, blue = red+w*p[0], green+w*p[1], blue+w*p[2]
		}
		a, b := (*[3]byte)(upper[3*x:]), (*[3]byte)(lower[3*x:])
		a[0], b[0] = split(red, shift)
		a[1], b[1] = split(green, shift)
		a[2], b[2] = split(blue, shift)
	}
}

// resizeDown stops early if ctx ends.
func (r *raster) resizeDown(ctx context.Context, t *taps) *raster {
	out := newRaster(size{r.width, len(t.first)})
	for y := 0; y < out.height && ctx.Err() == nil; y++ {
		t.down(out.row(y), r.rgb[3*r.width*t.first[y]:], t.weights[y])
	}
	return out
}

// down makes one row from those that begin rows, eight bytes at a time.
func (t *taps) down(row, rows []byte, weights []int64) {
	const mask = 0xff * lanes
	half, shift, x := t.half(), t.shift, 0
	for ; x+8 <= len(row); x += 8 {
		a, b, c, d, at := half, half, half, half, x
		for _, w := range weights {
			v := int64(binary.LittleEndian.Uint64(rows[at : at+8]))
			a, b, c, d, at = a+w*(v&mask), b+w*(v>>8&mask), c+w*(v>>16&mask), d+w*(v>>24&mask), at+len(row)
		}
		to := (*[8]byte)(row[x:])
		to[0], to[4] = split(a, shift)
		to[1], to[5] = split(b, shift)
		to[2], to[6] = split(c, shift)
		to[3], to[7] = split(d, shift)
	}
	for ; x < len(row); x++ {
		sum := half
		for i, w := range weights {
			sum += w * int64(rows[x+i*len(row)])
		}
		row[x], _ = split(sum, shift)
	}
}
