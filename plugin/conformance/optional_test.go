package conformance_test

import (
	"errors"
	"math"
	"slices"
	"strings"
	"sync"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
	"github.com/belay-engine/belay/worker"
)

// full is [plain] with the optional operators, quantization and a second device.
type full struct {
	*plain
	*portable.Fallback
	*links
	place  device.Place
	scheme string
}

func (f *full) Describe() plugin.Description {
	d := f.plain.Describe()
	d.Devices = slices.Repeat(d.Devices, 2)
	for _, scheme := range []string{"ascend", "int8", "int2", "unsized", "stored"} {
		d.Capabilities = append(d.Capabilities, plugin.Quantizes(scheme))
	}
	return d
}

func (f *full) Configure(cfg *plugin.Config, model worker.ModelShape) ([]plugin.Change, error) {
	if cfg.Quantization == "stored" {
		return nil, errors.New("run the quantizer first")
	}
	return f.plain.Configure(cfg, model)
}

func (*full) WeightBits(scheme string) int { return map[string]int{"int8": 8, "int2": 2}[scheme] }

func (f *full) Open(cfg plugin.Config) (*full, error) { return f.OpenRank(cfg, 0) }

func (f *full) OpenRank(cfg plugin.Config, _ int) (*full, error) {
	opened := &full{plain: &plain{fault: f.fault}, links: f.links, scheme: cfg.Quantization}
	opened.Fallback = portable.New(opened)
	return opened, nil
}

func (*full) Write(t device.Tensor, values []float32) { copy(all(t), values) }

func (f *full) Combine(out, x, y device.Tensor, a, b float32) {
	if f.combine != nil {
		f.combine(&a, &b)
	}
	f.Fallback.Combine(out, x, y, a, b)
}

func (f *full) SigmoidGate(out, x, gate device.Tensor) {
	call(f.gate, &gate)
	f.Fallback.SigmoidGate(out, x, gate)
}

func (f *full) SliceColumns(out, x device.Tensor, first int) {
	call(f.slice, &first)
	f.Fallback.SliceColumns(out, x, first)
}

func (f *full) GeGLU(out, x device.Tensor) {
	if f.siluForGELU {
		f.SwiGLU(out, x)
	} else {
		f.Fallback.GeGLU(out, x)
	}
}

func (f *full) SiLUGate(out, x, gate device.Tensor) {
	if f.sigmoidForSiLU {
		f.SigmoidGate(out, x, gate)
	} else {
		f.Fallback.SiLUGate(out, x, gate)
	}
}

func (f *full) LayerNorm(out, x, weight, bias device.Tensor, eps float32) {
	call(f.normBias, bias)
	f.Fallback.LayerNorm(out, x, weight, bias, eps)
}

func (f *full) NewExperts(spec device.ExpertsSpec) (device.Experts, error) {
	call(f.experts, &spec)
	return f.Fallback.NewExperts(spec)
}

func (f *full) Experts(out, x device.Tensor, e device.Experts) {
	f.Fallback.Experts(out, x, e)
	call(f.mixed, out)
}

func (*full) TakesQuantized(device.LinearSpec) bool    { return true }
func (*full) TakesQuantizedExperts(device.Expert) bool { return true }

// dequantized multiplies out the part's weights, if they are Quantized.
func (f *full) dequantized(part device.LinearPart) device.LinearPart {
	if stored := part.Quantized; stored != nil {
		q := *stored
		q.ReadRow = func(row int, codes []int8, scales, offsets []float32) {
			if stored.ReadRow(row, codes, scales, offsets); f.grouped != nil {
				f.grouped(part.Name, codes, scales, offsets)
			}
		}
		part.Weight, part.Quantized = q.Dequantize(plugin.Float32), nil
	}
	return part
}

// NewLinear rounds the weights under the scheme int8, and pads an embedding's shard with zeros.
func (f *full) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	spec.Parts = slices.Clone(spec.Parts)
	each(spec.Parts, func(p *device.LinearPart) { *p = f.dequantized(*p) })
	layer, err := f.plain.NewLinear(spec)
	rows := layer.([][]float32)
	if f.scheme == "int8" {
		most := float32(127)
		if f.overflow != "" && strings.Contains(spec.Parts[0].Name, f.overflow) {
			most++
		}
		for _, row := range rows {
			weights := row[:len(row)-1]
			scale := max(slices.Max(weights), -slices.Min(weights)) / most
			each(weights, func(v *float32) { *v = scale * float32(int8(int(math.Round(float64(*v/scale))))) })
		}
	}
	zeros := [][]float32{make([]float32, len(rows[0]))}
	return slices.Concat(slices.Repeat(zeros, spec.Vocab.First), rows, slices.Repeat(zeros, spec.Vocab.Total)), err
}

// NewInt8Linear multiplies the weights out, and leaves the inputs unrounded.
func (f *full) NewInt8Linear(spec device.LinearSpec) (device.Linear, error) {
	var rows [][]float32
	for _, part := range spec.Parts {
		w := *part.Int8
		w.Data, w.Scales = slices.Clone(w.Data), slices.Clone(w.Scales)
		if f.stored != nil {
			f.stored(part.Name, &w)
		}
		for i, scale := range w.Scales {
			row := make([]float32, w.Cols+1)
			for j, code := range w.Data[i*w.Cols:][:w.Cols] {
				row[j] = float32(int8(code)) * scale
				if w.Input.Scale != 0 {
					row[w.Cols] += row[j] * float32(w.Input.ZeroPoint)
					row[j] /= w.Input.Scale
				}
			}
			if len(w.Offsets) > 0 {
				row[w.Cols] += float32(w.Offsets[i]) * scale
			}
			rows = append(rows, row)
		}
	}
	return rows, nil
}

func (f *full) AddBias(x, bias device.Tensor) {
	for i := range all(x) {
		all(x)[i] += all(bias)[i%x.Cols]
	}
}

// links joins two ranks.
type links struct {
	inboxes [2]chan []float32
	aborted chan struct{}
	abort   func()
}

func (l *links) NewGroup() ([]byte, error) {
	aborted := make(chan struct{})
	*l = links{[2]chan []float32{make(chan []float32, 2), make(chan []float32, 2)}, aborted, sync.OnceFunc(func() { close(aborted) })}
	return []byte{1}, nil
}

func (l *links) Abort() { l.abort() }

func (f *full) Join(_ []byte, place device.Place) error {
	if f.place = place; place.Size != len(f.inboxes) {
		return errors.New("there are two devices")
	}
	return nil
}

func (f *full) Place() device.Place { return f.place }

// exchange returns each rank's x.
func (f *full) exchange(x device.Tensor) [2]device.Tensor {
	both, other := [2]device.Tensor{x, x}, 1-f.place.Rank
	select {
	case f.inboxes[other] <- slices.Clone(all(x)):
	case <-f.aborted:
	}
	select {
	case values := <-f.inboxes[f.place.Rank]:
		both[other] = tensor(x.Cols, values)
	case <-f.aborted:
	}
	return both
}

func (f *full) AllReduce(out, x device.Tensor) {
	both := f.exchange(x)
	for i := range all(out) {
		all(out)[i] = all(both[0])[i] + all(both[1])[i]
	}
}

func (f *full) AllGather(out, x device.Tensor) {
	both := f.exchange(x)
	for i := range x.Rows {
		copy(at(out, i), slices.Concat(at(both[0], i), at(both[1], i)))
	}
}
