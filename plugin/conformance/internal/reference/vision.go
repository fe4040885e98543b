package reference

import (
	"fmt"
	"math"
	"slices"

	"github.com/belay-engine/belay/plugin"
)

// Tower is the vision_config of Qwen2.5-VL.
type Tower struct {
	HiddenSize int `json:"hidden_size"`
	MLPSize    int `json:"intermediate_size"`
	Layers     int `json:"depth"`
	Heads      int `json:"num_heads"`
	Outputs    int `json:"out_hidden_size"`
	// Patch and Window are in pixels, and Merge is the side of a token in patches.
	Patch  int `json:"patch_size"`
	Window int `json:"window_size"`
	Merge  int `json:"spatial_merge_size"`
	Frames int `json:"temporal_patch_size"`
	// FullLayer is the one whose attention has no window.
	FullLayer [1]int `json:"fullatt_block_indexes"`
}

// TokenSide returns the side in pixels of a token's square, or 0 if there is no tower.
func (t Tower) TokenSide() int { return t.Patch * t.Merge }

// imageToken is what takes the place of a token of the prompt.
type imageToken struct {
	features []float64
	// row and column are its place in the image, whose longer side has span tokens.
	row, column, span int
	isLast            bool
}

// Seeing returns the model for prompts that have these images.
func (m *Model) Seeing(images ...plugin.Image) *Model {
	seeing, side := *m, m.Tower.TokenSide()
	seeing.root, seeing.imageTokens = prefix{position: -1}, map[int]imageToken{}
	for _, image := range images {
		for i, features := range m.tower(image) {
			width := image.Width / side
			seeing.imageTokens[image.Start+i] = imageToken{features, i / width, i % width, max(width, image.Height/side), i == image.Len-1}
		}
	}
	return &seeing
}

// place gives p its coordinates, and its features if it is in an image. All of an image's
// tokens count their rows and columns from the time at which it begins.
func (m *Model) place(p *prefix) {
	time := p.parent.nextTime
	token, inImage := m.imageTokens[p.position]
	p.coordinates, p.nextTime = [3]int{time, time + token.row, time + token.column}, time
	if !inImage {
		p.nextTime++
		return
	}
	if p.hidden = token.features; token.isLast {
		p.nextTime += token.span
	}
}

// axis returns the coordinate that turns one of a head's pairs.
func (c Config) axis(pair int) int {
	for axis, pairs := range c.RoPE.Sections {
		if pair -= pairs; pair < 0 {
			return axis
		}
	}
	return 0
}

// tower returns the features of each of an image's tokens. It keeps the patches row by row.
func (m *Model) tower(image plugin.Image) (tokens [][]float64) {
	const eps = 1e-6
	t := m.Tower
	width, headSize, window := image.Width/t.Patch, t.HiddenSize/t.Heads, t.Window/t.Patch
	hidden := make([][]float64, width*image.Height/t.Patch)
	for i := range hidden {
		hidden[i] = m.linear("visual.patch_embed.proj", t.pixels(image, i/width, i%width))
	}
	for layer := range t.Layers {
		at := fmt.Sprintf("visual.blocks.%d.", layer)
		var q, k, v [][]float64
		for i, x := range hidden {
			qkv := m.linear(at+"attn.qkv", m.normWith(at+"norm1", x, eps))
			rotatePatch(qkv[:2*len(x)], headSize, [2]int{i / width, i % width})
			q, k, v = append(q, qkv[:len(x)]), append(k, qkv[len(x):]), append(v, qkv[2*len(x):])
		}
		for i, x := range hidden {
			addScaled(x, 1, m.linear(at+"attn.proj", attendAmong(headSize, q[i], k, v, func(j int) bool {
				return layer == t.FullLayer[0] || i/width/window == j/width/window && i%width/window == j%width/window
			})))
			addScaled(x, 1, m.mlp(at+"mlp.", m.normWith(at+"norm2", x, eps)))
		}
	}
	for band := range slices.Chunk(hidden, t.Merge*width) {
		for left := 0; left < width; left += t.Merge {
			var merged []float64
			for i := range t.Merge * t.Merge {
				merged = append(merged, m.normWith("visual.merger.ln_q", band[i/t.Merge*width+left+i%t.Merge], eps)...)
			}
			tokens = append(tokens, m.linear("visual.merger.mlp.2", apply(gelu, m.linear("visual.merger.mlp.0", merged))))
		}
	}
	return tokens
}

// pixels returns a patch's normalised values, by channel, frame, row and column.
func (t Tower) pixels(image plugin.Image, row, column int) (values []float64) {
	for channel := range 3 {
		var frame []float64
		for i := range t.Patch * t.Patch {
			y, x := row*t.Patch+i/t.Patch, column*t.Patch+i%t.Patch
			frame = append(frame, (float64(image.RGB[3*(y*image.Width+x)+channel])-float64(image.Mean[channel]))/float64(image.Std[channel]))
		}
		values = append(values, slices.Repeat(frame, t.Frames)...)
	}
	return values
}

// rotatePatch turns half of each head's pairs by the patch's row, and the rest by its column.
func rotatePatch(heads []float64, headSize int, at [2]int) {
	const theta = 10000
	half, quarter := headSize/2, headSize/4
	for a := range half {
		sin, cos := math.Sincos(float64(at[a/quarter]) * math.Pow(theta, -float64(a%quarter)/float64(quarter)))
		for head := range slices.Chunk(heads, headSize) {
			head[a], head[a+half] = head[a]*cos-head[a+half]*sin, head[a+half]*cos+head[a]*sin
		}
	}
}

func (g generator) tower(t Tower) {
	size, merged := t.HiddenSize, t.HiddenSize*t.Merge*t.Merge
	g.add("visual.patch_embed.proj.weight", 0, 1/math.Sqrt(float64(3*t.Frames*t.Patch*t.Patch)), size, 3, t.Frames, t.Patch, t.Patch)
	for layer := range t.Layers {
		at := fmt.Sprintf("visual.blocks.%d.", layer)
		g.norm(at+"norm1", 1, size)
		g.biased(at+"attn.qkv", scoreGain, 3*size, size)
		g.biased(at+"attn.proj", 0.7, size, size)
		g.norm(at+"norm2", 1, size)
		g.biased(at+"mlp.gate_proj", 1, t.MLPSize, size)
		g.biased(at+"mlp.up_proj", 1, t.MLPSize, size)
		g.biased(at+"mlp.down_proj", 1, size, t.MLPSize)
	}
	g.norm("visual.merger.ln_q", 1, size)
	g.biased("visual.merger.mlp.0", 1, merged, merged)
	g.biased("visual.merger.mlp.2", 1.5, t.Outputs, merged)
}
