//go:build amd64 || arm64

package kernel

// codedShape tells the assembly, in this order: the sections in a panel, the blocks in a
// section, the size of a header, whether a block has two runs, where in the header the
// second run's scales are, whether there are offsets, and the bytes in a block of activations.
type codedShape = [7]int

func (c Coding) shape(inputs int) codedShape {
	return codedShape{
		c.sections(inputs), c.sectionInputs() / BlockInputs, c.headerBytes(), BlockInputs/c.run() - 1,
		c.headerBytes() - c.groupHeader(), c.groupHeader()/halvesBytes - 1, 4 * c.blockWords(),
	}
}

type (
	// A codedTile multiplies by an unpacked panel. At each block it prefetches the next pace
	// bytes from ahead.
	codedTile func(out *float32, outStride int, x *float32, xStride int, w *byte, shape *codedShape, bias *float32, ahead *byte, pace int)
	// A wideCodedTile is a [wideTile] that unpacks codes in its registers.
	wideCodedTile func(out *float32, outStride int, x *float32, xStride int, w *byte, shape *codedShape, bias *float32, gap, size int)
)

// codedTiles holds the assembly for one width of codes. Tiles are indexed by rows - 1.
type codedTiles struct {
	matmul [TileRows]codedTile
	wide   [TileRows / 2]wideCodedTile
	// unpack gives each code of a panel a byte. It is nil if they have one.
	unpack func(dst, src *byte, shape *codedShape)
}

// matMulCoded is MatMul for coded panels. A few rows wait for memory, and unpack codes as
// they go. More rows share one unpacking, into the cache.
func (a *tiled) matMulCoded(out, x Matrix, w Panels, bias []float32, from, to int) {
	t, size, order := &a.coded[w.Coding.Bits], w.PanelBytes(), a.order(x.Rows, out.Cols/PanelCols, to)
	if t.matmul[0] == nil {
		a.generic.MatMul(out, x, w, bias, from, order.to)
		return
	}
	shape := &w.Scratch.shape
	*shape = w.Coding.shape(w.K)
	for i := from; i < order.to; i++ {
		panel, wide := order.at(i)
		if wide && t.wide[x.Rows-1] != nil {
			t.wide[x.Rows-1](&out.Data[panel*PanelCols], out.Stride, &x.Data[0], x.Stride,
				&w.Data[panel*size], shape, biasAt(bias, panel), order.length, size)
			i += order.streams - 1
			continue
		}
		codes, next := &w.Data[panel*size], w.following(panel, i+1 == order.to)
		if t.unpack != nil {
			t.unpack(first(w.Scratch.Data, w.unpackedBytes()), codes, shape)
			codes = &w.Scratch.Data[0]
		}
		count := ceilDiv(x.Rows, TileRows)
		pace := size/(count*blocks(w.K)) + 1
		for row, tile := 0, 0; tile < count; tile++ {
			rows := (x.Rows - row) / (count - tile)
			t.matmul[rows-1](&out.Data[row*out.Stride+panel*PanelCols], out.Stride, &x.Data[row*x.Stride], x.Stride,
				codes, shape, biasAt(bias, panel), &next[min(tile*size/count, len(next)-1)], pace)
			row += rows
		}
	}
}

// following returns the memory that is likely to be read after a panel, which may be
// the last of its call.
func (p *Panels) following(panel int, last bool) []byte {
	if last && len(p.Next) > 0 {
		return p.Next
	}
	return p.Data[min((panel+1)*p.PanelBytes(), len(p.Data)-1):]
}
