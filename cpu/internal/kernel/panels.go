package kernel

import (
	"encoding/binary"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Panels is a weight matrix in the order that the kernels read it. A panel holds
// the weights of [PanelCols] outputs: all of theirs for input 0, then for input
// 1, and so on.
//
// In bfloat16, outputs j and j+8 share a 32-bit word, so that a shift and a
// mask widen one load to two vectors. The other types keep outputs in order.
type Panels struct {
	DType plugin.DType
	// K is the number of inputs.
	K    int
	Data []byte
	// Quantization or Coding, if one is set, is what Data holds instead of DType.
	Quantization Quantization
	Coding       Coding
	// Scratch is what MatMul works in, if the panels are quantized.
	Scratch *Scratch
	// Next, unless it is empty, is what the caller expects to multiply by after
	// this. A set may prefetch it.
	Next []byte
}

// Scratch is one thread's memory for MatMul.
type Scratch struct {
	// Data has at least [Panels.ScratchBytes], and starts on a cache line.
	Data []byte
	// shape is here because an argument of assembly in a table would be allocated.
	shape [7]int
	// zeros stands in for the bias of three panels that have none.
	zeros [3 * PanelCols]float32
}

// Quantized reports whether Data holds groups of integers.
func (p Panels) Quantized() bool { return p.Quantization != Unquantized || p.coded() }

func (p Panels) coded() bool { return p.Coding.Bits != 0 }

// unpackedBytes returns the size of one panel whose weights each have a byte or two.
func (p Panels) unpackedBytes() int {
	if p.coded() {
		p.Coding.Bits = 8
	} else if p.Quantization == Int12 {
		p.Quantization = Int16
	}
	return p.PanelBytes()
}

// ScratchBytes returns the size of the [Scratch] that MatMul needs.
func (p Panels) ScratchBytes() int {
	return max(p.unpackedBytes(), QuantizedRows*rowSumsBytes+keptBytes)
}

// RowFormat is the form in which some panels take their activations. Rows can be shared by
// panels whose formats are equal.
type RowFormat struct {
	quantized bool
	coding    Coding
}

// RowFormat returns the form of the rows that MatMul multiplies by p.
func (p Panels) RowFormat() RowFormat {
	if p.coded() {
		return RowFormat{true, Coding{Bits: p.Coding.Bits, Group: p.Coding.run()}}
	}
	return RowFormat{quantized: p.Quantized()}
}

// Len returns the words in a row of that many activations.
func (f RowFormat) Len(inputs int) int {
	switch {
	case f.coding.Bits != 0:
		return blocks(inputs) * f.coding.blockWords()
	case f.quantized:
		return groups(inputs) * groupWords
	}
	return inputs
}

// PanelBytes returns the size of one panel.
func (p Panels) PanelBytes() int {
	switch {
	case p.coded():
		return p.Coding.sections(p.K) * p.Coding.sectionBytes()
	case p.Quantized():
		return groups(p.K) * p.Quantization.groupBytes()
	}
	return p.K * PanelCols * p.DType.Size()
}

// Slice returns panels from to to-1.
func (p Panels) Slice(from, to int) Panels {
	size := p.PanelBytes()
	p.Data = p.Data[from*size : to*size]
	return p
}

// lane returns the place of a panel's output among the elements for one input.
func lane(dtype plugin.DType, output int) int {
	if dtype == plugin.BFloat16 {
		return pairedLane(output)
	}
	return output
}

func pairedLane(output int) int { return output%8*2 + output/8 }

// Pack fills the first panel from up to [PanelCols] rows of K weights, in the
// panels' own type, which is not quantized. Outputs without a row repeat the last one.
func (p Panels) Pack(rows []byte) {
	size := p.DType.Size()
	rowBytes := p.K * size
	var lanes [PanelCols][]byte
	for output := range lanes {
		lanes[lane(p.DType, output)] = rows[min(output*rowBytes, len(rows)-rowBytes):][:rowBytes]
	}
	if size == 2 {
		for j := 0; j < PanelCols; j += 4 {
			interleave16(p.Data[2*j:], lanes[j], lanes[j+1], lanes[j+2], lanes[j+3])
		}
		return
	}
	for j, row := range lanes {
		for k := range p.K {
			*(*[4]byte)(p.Data[4*(k*PanelCols+j):]) = [4]byte(row[4*k:])
		}
	}
}

// interleave16 writes four rows of 16-bit elements to four neighbouring lanes.
// It transposes 4×4 elements at a time within 64-bit words.
func interleave16(dst, a, b, c, d []byte) {
	const step, even, low = 2 * PanelCols, 0x0000ffff0000ffff, 0xffffffff
	le := binary.LittleEndian
	i := 0
	for ; i+8 <= len(a); i += 8 {
		wa, wb, wc, wd := le.Uint64(a[i:i+8]), le.Uint64(b[i:i+8]), le.Uint64(c[i:i+8]), le.Uint64(d[i:i+8])
		ab02, ab13 := wa&even|wb&even<<16, wa>>16&even|wb&^even
		cd02, cd13 := wc&even|wd&even<<16, wc>>16&even|wd&^even
		out := (*[3*step + 8]byte)(dst[i*PanelCols:])
		le.PutUint64(out[0:], ab02&low|cd02<<32)
		le.PutUint64(out[step:], ab13&low|cd13<<32)
		le.PutUint64(out[2*step:], ab02>>32|cd02&^low)
		le.PutUint64(out[3*step:], ab13>>32|cd13&^low)
	}
	for ; i < len(a); i += 2 {
		for j, row := range [...][]byte{a, b, c, d} {
			le.PutUint16(dst[i*PanelCols+2*j:], le.Uint16(row[i:]))
		}
	}
}

// Unpack sets out to the K weights of one output.
func (p Panels) Unpack(out []float32, output int) {
	if p.coded() {
		p.unpackCoded(out, output)
		return
	}
	if p.Quantized() {
		p.unpackQuantized(out, output)
		return
	}
	size := p.DType.Size()
	src := p.Data[output/PanelCols*p.PanelBytes()+lane(p.DType, output%PanelCols)*size:]
	for k := range p.K {
		device.Decode(out[k:k+1], p.DType, src[k*PanelCols*size:])
	}
}
