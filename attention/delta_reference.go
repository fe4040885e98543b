package attention

import (
	"math"
	"slices"
)

// DeltaReference is one layer of the gated delta rule in plain Go. It is slow, keeps
// its states in float64, and defines the result that a [DeltaBackend] must approximate.
type DeltaReference struct {
	spec               DeltaSpec
	conv, aLog, dtBias []float32
	blocks             map[int32]deltaState
}

type deltaState struct {
	// inputs holds the rows of QKV that the next token's convolution reads, oldest first.
	inputs []float32
	// memory holds a row of KeySize for each element of each value head.
	memory []float64
}

func (s deltaState) clone() deltaState {
	return deltaState{slices.Clone(s.inputs), slices.Clone(s.memory)}
}

// NewDeltaReference returns a layer with an empty cache.
func NewDeltaReference(spec DeltaSpec, w DeltaWeights) *DeltaReference {
	return &DeltaReference{spec, w.Conv.Float32s(), w.ALog.Float32s(), w.DTBias.Float32s(), map[int32]deltaState{}}
}

// Forward does what [DeltaBackend.Forward] does, on row-major slices. It sets the
// rows of padding requests to zero.
func (r *DeltaReference) Forward(out, qkv, a, b []float32, step *CommonMetadata) {
	s, channels := &r.spec, r.spec.Channels()
	clear(out)
	var state deltaState
	for request, t := range step.tokens {
		if t == int(step.QueryStartLoc[request]) {
			state = r.blocks[step.InitialStates[request]].clone()
		}
		if state.memory == nil {
			state = deltaState{make([]float32, (s.ConvWidth-1)*channels), make([]float64, s.ValueHeads*s.ValueSize*s.KeySize)}
		}
		inputs := slices.Concat(state.inputs, qkv[t*channels:][:channels])
		state.inputs = inputs[channels:]
		r.update(out[t*s.ValueHeads*s.ValueSize:], state.memory, r.convolve(inputs), a[t*s.ValueHeads:], b[t*s.ValueHeads:])
		if slot := step.SlotMapping[t]; slot != PaddingSlot {
			r.blocks[slot] = state.clone()
		}
	}
}

// convolve mixes each channel over ConvWidth tokens, and applies SiLU. It then
// scales each head of the queries and the keys to unit length.
func (r *DeltaReference) convolve(inputs []float32) []float64 {
	s, x := &r.spec, make([]float64, r.spec.Channels())
	for c := range x {
		for tap := range s.ConvWidth {
			x[c] += float64(r.conv[c*s.ConvWidth+tap]) * float64(inputs[tap*len(x)+c])
		}
		x[c] *= sigmoid(x[c])
	}
	for head := range slices.Chunk(x[:2*s.KeyHeads*s.KeySize], s.KeySize) {
		length := math.Sqrt(dot(head, head) + 1e-6)
		for i := range head {
			head[i] /= length
		}
	}
	return x
}

// update decays each head's memory, moves what it recalls for the key towards the
// value, and reads it with the query.
func (r *DeltaReference) update(out []float32, memory, qkv []float64, a, b []float32) {
	s := &r.spec
	keys, values := qkv[s.KeyHeads*s.KeySize:], qkv[2*s.KeyHeads*s.KeySize:]
	for h := range s.ValueHeads {
		at := h / (s.ValueHeads / s.KeyHeads) * s.KeySize
		decay := math.Exp(-math.Exp(float64(r.aLog[h])) * softplus(float64(a[h])+float64(r.dtBias[h])))
		for i := h * s.ValueSize; i < (h+1)*s.ValueSize; i++ {
			row := memory[i*s.KeySize:][:s.KeySize]
			for j := range row {
				row[j] *= decay
			}
			addScaled(row, sigmoid(float64(b[h]))*(values[i]-dot(row, keys[at:])), keys[at:])
			out[i] = float32(dot(row, qkv[at:]) / math.Sqrt(float64(s.KeySize)))
		}
	}
}

func sigmoid(x float64) float64  { return 1 / (1 + math.Exp(-x)) }
func softplus(x float64) float64 { return max(x, 0) + math.Log1p(math.Exp(-math.Abs(x))) }
