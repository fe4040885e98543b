package nn

import (
	"slices"

	"github.com/belay-engine/belay/plugin/device"
)

// Patches begins a tower with the convolution that embeds each patch. Its stride is its
// size, so it runs as a linear layer.
func (s Scope) Patches(name string, outputs int, bias bool) *Value {
	v := s.m.vision
	s.valid(name, v.Patch > 0 && outputs > 0, "a tower, and a positive number of outputs")
	op := &patches{layer: s.prefix + name, shape: []int{outputs, 3, v.Frames, v.Patch, v.Patch}, bias: bias, vision: v}
	if v.Frames == 0 {
		op.shape = slices.Delete(op.shape, 2, 3)
	}
	return s.m.applyAll(op, []int{outputs, 3 * max(v.Frames, 1) * v.Patch * v.Patch})[0]
}

// patches has the pixels as its second result.
type patches struct {
	layer   string
	shape   []int
	bias    bool
	vision  Vision
	weights device.Linear
}

func (op *patches) run(s *step, out, _ []device.Tensor) {
	if image, side := s.grid.image, op.vision.Patch; image != nil {
		s.writeRows(out[1], func(values []float32, row int) {
			corner := (int(s.grid.patches[row][1])*image.Width + int(s.grid.patches[row][2])) * side
			// A channel has its frames one after another, each row by row.
			for at := 0; at < len(values); at += side {
				channel, y := at*3/len(values), at/side%side
				line, mean, std := image.RGB[(corner+y*image.Width)*3+channel:], image.Mean[channel], image.Std[channel]
				for x := range side {
					values[at+x] = (float32(line[3*x]) - mean) / std
				}
			}
		})
	}
	s.dev.Linear(out[:1], out[1], op.weights)
}

func (op *patches) load(l *loader) (err error) {
	part := device.LinearPart{Name: l.name(op.layer)}
	if part.Weight, err = l.floats(part.Name+".weight", op.shape...); err == nil && op.bias {
		part.Bias, err = l.floats(part.Name+".bias", op.shape[0])
	}
	if err != nil || l.dev == nil {
		return err
	}
	part.Weight.Rows, part.Weight.Cols = op.shape[0], part.Weight.Rows*part.Weight.Cols/op.shape[0]
	op.weights, err = l.dev.NewLinear(device.LinearSpec{Parts: []device.LinearPart{part}})
	return loading(part.Name, err)
}

// PatchPositions adds a learned embedding of each patch's place, from a square table of that
// side and width. For an image of another size the table is stretched: bilinearly from corner
// to corner, or else by taking the entry that a patch begins in.
func (s Scope) PatchPositions(name string, side, width int, bilinear bool) *Value {
	s.valid(name, s.m.vision.Patch > 0 && min(side, width) > 0, "a tower, and positive sizes")
	return s.m.apply(&patchPositions{layer: s.prefix + name, side: side, width: width, bilinear: bilinear}, width)
}

// patchPositions keeps its table in the process's own memory.
type patchPositions struct {
	layer       string
	side, width int
	bilinear    bool
	table       []float32
}

func (op *patchPositions) run(s *step, out, _ []device.Tensor) {
	if s.grid.image == nil {
		return
	}
	s.writeRows(out[0], func(values []float32, row int) {
		clear(values)
		for _, y := range op.taps(int(s.grid.patches[row][1]), s.grid.height) {
			for _, x := range op.taps(int(s.grid.patches[row][2]), s.grid.width) {
				if weight := y.weight * x.weight; weight != 0 {
					for i, v := range op.table[(y.index*op.side+x.index)*op.width:][:op.width] {
						values[i] += float32(weight * v)
					}
				}
			}
		}
	})
}

// tap is an entry of the table along one axis, with its share.
type tap struct {
	index  int
	weight float32
}

// taps returns the entries for patch i of n.
func (op *patchPositions) taps(i, n int) [2]tap {
	if !op.bilinear {
		return [2]tap{{i * op.side / n, 1}}
	}
	at := float32(i*(op.side-1)) / float32(max(n-1, 1))
	past := at - float32(int(at))
	return [2]tap{{int(at), 1 - past}, {min(int(at)+1, op.side-1), past}}
}

func (op *patchPositions) load(l *loader) error {
	table, err := l.file.Floats(l.name(op.layer+".weight"), op.side*op.side, op.width)
	if l.dev != nil {
		op.table = table.Float32s()
	}
	return err
}

// writeRows sets t to what fill makes of each row, some rows at a time.
func (s *step) writeRows(t device.Tensor, fill func(values []float32, row int)) {
	const rows = 1024
	for first := 0; first < t.Rows; first += rows {
		part := t.Slice(first, min(first+rows, t.Rows))
		s.staging = slices.Grow(s.staging[:0], part.Len())[:part.Len()]
		for row := range part.Rows {
			fill(s.staging[row*t.Cols:][:t.Cols], first+row)
		}
		s.writer.Write(part, s.staging)
	}
}
