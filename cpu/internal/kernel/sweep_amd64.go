package kernel

const (
	// slabInputs is about the most inputs that go through a call's panels before the next ones do.
	// However wide the model is, what is prefetched then stays in the L2 cache until it is used.
	slabInputs = 2048
	// A window is the weights that are prefetched together, while the window before is
	// multiplied. It has panelStreams streams in each third, since a core reads many streams
	// of memory faster than a few, and at least windowBytes, since each is slow to start.
	windowBytes, panelStreams = 64 << 10, 3
	// codedBlockRows is blockRows for coded panels, whose totals take half of the registers.
	codedBlockRows = 4
)

// A sweep sets out to start plus x times some sections of panels 0 to last, which are size
// bytes apart. The rows are some single ones, and then blocks. Strides count bytes.
//
// It prefetches from each stream of a window, whose thirds are gap bytes apart: unpackPace 256ths
// of a line for every eight steps that it unpacks, and blockPace for every eight of each block.
type sweep func(out *float32, outStride int, start *float32, startStride int, x *float32, xStride, singles, blocks, rows int,
	w *byte, size, last, sections int, shape *codedShape, bits int, sums, unpacked, ahead *byte, gap, stream, unpackPace, blockPace int)

// sweepFormat describes a format of quantized panels to [matMulQuantized].
type sweepFormat struct {
	sweep     sweep
	blockRows int
	// A section has that many inputs, bytes in a panel, words in a row, and times eight steps.
	inputs, bytes, words, eights int
}

func sweepFormatOf(w *Panels) sweepFormat {
	if c := w.Coding; w.coded() {
		blocks := c.sectionInputs() / BlockInputs
		return sweepFormat{sweepCoded, codedBlockRows, c.sectionInputs(), c.sectionBytes(), blocks * c.blockWords(), blocks}
	}
	sweeps, q := [...]sweep{sweepI8, sweepI12, sweepI16}, w.Quantization
	return sweepFormat{sweeps[(q-Int8)/4], blockRows, GroupInputs, q.groupBytes(), groupWords, GroupInputs / 2 / blockSteps}
}

// matMulQuantized is AVX-512's MatMul for quantized panels, of which it takes blockPanels at a time.
func matMulQuantized(out, x Matrix, w Panels, bias []float32, from, to int) {
	f, shape := sweepFormatOf(&w), &w.Scratch.shape
	if w.coded() {
		*shape = w.Coding.shape(w.K)
	}
	sums, unpacked := first(w.Scratch.Data[keptBytes:], x.Rows*rowSumsBytes), &w.Scratch.Data[0]
	singles, blocks := x.Rows, 0
	if x.Rows >= blockRows { // Fewer would not repay storing the weights.
		singles, blocks = x.Rows%f.blockRows, x.Rows/f.blockRows
	}
	sections := ceilDiv(w.K, f.inputs)
	size, perSlab := sections*f.bytes, ceilDiv(sections, ceilDiv(w.K, slabInputs))
	// Prefetching keeps in step with the time, of which unpacking takes about two rows' worth.
	pace := 256 * f.bytes / (lineBytes * panelStreams * f.eights)
	unpackPace := pace * (singles + 2) / (x.Rows + 2)
	blockPace := ceilDiv(pace-unpackPace, max(1, blocks))

	// Only whole panels lie side by side, and can share a window.
	window := blockPanels
	if perSlab == sections {
		window *= ceilDiv(ceilDiv(to-from, blockPanels), max(1, (to-from)*size/windowBytes))
	}
	for section := 0; section < sections; section += perSlab {
		count := min(perSlab, sections-section)
		share := count * f.bytes / panelStreams
		for left := from; left < to; left += window {
			right, next := min(left+window, to), w.Next
			switch {
			case right < to:
				next = w.Data[right*size+section*f.bytes:]
			case section+count < sections:
				next = w.Data[from*size+(section+count)*f.bytes:]
			case len(next) == 0:
				next = w.Data[left*size:]
			}
			calls := ceilDiv(right-left, blockPanels)
			for i := range calls {
				panel := left + blockPanels*i
				start, stride := &w.Scratch.zeros[0], 0
				if section > 0 {
					start, stride = &out.Data[panel*PanelCols], 4*out.Stride
				} else if bias != nil {
					start = &bias[panel*PanelCols]
				}
				f.sweep(&out.Data[panel*PanelCols], 4*out.Stride, start, stride, &x.Data[section*f.words], 4*x.Stride, singles, blocks, x.Rows,
					&w.Data[panel*size+section*f.bytes], size, min(blockPanels, to-panel)-1, count, shape, w.Coding.Bits,
					sums, unpacked, &next[min(i*share, len(next)-1)], calls*size, calls*share, unpackPace, blockPace)
			}
		}
	}
}
