package conformance_test

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/attention"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker"
)

// plain is a correct platform, device and adapter in one, until its fault says
// otherwise. Every tensor holds float32s, indices included.
type plain struct{ fault }

// parts is a device that is its own adapter.
type parts interface {
	device.Device
	worker.BatchAdapter
	faults() fault
}

func (p *plain) faults() fault { return p.fault }

// registration has only ordinary attention.
func registration[D parts](platform worker.Platform[D]) worker.Registration[D] {
	return worker.Registration[D]{
		Names:    plugin.Parts{Platform: "plain", ModelRunner: "plain", AttentionBackend: "plain", BatchAdapter: "plain"},
		Platform: platform, NewAttention: newPaged[D],
		NewAdapter: func(p D, _ attention.Backend, _ worker.BatchShape) (worker.BatchAdapter, error) { return p, nil },
	}
}

func (*plain) Describe() plugin.Description {
	return plugin.Description{
		Name: "plain", Version: "test", Devices: []plugin.Device{{Name: "plain"}},
		DTypes: []plugin.DType{plugin.Float32}, Capabilities: []plugin.Capability{plugin.BatchInvariant},
	}
}

func (p *plain) Configure(cfg *plugin.Config, _ worker.ModelShape) ([]plugin.Change, error) {
	if p.configure != nil {
		p.configure(cfg)
	}
	return nil, nil
}

func (p *plain) Open(plugin.Config) (*plain, error)    { return p, nil }
func (*plain) Sync() error                             { return nil }
func (*plain) Read(t device.Tensor) ([]float32, error) { return all(t), nil }
func (*plain) Close() error                            { return nil }
func (*plain) Memory() (device.Memory, error) {
	return device.Memory{Total: 1 << 30, FreeAtOpen: 1 << 30}, nil
}

func tensor(cols int, data []float32) device.Tensor {
	return device.Tensor{Storage: data, Rows: len(data) / cols, Cols: cols, DType: plugin.Float32}
}

func all(t device.Tensor) []float32       { return t.Storage.([]float32)[t.Offset : t.Offset+t.Len()] }
func at(t device.Tensor, i int) []float32 { return all(t)[i*t.Cols : (i+1)*t.Cols] }

func (*plain) NewTensor(rows, cols int) (device.Tensor, error) {
	return tensor(cols, make([]float32, rows*cols)), nil
}

func (*plain) Upload(a device.Array) (device.Tensor, error) { return tensor(a.Cols, a.Float32s()), nil }

// NewLinear returns a row for each output: its weights, and then its bias.
func (*plain) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	var rows [][]float32
	for _, part := range spec.Parts {
		bias := append(part.Bias.Float32s(), make([]float32, part.Weight.Rows)...)
		for i := range part.Weight.Rows {
			rows = append(rows, append(part.Weight.Slice(i, i+1).Float32s(), bias[i]))
		}
	}
	return rows, nil
}

func (*plain) Embed(out device.Tensor, table device.Linear, tokens device.Tensor) {
	for i, token := range all(tokens) {
		copy(at(out, i), table.([][]float32)[int(token)])
	}
}

//go:norace
func (*plain) Linear(out []device.Tensor, x device.Tensor, w device.Linear) {
	for i := range x.Rows {
		input, rows := at(x, i), w.([][]float32)
		for _, part := range out {
			result := at(part, i)
			for n, row := range rows[:part.Cols] {
				sum := row[x.Cols]
				for j, v := range input {
					sum += v * row[j]
				}
				result[n] = sum
			}
			rows = rows[part.Cols:]
		}
	}
}

func (*plain) RMSNorm(out, x, weight device.Tensor, eps float32) {
	for i := range x.Rows {
		mean := eps
		for _, v := range at(x, i) {
			mean += v * v / float32(x.Cols)
		}
		for j, v := range at(x, i) {
			at(out, i)[j] = v * all(weight)[j] / float32(math.Sqrt(float64(mean)))
		}
	}
}

func (p *plain) AddRMSNorm(out, sum, x, residual, weight device.Tensor, eps float32) {
	for j := range sum.Len() {
		all(sum)[j] = all(x)[j] + all(residual)[j]
	}
	p.RMSNorm(out, sum, weight, eps)
}

func (*plain) RoPE(qOut, kOut, q, k, positions, table device.Tensor) {
	half := table.Cols / 2
	for i, position := range all(positions) {
		angles := at(table, int(position))
		for _, pair := range [][2][]float32{{at(qOut, i), at(q, i)}, {at(kOut, i), at(k, i)}} {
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

func (*plain) SwiGLU(out, x device.Tensor) {
	for i := range x.Rows {
		for j, up := range at(x, i)[out.Cols:] {
			gate := float64(at(x, i)[j])
			at(out, i)[j] = up * float32(gate/(1+math.Exp(-gate)))
		}
	}
}

func (*plain) Gather(out, x, rows device.Tensor) {
	for i, row := range all(rows) {
		copy(at(out, i), at(x, int(row)))
	}
}

func (p *plain) Stage(in *worker.Inputs) worker.Staged {
	column := func(ids []int32) device.Tensor {
		data := make([]float32, len(ids))
		for i, id := range ids {
			data[i] = float32(id)
		}
		return tensor(1, data)
	}
	positions := slices.Clone(in.Attention.Positions)
	if p.positions != nil {
		p.positions(&in.Attention, positions)
	}
	return worker.Staged{Tokens: column(in.Tokens), Positions: column(positions), LogitsIndices: column(in.LogitsIndices)}
}
