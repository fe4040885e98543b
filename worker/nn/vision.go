package nn

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
	"github.com/belay-engine/belay/worker/internal/program"
)

// Vision describes how a vision tower cuts an image up.
type Vision struct {
	// Patch is the side of a patch in pixels, and Merge that of a token in patches.
	Patch, Merge int
	// Frames, if positive, says that the patches' convolution also spans time. An image
	// fills that many frames.
	Frames int
	// Window, if positive, is the side in tokens of the squares for [Bidirectional.Windowed].
	Window int
}

// TakesImages reports whether the engine wants the model's vision tower. If not, the
// family skips its tensors.
func (m *Model) TakesImages() bool { return m.layout.MaxImagePixels > 0 }

// Tower adds a vision tower, before [Scope.Embed]. Its formula is a list of its own, which
// begins with [Scope.Patches] and has a row for each patch until [Value.Merge].
//
// The formula's first result takes the place of the embedding at an image's tokens. Any
// others are for [Model.AddImageFeatures]. Every rank holds the whole tower.
func (m *Model) Tower(v Vision, formula func(t Scope) []*Value) {
	if !m.valid("a tower", min(v.Patch, v.Merge) > 0 && m.embedding == nil && m.TakesImages(), "a positive Patch and Merge, a place before the embedding, and TakesImages") {
		return
	}
	t := newModel(program.Layout{PadHead: m.layout.PadHead})
	t.vision = v
	results := formula(t.Scope)
	t.valid("a tower", len(results) > 0 && !slices.ContainsFunc(results, func(v *Value) bool { return v.rows != mergedRows }), "merged results")
	t.applyAll(result{}, nil, results...)
	t.nodes = fuseNorms(t.nodes)
	m.tower, m.features, m.shape.ImageTokenSide, m.err = t, results, v.Patch*v.Merge, cmp.Or(m.err, t.err)
}

// Merge puts the rows of the patches of each token side by side.
func (x *Value) Merge() *Value {
	side := x.m.vision.Merge
	if !x.m.valid("a merge", side > 0 && x.rows == allRows, "a tower's patches") {
		return x
	}
	merged := x.m.apply(merge{}, x.cols*side*side, x)
	merged.rows = mergedRows
	return merged
}

// merge only copies, because a token's patches follow each other.
type merge struct{}

func (merge) run(s *step, out, in []device.Tensor) {
	s.elementwise.Combine(out[0], in[0].Reshape(out[0].Cols), device.Tensor{}, 1, 0)
}

// AddImageFeatures adds to x, at an image's tokens, the tower's result of that index, as
// DeepStack does. If there is no such result it does nothing. It changes x in place.
func (m *Model) AddImageFeatures(x *Value, index int) {
	if index >= len(m.features) {
		return
	}
	m.valid("a tower", m.features[index].cols == x.cols, "results as wide as the embedding")
	if index == 0 {
		m.applyAll(imageFeatures{}, nil, x)
	} else {
		m.applyAll(imageFeatures{index}, []int{x.cols, x.cols}, x)
	}
}

// imageFeatures does nothing in a step without images, and so has no part in a graph.
type imageFeatures struct{ index int }

// mixesTokens keeps every row up to here, since images are placed by their rows.
func (imageFeatures) mixesTokens() {}

func (op imageFeatures) run(s *step, scratch, in []device.Tensor) {
	for _, image := range s.Images {
		x, values := in[0].Slice(image.Row, image.Row+image.Rows), image.Features[op.index][image.First*in[0].Cols:]
		if op.index == 0 {
			s.writer.Write(x, values[:x.Len()])
			continue
		}
		features, sum := scratch[0].Slice(0, x.Rows), scratch[1].Slice(0, x.Rows)
		s.writer.Write(features, values[:x.Len()])
		s.elementwise.Combine(sum, x, features, 1, 1)
		s.elementwise.Combine(x, sum, device.Tensor{}, 1, 0)
	}
}

// towerLimits bounds an image's patches by the engine's pixels and by its context.
func (m *Model) towerLimits(limits program.Limits) program.Limits {
	side, merge := m.shape.ImageTokenSide, m.tower.vision.Merge
	tokens := max(1, min(m.layout.MaxImagePixels/(side*side), limits.MaxPositions))
	return program.Limits{MaxTokens: tokens * merge * merge, DType: limits.DType}
}

func (m *Model) allocateTower(l *loader) (_ program.Tower, err error) {
	v, patches := m.tower.vision, m.towerLimits(l.limits).MaxTokens
	t := &tower{runnable: runnable{step: step{operators: l.operators}}, vision: v, maxPatches: patches}
	activations := buffers{dev: l.dev, rows: patches, merged: patches / (v.Merge * v.Merge), bySize: map[bufferSize][]device.Tensor{}}
	if t.all, err = activations.assign(m.tower.nodes); err != nil {
		return nil, fmt.Errorf("the vision tower, whose largest image max_pixels in --mm-processor-kwargs bounds: %w", err)
	}
	return t, nil
}

// tower is the [program.Tower].
type tower struct {
	runnable
	vision     Vision
	maxPatches int
}

func (t *tower) MaxPatches() int { return t.maxPatches }

func (t *tower) Encode(image *plugin.Image, stage func(n int) device.Tensor) ([][]float32, error) {
	side := t.vision.Patch * t.vision.Merge
	g := t.run(newGrid(t.vision, image.Width/side, image.Height/side, image), stage)
	features := make([][]float32, len(t.step.results))
	for i, result := range t.step.results {
		values, err := t.step.dev.Read(result)
		if err := cmp.Or(t.Err(), err); err != nil {
			return nil, err
		}
		features[i] = make([]float32, len(values))
		for row, token := range g.tokens {
			copy(features[i][token*result.Cols:], values[row*result.Cols:][:result.Cols])
		}
	}
	return features, nil
}

func (t *tower) RunLargest(stage func(n int) device.Tensor) {
	// A single row of tokens has the most windows.
	t.run(newGrid(t.vision, t.maxPatches/(t.vision.Merge*t.vision.Merge), 1, nil), stage)
}

func (t *tower) run(g *grid, stage func(n int) device.Tensor) *grid {
	rows := stage(len(g.patches))
	t.step.grid, t.step.merged = g, len(g.tokens)
	t.Forward(program.Batch{Tokens: rows, Positions: rows, Coordinates: g.patches, Ends: []int32{int32(len(g.patches))}})
	t.step.grid, t.step.Batch = nil, program.Batch{}
	return g
}

// grid is the order in which a tower takes an image: window by window, token by token
// within each, and then patch by patch. Attention is blind to the order, so windows and
// merges need no operator.
type grid struct {
	// image is nil while profiling.
	image *plugin.Image
	// width and height are in patches.
	width, height int
	// patches holds each patch's coordinates as M-RoPE has them: 0, its row and its column.
	patches [][3]int32
	// tokens holds each token's place in the prompt's run.
	tokens     []int
	windowEnds []int32
}

// newGrid takes the image's size in tokens.
func newGrid(v Vision, width, height int, image *plugin.Image) *grid {
	g, side := &grid{image: image, width: width * v.Merge, height: height * v.Merge}, cmp.Or(v.Window, max(width, height))
	for top := 0; top < height; top += side {
		for left := 0; left < width; left += side {
			for y := top; y < min(top+side, height); y++ {
				for x := left; x < min(left+side, width); x++ {
					g.tokens = append(g.tokens, y*width+x)
					for i := range v.Merge * v.Merge {
						g.patches = append(g.patches, [3]int32{0, int32(y*v.Merge + i/v.Merge), int32(x*v.Merge + i%v.Merge)})
					}
				}
			}
			g.windowEnds = append(g.windowEnds, int32(len(g.patches)))
		}
	}
	return g
}
