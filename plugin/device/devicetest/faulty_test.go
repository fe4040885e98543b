package devicetest_test

import (
	"math"
	"slices"

	"github.com/belay-engine/belay/internal/testing/plain"
	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/plugin/device/portable"
)

// faulty has every optional operator, and the fault that it is named for.
type faulty struct {
	plain.Device
	*portable.Fallback
	fault string

	// These are what the faults of attention and of LoRA remember.
	ends     []int32
	parts    map[int][]device.LowRankPart
	captured bool
}

func newFaulty(fault string) *faulty {
	return &faulty{Fallback: portable.New(plain.Device{}), fault: fault, parts: map[int][]device.LowRankPart{}}
}

func (f *faulty) Gather(out, x, rows device.Tensor) {
	if f.fault == "offset ignored" {
		x.Offset = 0
	}
	f.Device.Gather(out, x, rows)
}

func (f *faulty) NewLinear(spec device.LinearSpec) (device.Linear, error) {
	if f.fault == "bias dropped" {
		spec.Parts[len(spec.Parts)-1].Bias = device.Array{}
	}
	spec.Parts = slices.Clone(spec.Parts)
	for i, p := range spec.Parts {
		spec.Parts[i] = f.dequantized(p)
	}
	return f.Device.NewLinear(spec)
}

func (*faulty) TakesQuantized(spec device.LinearSpec) bool { return spec.Parts[0].Quantized.Bits != 3 }
func (*faulty) TakesQuantizedExperts(device.Expert) bool   { return true }

func (f *faulty) dequantized(p device.LinearPart) device.LinearPart {
	if p.Quantized == nil {
		return p
	}
	q, read := *p.Quantized, p.Quantized.ReadRow
	q.ReadRow = func(row int, codes []int8, scales, offsets []float32) {
		read(row, codes, scales, offsets)
		for g := range scales {
			switch {
			case f.fault == "offsets dropped", f.fault == "offset lost without a scale" && scales[g] == 0:
				offsets[g] = 0
			case f.fault == "one scale for a row":
				scales[g] = scales[0]
			case f.fault == "codes swapped in pairs":
				codes[2*g], codes[2*g+1] = codes[2*g+1], codes[2*g]
			}
		}
	}
	p.Weight, p.Quantized = q.Dequantize(plugin.Float32), nil
	return p
}

func (f *faulty) NewInt8Linear(spec device.LinearSpec) (device.Linear, error) {
	if f.fault == "zero point dropped" {
		spec.Parts[0].Int8.Input.ZeroPoint = 0
	}
	return f.Device.NewInt8Linear(spec)
}

func (f *faulty) RMSNorm(out, x, weight device.Tensor, eps float32) {
	if f.fault == "epsilon dropped" {
		eps = 0
	}
	f.Device.RMSNorm(out, x, weight, eps)
}

func (f *faulty) RoPE(qOut, kOut, q, k, positions, table device.Tensor) {
	f.Device.RoPE(qOut, kOut, q, k, positions, table)
	if f.fault == "queries taken for keys" {
		copy(plain.Values(kOut), plain.Values(qOut))
	}
}

func (f *faulty) SwiGLU(out, x device.Tensor) {
	f.Device.SwiGLU(out, x)
	if f.fault == "NaN" {
		plain.Values(out)[7] = float32(math.NaN())
	}
}

func (f *faulty) Write(t device.Tensor, values []float32) {
	if f.fault == "write runs past its rows" {
		clear(plain.Values(t)[:cap(plain.Values(t))])
	}
	if f.fault == "write rounded to 64 bytes" {
		t.Offset &^= 15
	}
	f.Device.Write(t, values)
}

func (f *faulty) Combine(out, x, y device.Tensor, a, b float32) {
	if f.fault == "factors swapped" {
		a, b = b, a
	}
	f.Fallback.Combine(out, x, y, a, b)
}

func (f *faulty) SigmoidGate(out, x, gate device.Tensor) {
	if f.fault == "first gate for all rows" && gate.Cols == 1 {
		gate = plain.Tensor(1, slices.Repeat(plain.Row(gate, 0), gate.Rows)...)
	}
	f.Fallback.SigmoidGate(out, x, gate)
}

func (f *faulty) SliceColumns(out, x device.Tensor, first int) {
	if f.fault == "slice from column 0" {
		first = 0
	}
	f.Fallback.SliceColumns(out, x, first)
}

func (f *faulty) GeGLU(out, x device.Tensor) {
	if f.Fallback.GeGLU(out, x); f.fault == "SiLU for GELU" {
		f.SwiGLU(out, x)
	}
}

func (f *faulty) SiLUGate(out, x, gate device.Tensor) {
	if f.Fallback.SiLUGate(out, x, gate); f.fault == "sigmoid for SiLU" {
		f.SigmoidGate(out, x, gate)
	}
}

func (f *faulty) LayerNorm(out, x, weight, bias device.Tensor, eps float32) {
	if f.Fallback.LayerNorm(out, x, weight, bias, eps); f.fault == "mean kept" {
		f.RMSNorm(out, x, weight, eps)
		for i := range plain.Values(out) {
			plain.Values(out)[i] += plain.Values(bias)[i%out.Cols]
		}
	}
}

func (f *faulty) GELU(out, x device.Tensor, approximate bool) {
	f.Fallback.GELU(out, x, f.fault == "always the tanh form" || approximate && f.fault != "never the tanh form")
}

func (f *faulty) NewBidirectional(spec device.BidirectionalSpec) (device.Bidirectional, error) {
	switch f.fault {
	case "plain average":
		spec.Scale = 0
	case "scale of the padded head":
		spec.Scale = float32(1 / math.Sqrt(float64(spec.HeadSize)))
	}
	return f.Fallback.NewBidirectional(spec)
}

func (f *faulty) AttendBidirectional(out, q, k, v device.Tensor, a device.Bidirectional, ends []int32) {
	switch {
	case f.fault == "sequences leak":
		ends = ends[len(ends)-1:]
	case f.fault == "first ends kept" && f.ends != nil:
		ends = append(f.ends, int32(q.Rows))
	}
	f.ends = slices.Clone(ends)
	f.Fallback.AttendBidirectional(out, q, k, v, a, ends)
	// The last call to write a row is the one that ends with it.
	for n := q.Rows - 1; n > 0 && f.fault == "causal mask" && len(ends) == 1; n-- {
		f.Fallback.AttendBidirectional(out.Slice(0, n), q.Slice(0, n), k.Slice(0, n), v.Slice(0, n), a, []int32{int32(n)})
	}
}

func (f *faulty) SetLowRank(w device.LowRank, slot int, parts []device.LowRankPart) error {
	parts = slices.Clone(parts)
	for i := range parts {
		switch {
		case f.fault == "adapter's scale ignored":
			parts[i].Scale = 1
		case f.fault == "first part's scale for all":
			parts[i].Scale = parts[0].Scale
		case f.fault == "absent part left as it was" && parts[i].A.Rows == 0 && f.parts[slot] != nil:
			parts[i] = f.parts[slot][i]
		}
	}
	f.parts[slot] = parts
	return f.Fallback.SetLowRank(w, slot, parts)
}

func (f *faulty) ChooseSlots(slots []int32) {
	if f.fault == "stale choice without adapters" && slices.Max(slots) == device.NoSlot || f.fault == "slots frozen in a graph" && f.captured {
		return
	}
	for i := range slots {
		switch f.fault {
		case "first token's slot for all":
			slots[i] = slots[0]
		case "no slot taken for slot 0":
			slots[i] = max(slots[i], 0)
		}
	}
	f.Fallback.ChooseSlots(slots)
}

func (f *faulty) AddLowRank(out []device.Tensor, x device.Tensor, w device.LowRank) {
	if f.Fallback.AddLowRank(out, x, w); f.fault == "other slots multiplied by 0" {
		var low float32
		for i, a := range f.parts[0][0].A.Slice(0, 1).Float32s() {
			low += a * plain.Values(x)[i]
		}
		plain.Values(out[0])[0] += 0 * low
	}
}

func (f *faulty) NewExperts(spec device.ExpertsSpec) (device.Experts, error) {
	read := spec.Expert
	spec.Expert = func(i int) (device.Expert, error) {
		if f.fault == "last of equals" {
			i = spec.Count - 1 - i
		}
		e, err := read(i)
		e = device.Expert{Gate: f.dequantized(e.Gate), Up: f.dequantized(e.Up), Down: f.dequantized(e.Down)}
		switch w := e.Up.Int8; {
		case f.fault == "down's bias dropped":
			e.Down.Bias = device.Array{}
		case f.fault == "gate's scales for up" && w != nil:
			w.Scales = e.Gate.Int8.Scales
		case f.fault == "4 bits without a sign" && w != nil && w.Bits == 4:
			for j := range w.Data {
				w.Data[j] &= 0xf
			}
		}
		return e, err
	}
	switch f.fault {
	case "last of equals": // The router is mirrored, as the experts are.
		rows := slices.Collect(slices.Chunk(spec.Router.Data, 4*spec.HiddenSize))
		slices.Reverse(rows)
		spec.Router.Data = slices.Concat(rows...)
	case "always normalized":
		spec.Routing.Normalize = true
	case "never normalized":
		spec.Routing.Normalize = false
	case "correction bias dropped":
		spec.CorrectionBias = device.Array{}
	case "router's bias dropped":
		clear(spec.RouterBias.Data)
	case "no limit":
		spec.Clipping.Limit *= 100
	case "groups ignored", "softmax groups ignored":
		spec.Routing.TopGroups = spec.Routing.Groups
	case "scale ignored":
		spec.Routing.Scale = 1
	case "first expert ignored":
		spec.First = 0
	}
	return f.Fallback.NewExperts(spec)
}

func (f *faulty) Experts(out, x device.Tensor, e device.Experts) {
	before := slices.Clone(plain.Values(out))
	f.Fallback.Experts(out, x, e)
	for i, v := range plain.Values(out) {
		// Fresh memory is often zero, so only an earlier result may show.
		if f.fault == "foreign tokens not zeroed" && v == 0 && !math.IsNaN(float64(before[i])) {
			plain.Values(out)[i] = before[i]
		}
	}
}

// Select lists only the best token.
func (f *faulty) Select(logits device.Tensor, wants []device.Want) ([]device.Selection, error) {
	row, temperature, best, sum := plain.Values(logits), wants[0].Temperature, 0, 0.0
	if temperature == 0 || f.fault == "temperature ignored" {
		temperature = 1
	}
	for i, logit := range row {
		if logit > row[best] || logit == row[best] && f.fault == "last token of equals" {
			best = i
		}
		sum += math.Exp(float64(logit / temperature))
	}
	return []device.Selection{{Tokens: []int32{int32(best)}, Logits: row[best : best+1], LogSum: float32(math.Log(sum))}}, nil
}
