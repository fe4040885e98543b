package plain

import (
	"math"

	"github.com/belay-engine/belay/plugin/device"
)

// RMSNorm implements [device.Operators].
func (Device) RMSNorm(out, x, weight device.Tensor, eps float32) {
	for i := range x.Rows {
		mean, result := eps, Row(out, i)
		for _, v := range Row(x, i) {
			mean += v * v / float32(x.Cols)
		}
		for j, v := range Row(x, i) {
			result[j] = v * Values(weight)[j] / float32(math.Sqrt(float64(mean)))
		}
	}
}

// AddRMSNorm implements [device.Operators].
func (d Device) AddRMSNorm(out, sum, x, residual, weight device.Tensor, eps float32) {
	for j := range sum.Len() {
		Values(sum)[j] = Values(x)[j] + Values(residual)[j]
	}
	d.RMSNorm(out, sum, weight, eps)
}

// RoPE implements [device.Operators].
func (Device) RoPE(qOut, kOut, q, k, positions, table device.Tensor) {
	half := table.Cols / 2
	for i, position := range Values(positions) {
		angles := Row(table, int(position))
		for _, pair := range [][2][]float32{{Row(qOut, i), Row(q, i)}, {Row(kOut, i), Row(k, i)}} {
			for j, v := range pair[1] {
				if n := j % table.Cols; n < half {
					pair[0][j] = v*angles[n] - pair[1][j+half]*angles[n+half]
				} else {
					pair[0][j] = v*angles[n-half] + pair[1][j-half]*angles[n]
				}
			}
		}
	}
}

// SwiGLU implements [device.Operators].
func (Device) SwiGLU(out, x device.Tensor) {
	for i := range x.Rows {
		input, result := Row(x, i), Row(out, i)
		for j, up := range input[out.Cols:] {
			gate := float64(input[j])
			result[j] = up * float32(gate/(1+math.Exp(-gate)))
		}
	}
}

// Gather implements [device.Operators].
func (Device) Gather(out, x, rows device.Tensor) {
	for i, row := range Values(rows) {
		copy(Row(out, i), Row(x, int(row)))
	}
}

// AddBias implements [device.W8A8].
func (Device) AddBias(x, bias device.Tensor) {
	for j := range x.Len() {
		Values(x)[j] += Values(bias)[j%x.Cols]
	}
}
