package kernel

import (
	"encoding/binary"
	"math"
	"runtime"

	"github.com/belay-engine/belay/cpu/internal/arena"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// generic is the pure-Go twin of every assembly kernel.
type generic struct{}

func (generic) Name() string { return "generic" }

func (generic) MatMul(out, x Matrix, w Panels, bias []float32, from, to int) {
	for panel := from; panel < to; panel++ {
		sums := out.Columns(panel*PanelCols, (panel+1)*PanelCols)
		for i := range x.Rows {
			if bias == nil {
				clear(sums.Row(i))
			} else {
				copy(sums.Row(i), bias[panel*PanelCols:])
			}
		}
		switch data := w.Slice(panel, panel+1).Data; {
		case w.coded():
			w.Coding.accumulate(sums, x, data, w.K)
		case w.Quantized():
			accumulateQuantized(sums, x, w.Quantization, data)
		default:
			accumulate(sums, x, w.DType, data)
		}
	}
}

func (generic) PanelsAtOnce(int) int { return 1 }

func (generic) Prefers() Quantization { return Unquantized }

func (generic) Scores(out, q Matrix, keys Pages) {
	for i := range out.Rows {
		clear(out.Row(i))
	}
	for col := 0; col < out.Cols; col += PanelCols {
		accumulate(out.Columns(col, col+PanelCols), q, keys.DType, keys.Data[keys.Offsets[col/PanelCols]:])
	}
}

func (generic) Values(out, weights Matrix, values Pages) {
	for col := 0; col < out.Cols; col += PanelCols {
		for k := 0; k < weights.Cols; k += PanelCols {
			panel := values.from(col).Data[values.Offsets[k/PanelCols]:]
			accumulate(out.Columns(col, col+PanelCols), weights.Columns(k, min(k+PanelCols, weights.Cols)), values.DType, panel)
		}
	}
}

// accumulate adds x times one panel to out. It widens a stretch of the panel
// once for all rows.
func accumulate(out, x Matrix, dtype plugin.DType, panel []byte) {
	const stretch = 32
	var wide [stretch * PanelCols]float32
	for from := 0; from < x.Cols; from += stretch {
		n := min(stretch, x.Cols-from)
		device.Decode(wide[:n*PanelCols], dtype, panel[from*PanelCols*dtype.Size():])
		for i := range x.Rows {
			sums, factors := out.Row(i), x.Row(i)[from:from+n]
			for j := 0; j < PanelCols; j += 4 {
				l0, l1, l2, l3 := lane(dtype, j), lane(dtype, j+1), lane(dtype, j+2), lane(dtype, j+3)
				s0, s1, s2, s3 := sums[j], sums[j+1], sums[j+2], sums[j+3]
				for k, f := range factors {
					w := (*[PanelCols]float32)(wide[k*PanelCols:])
					s0, s1, s2, s3 = s0+f*w[l0&15], s1+f*w[l1&15], s2+f*w[l2&15], s3+f*w[l3&15]
				}
				sums[j], sums[j+1], sums[j+2], sums[j+3] = s0, s1, s2, s3
			}
		}
	}
}

func (generic) Attend(q Queries, span Span, scratch []float32) {
	keys, values := span.Keys, span.Values
	for i, before := range q.Peaks {
		column, scores := i/PanelCols*PanelCols*keys.Cols+i%PanelCols, scratch[:keys.Rows]
		for j := range scores {
			var score float32
			for k, v := range keys.Row(j) {
				score += v * q.Panels[column+k*PanelCols]
			}
			scores[j], q.Peaks[i] = score, max(q.Peaks[i], score)
		}
		factor := float32(math.Exp(float64(before - q.Peaks[i])))
		q.Totals[i] *= factor
		for k := range keys.Cols {
			q.Sums[column+k*PanelCols] *= factor
		}
		for j, score := range scores {
			weight := float32(math.Exp(float64(score - q.Peaks[i])))
			q.Totals[i] += weight
			for k, v := range values.Row(j) {
				q.Sums[column+k*PanelCols] += v * weight
			}
		}
		for k := 0; span.Last && k < keys.Cols; k++ {
			q.Sums[column+k*PanelCols] /= q.Totals[i]
		}
	}
}

func (generic) Transpose(dst Panels, data []byte, offsets *[PanelCols]int) {
	if dst.DType == plugin.Float32 {
		transposeAs[uint32](dst, data, offsets)
	} else {
		transposeAs[uint16](dst, data, offsets)
	}
}

func transposeAs[T uint16 | uint32](dst Panels, data []byte, offsets *[PanelCols]int) {
	panel := arena.View[T](dst.Data)
	for j, offset := range offsets {
		for k, v := range arena.View[T](data[offset:])[:dst.K] {
			panel[k*PanelCols+j] = v
		}
	}
}

func (generic) TransposeMatrix(dst, src Matrix) {
	for i := range src.Rows {
		for j, v := range src.Row(i) {
			dst.Data[j*dst.Stride+i] = v
		}
	}
}

func (generic) DeltaRule(out Matrix, dst, src Panels, in DeltaTokens) {
	rowBytes := PanelCols * src.DType.Size()
	for col := 0; col < out.Cols; col += PanelCols {
		from, to := src.Data[col/PanelCols*src.PanelBytes():], dst.Data[col/PanelCols*src.PanelBytes():]
		for t := range out.Rows {
			var write, row [PanelCols]float32
			sums, decay, beta := out.Row(t)[col:][:PanelCols], in.Gates.Row(t)[0], in.Gates.Row(t)[1]
			clear(sums)
			accumulate(Matrix{Data: sums, Rows: 1, Cols: PanelCols}, in.Key.Slice(t, t+1), src.DType, from)
			for j, recalled := range sums {
				write[j], sums[j] = beta*(in.Value.Row(t)[col+j]-decay*recalled), 0
			}
			for i, k := range in.Key.Row(t) {
				device.Decode(row[:], src.DType, from[i*rowBytes:])
				for j := range sums {
					s := &row[lane(src.DType, j)]
					*s = decay**s + k*write[j]
					sums[j] += in.Query.Row(t)[i] * *s
				}
				narrow(to[i*rowBytes:], src.DType, row[:])
			}
			from = to
		}
	}
}

// narrow encodes x, and saturates it for float16.
func narrow(out []byte, dtype plugin.DType, x []float32) {
	if dtype == plugin.Float16 {
		generic{}.ToFloat16(out, x)
	} else {
		device.Encode(out, dtype, x)
	}
}

func (generic) Softmax(x []float32) (peak, sum float32) {
	peak = x[0]
	for _, v := range x {
		peak = max(peak, v)
	}
	for i, v := range x {
		x[i] = float32(math.Exp(float64(v - peak)))
		sum += x[i]
	}
	return peak, sum
}

func (generic) Scale(out, x []float32, a float32) {
	for i, v := range x {
		out[i] = a * v
	}
}

func (generic) Blend(out, x, y []float32, a float32) {
	for i, v := range x {
		out[i] = v + a*y[i]
	}
}

func (generic) MulAdd(sums, x, y []float32) {
	for i, v := range x {
		sums[i] += v * y[i]
	}
}

func (generic) AddReLU(sums, x []float32, a float32) {
	for i, v := range x {
		sums[i] += a * max(v, 0)
	}
}

func (generic) RMSNorm(out, x, weight []float32, eps float32) {
	var squares float64
	for _, v := range x {
		squares += float64(v) * float64(v)
	}
	factor := float32(1 / math.Sqrt(squares/float64(len(x))+float64(eps)))
	for i, v := range x {
		out[i] = v * factor * weight[i]
	}
}

func (g generic) LayerNorm(out, x, weight, bias []float32, eps float32) {
	var sum float64
	for _, v := range x {
		sum += float64(v)
	}
	mean := sum / float64(len(x))
	for i, v := range x {
		out[i] = float32(float64(v) - mean)
	}
	g.RMSNorm(out, out[:len(x)], weight, eps)
	g.Blend(out, out[:len(x)], bias, 1)
}

func (generic) Rotate(out, x, table []float32) {
	half := len(x) / 2
	for i := range half {
		a, b, cos, sin := x[i], x[half+i], table[i], table[half+i]
		out[i], out[half+i] = a*cos-b*sin, b*cos+a*sin
	}
}

func (generic) SwiGLU(out, gate, up []float32) {
	for i, g := range gate {
		out[i] = g / (1 + float32(math.Exp(float64(-g)))) * up[i]
	}
}

func (generic) GLU(out, gate, up []float32, a Activation) {
	for i, g := range gate {
		g = min(g, a.Limit)
		logit := (a.Cubic*g*g + a.Linear) * g
		out[i] = g / (1 + float32(math.Exp(float64(-logit)))) * (min(max(up[i], -a.Limit), a.Limit) + a.Shift)
	}
}

func (generic) GELU(out, x []float32, approximate bool) {
	for i, v := range x {
		if v := float64(v); approximate {
			out[i] = float32(v / (1 + math.Exp(-(TanhLinear+TanhCubic*v*v)*v)))
		} else {
			out[i] = float32(v / 2 * math.Erfc(-v/math.Sqrt2))
		}
	}
}

func (generic) SigmoidGate(out, gate, x []float32) {
	for i, g := range gate {
		out[i] = x[i] / (1 + float32(math.Exp(float64(-g))))
	}
}

func (generic) ToFloat16(out []byte, x []float32) {
	const largest = 65504
	for i, v := range x {
		device.Encode(out[2*i:], plugin.Float16, []float32{min(max(v, -largest), largest)})
	}
}

func (generic) Scan(data []byte, _, _ int) bool {
	le := binary.LittleEndian
	var seen uint64
	for ; len(data) >= 32; data = data[32:] {
		seen |= le.Uint64(data) | le.Uint64(data[8:]) | le.Uint64(data[16:]) | le.Uint64(data[24:])
	}
	return seen != 0
}

func (generic) Burn(rounds int) int {
	var a, b, c, d, e, f, g, h float32 = 1, 2, 3, 4, 5, 6, 7, 8
	for range rounds {
		a, b, c, d = a*0.75+1, b*0.75+1, c*0.75+1, d*0.75+1
		e, f, g, h = e*0.75+1, f*0.75+1, g*0.75+1, h*0.75+1
	}
	runtime.KeepAlive(a + b + c + d + e + f + g + h)
	return rounds * 8 * 2
}
