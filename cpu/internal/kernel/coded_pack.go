package kernel

import (
	"encoding/binary"
	"fmt"
	"math"
	"unsafe"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

// Coder copies the rows of a quantized matrix into coded panels. It is for one goroutine.
type Coder struct {
	src *device.QuantizedWeight
	// These hold the rows of one panel. The codes are padded to whole blocks.
	codes           [PanelCols][]int8
	scales, offsets [PanelCols][]float32
}

// NewCoder returns a Coder that reads src.
func NewCoder(src *device.QuantizedWeight) *Coder {
	r := &Coder{src: src}
	for i := range PanelCols {
		r.codes[i] = make([]int8, blocks(src.Cols)*BlockInputs)
		r.scales[i], r.offsets[i] = make([]float32, src.Groups()), make([]float32, src.Groups())
	}
	return r
}

// Pack fills a panel of dst, whose coding is from [CodingOf]. Outputs without a row repeat
// the last one. It fails if a scale or an offset is too large for a float16.
func (r *Coder) Pack(dst Panels, panel int) error {
	c, data := dst.Coding, dst.Slice(panel, panel+1).Data
	for i := range PanelCols {
		r.src.ReadRow(min(panel*PanelCols+i, r.src.Rows-1), r.codes[i][:dst.K], r.scales[i], r.offsets[i])
	}
	for k := 0; k < dst.K; k += min(c.Group, BlockInputs) {
		block, header := c.locate(k)
		if k%BlockInputs == 0 {
			r.packCodes(c, data[block:], k)
		}
		if k%c.Group != 0 {
			continue
		}
		group := k / r.src.GroupSize
		err := packTerms(data[header:], &r.scales, group)
		if err == nil && c.Offsets {
			err = packTerms(data[header+halvesBytes:], &r.offsets, group)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// packCodes packs the block that starts at input k.
func (r *Coder) packCodes(c Coding, dst []byte, k int) {
	var steps [blockBytes]byte
	le, zeros := binary.LittleEndian, uint32(c.zero())*(everyByte>>32)
	for output, row := range &r.codes {
		codes, lane := (*[BlockInputs]byte)(unsafe.Pointer((*[BlockInputs]int8)(row[k:]))), output%PanelCols
		// Within Bits bits, adding zero's byte is the same as flipping the sign bit.
		for i := range blockSteps {
			le.PutUint32(steps[i*lineBytes+4*lane:], le.Uint32(codes[4*i:])^zeros)
		}
	}
	c.packBlock(dst, &steps)
}

// packTerms writes one group's element of each row as a float16.
func packTerms(dst []byte, rows *[PanelCols][]float32, group int) error {
	const limit = 65520 // It would round to infinity.
	var terms [PanelCols]float32
	for i, row := range rows {
		terms[i] = row[group]
		if size := math.Abs(float64(terms[i])); size >= limit && !math.IsInf(size, 0) {
			return fmt.Errorf("a scale or an offset is %g, which is too large for a float16; use --dtype float32", terms[i])
		}
	}
	device.Encode(dst, plugin.Float16, terms[:])
	return nil
}
