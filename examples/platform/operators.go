package main

import (
	"math"

	"github.com/belay-engine/belay/plugin/device"
)

func (*dev) Embed(out device.Tensor, table device.Linear, tokens device.Tensor) {
	for i, token := range indices(tokens) {
		copy(row(out, i), table.(linear).weight[int(token)*out.Cols:])
	}
}

func (*dev) Linear(out []device.Tensor, x device.Tensor, w device.Linear) {
	l := w.(linear)
	for i := range x.Rows {
		input, n := row(x, i), 0
		for _, part := range out {
			result := row(part, i)
			for j := range result {
				result[j] = dot(input, l.weight[n*x.Cols:]) + l.bias[n]
				n++
			}
		}
	}
}

func dot(x, y []float32) (sum float32) {
	for j, v := range x {
		sum += v * y[j]
	}
	return sum
}

func (*dev) RMSNorm(out, x, weight device.Tensor, eps float32) {
	for i := range x.Rows {
		input, result := row(x, i), row(out, i)
		rms := float32(math.Sqrt(float64(dot(input, input)/float32(x.Cols) + eps)))
		for j, w := range values(weight) {
			result[j] = input[j] / rms * w
		}
	}
}

func (d *dev) AddRMSNorm(out, sum, x, residual, weight device.Tensor, eps float32) {
	result, addend := values(sum), values(residual)
	for j, v := range values(x) {
		result[j] = v + addend[j]
	}
	d.RMSNorm(out, sum, weight, eps)
}

func (*dev) RoPE(qOut, kOut, q, k, positions, table device.Tensor) {
	for i, position := range indices(positions) {
		angles := row(table, int(position))
		rotate(row(qOut, i), row(q, i), angles)
		rotate(row(kOut, i), row(k, i), angles)
	}
}

func rotate(out, heads, angles []float32) {
	half := len(angles) / 2
	for head := 0; head < len(heads); head += len(angles) {
		for j := range half {
			a, b, cos, sin := heads[head+j], heads[head+half+j], angles[j], angles[half+j]
			out[head+j], out[head+half+j] = a*cos-b*sin, b*cos+a*sin
		}
	}
}

func (*dev) SwiGLU(out, x device.Tensor) {
	for i := range x.Rows {
		input, result := row(x, i), row(out, i)
		for j, gate := range input[:out.Cols] {
			result[j] = gate / (1 + float32(math.Exp(float64(-gate)))) * input[out.Cols+j]
		}
	}
}

func (*dev) Gather(out, x, rows device.Tensor) {
	for i, from := range indices(rows) {
		copy(row(out, i), row(x, int(from)))
	}
}
